"""Config files. They are read as a tree of texts, so nothing in one is ever built or run."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import Self

import yaml

from pegasus import files, text_files
from pegasus.errors import UserError, suggest
from pegasus.params import overrides
from pegasus.params.extensions import EVALUATION_PREFIX
from pegasus.params.schema import Params, PretrainParams

_MOST_BYTES = 2**20
# Each section, and the uses of the params that it may hold.
_SECTIONS = {
    "values": ("training", "evaluation", "shared", "either", "architecture"),
    "train": ("training", "either"),
    "eval": ("evaluation", "either"),
}
_PLAIN_TAGS = {
    f"tag:yaml.org,2002:{name}"
    for name in ("str", "int", "float", "bool", "null", "timestamp", "value")
}


@dataclasses.dataclass(frozen=True)
class Config:
    """A config file. Each section maps the names of params to their values as text."""

    base: str = ""
    values: dict[str, str] = dataclasses.field(default_factory=dict)
    train: dict[str, str] = dataclasses.field(default_factory=dict)
    eval: dict[str, str] = dataclasses.field(default_factory=dict)

    @classmethod
    def load(cls, location: str | None) -> Self:
        """Returns an empty config for None."""
        if location is None:
            return cls()
        path = files.user_path(location)
        with files.reported(f"read --config={location}", "Name a YAML file."), path.open("rb") as f:
            content = f.read(_MOST_BYTES + 1)
        if len(content) > _MOST_BYTES:
            raise UserError(f"{location} is over 1 MiB, which no config is. Check --config.")
        text = text_files.decode(content, location, fix=text_files.SAVE_AS_UTF8)
        reader, base, sections = _Reader(location), "", {}
        for key, place, node in reader.entries(reader.compose(text)):
            with place:
                if key == "base":
                    base = _scalar(node)
                elif key not in _SECTIONS:
                    raise UserError(_unknown_key(key))
            if key in _SECTIONS:
                sections[key] = reader.section(key, node)
        return cls(base, **sections)

    def resolve(self, make: Callable[[str], Params], param_overrides: str | None) -> Params:
        """Returns the params: the base that `make` builds, then this config, then the overrides."""
        top = overrides.parse(param_overrides or "")
        # The preset's function sees all that does not differ between training and evaluation.
        plain = {
            k: v
            for k, v in self.train.items()
            if PretrainParams.field(k).metadata["use"] != "either"
        }
        texts = overrides.not_replaced(self.values, plain) | plain
        params = make(overrides.join(overrides.not_replaced(texts, top) | top))
        for name, value in self._section(params, self.train, top).items():
            if params.field(name).metadata["use"] == "either":
                vars(params).setdefault(EVALUATION_PREFIX + name, getattr(params, name))
            setattr(params, name, value)
        lengths = (
            {"max_decode_len": self.eval["max_target_len"]} if "max_target_len" in self.eval else {}
        )
        for name, value in self._section(params, lengths | self.eval, top).items():
            differs = params.field(name).metadata["use"] == "either"
            if EVALUATION_PREFIX + name not in top:
                setattr(params, EVALUATION_PREFIX * differs + name, value)
        return params

    def _section(
        self, params: Params, texts: dict[str, str], top: dict[str, str]
    ) -> dict[str, object]:
        kept = overrides.not_replaced(texts, top)
        return {name: overrides.convert(params.field(name), text) for name, text in kept.items()}


@dataclasses.dataclass(frozen=True)
class _Reader:
    location: str

    def compose(self, text: str) -> yaml.Node | None:
        """Parses the text into nodes, which keep their lines. Aliases are not expanded."""
        try:
            root: yaml.Node | None = yaml.compose(text, yaml.SafeLoader)
        except RecursionError:
            raise UserError(f"{self.location} is nested too deeply. Write name: value.") from None
        except yaml.MarkedYAMLError as error:
            line = error.problem_mark.line + 1 if error.problem_mark else 1
            raise UserError(
                f"{self.location}, line {line}: not YAML ({error.problem}). Indent with spaces, "
                "and quote a value that begins with a sign such as * or {."
            ) from None
        except yaml.YAMLError:
            raise UserError(f"{self.location} is not text. Save it as UTF-8 YAML.") from None
        if root is None:
            raise UserError(f"{self.location} is empty. Give it a base and values.")
        return root

    def entries(
        self, node: yaml.Node | None
    ) -> Iterator[tuple[str, contextlib.AbstractContextManager[None], yaml.Node]]:
        """Yields each key, a context that puts its line into errors, and its value."""
        if node is None or node.tag.endswith(":null"):
            return
        with self._at(node):
            if not isinstance(node, yaml.MappingNode) or not node.tag.endswith("2002:map"):
                raise UserError("expected lines of name: value, with a space after the colon.")
        seen = set()
        for key_node, value in node.value:
            with self._at(key_node):
                key = _scalar(key_node)
                if key in seen:
                    raise UserError(f"{key} occurs twice. Keep one.")
            seen.add(key)
            yield key, self._at(key_node), value

    def section(self, title: str, node: yaml.Node) -> dict[str, str]:
        texts, checker = {}, PretrainParams()  # It has every param of any preset.
        for key, place, value in self.entries(node):
            with place:
                text = _scalar(value)
                if _is_boolean(checker, key):
                    text = str(yaml.SafeLoader.bool_values.get(text.lower(), text))
                texts[key] = text
                overrides.apply(checker, overrides.join({key: text}))
                for name in overrides.meant_by(key):
                    if checker.field(name).metadata["use"] not in _SECTIONS[title]:
                        raise UserError(f"{key} cannot apply to {title} alone. Move it to values.")
        with self._at(node):
            overrides.values(checker, overrides.join(texts))
        if title == "values":
            return texts
        return {name: text for key, text in texts.items() for name in overrides.meant_by(key)}

    @contextlib.contextmanager
    def _at(self, node: yaml.Node) -> Iterator[None]:
        try:
            yield
        except UserError as error:
            raise UserError(f"{self.location}, line {node.start_mark.line + 1}: {error}") from None


def _scalar(node: yaml.Node) -> str:
    """The param's type decides what a text means, so 1e-4 is a number and 007 can be a name."""
    if not isinstance(node, yaml.ScalarNode):
        raise UserError("expected one value. Quote a text that begins with [ or {.")
    if node.tag not in _PLAIN_TAGS:
        raise UserError("a config holds plain values only. Remove the !tag or <<.")
    return "" if node.tag.endswith(":null") else str(node.value)


def _is_boolean(params: Params, key: str) -> bool:
    return isinstance(params.field(overrides.meant_by(key)[0]).default, bool)


def _unknown_key(key: str) -> str:
    known = ["base", *_SECTIONS]
    fix = "Move it under values." if key in PretrainParams().values() else suggest(key, known)
    return f'a config has no "{key}" (only {", ".join(known)}; flags go in a --flagfile). {fix}'
