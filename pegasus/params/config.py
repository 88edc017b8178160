"""Reads config files. Every value stays text, so nothing in one is ever built or run."""

from typing import Any

import yaml

from pegasus import files, text_files
from pegasus.errors import UserError, suggest
from pegasus.params import resolver, saved, schema
from pegasus.params.resolver import Config

_MOST_BYTES = 2**20
# Each section, and the use of the params that it may hold besides those that may differ.
_SECTIONS = {"values": None, "train": "training", "eval": "evaluation"}


class _Loader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        mapping = yaml.constructor.BaseConstructor.construct_mapping(self, node, deep)
        names = [key.value for key, _ in node.value]
        for name in (name for name in mapping if names.count(name) > 1):
            raise UserError(f"{name} occurs twice. Keep one.")
        return mapping


# The param's type decides what a text means, so 1e-4 is a number and 007 can be a name.
for _tag in ("int", "float", "bool", "timestamp", "value"):
    _Loader.add_constructor(f"tag:yaml.org,2002:{_tag}", lambda _, node: node.value)


def load(location: str | None) -> Config:
    """Returns an empty config for None."""
    if location is None:
        return Config()
    path = files.user_path(location)
    with files.reported(f"read --config={location}", "Name a YAML file."), path.open("rb") as file:
        content = file.read(_MOST_BYTES + 1)
    if len(content) > _MOST_BYTES:
        raise UserError(f"{location} is over 1 MiB, which no config is. Check --config.")
    text = text_files.decode(content, location, fix=text_files.SAVE_AS_UTF8)
    try:
        return _config(yaml.load(text, _Loader))
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        if isinstance(error, UserError):
            raise UserError(f"{location}: {error}") from None
        mark, problem = getattr(error, "problem_mark", None), getattr(error, "problem", error)
        raise UserError(
            f"{location}, line {mark.line + 1 if mark else 1}: not plain YAML ({problem}). Indent "
            "with spaces, use no !tag or <<, and quote a value that begins with * or {."
        ) from None


def _config(root: object) -> Config:
    if not root:
        raise UserError("it is empty. Give it a base and values.")
    sections, keys = _mapping(root), ["base", *_SECTIONS]
    for key in (key for key in sections if key not in keys):
        fix = "Move it under values." if key in schema.declarations() else suggest(key, keys)
        raise UserError(
            f'there is no "{key}" (only {", ".join(keys)}; flags go in a --flagfile). {fix}'
        )
    values, differing = [], []
    for title, use in _SECTIONS.items():
        section = _mapping(sections.get(title))
        if "use_float16" in section:  # A stored config may be older than `precision`.
            is_on = resolver.parsed(_texts({"use_bfloat16": section.pop("use_float16")}))
            values.append(saved.FLOAT16 if is_on["use_bfloat16"] else {"use_bfloat16": "false"})
        texts = _texts(section)
        if title == "eval" and "max_output_len" in texts:
            texts.setdefault("max_target_len", texts.pop("max_output_len"))
        if title == "eval" and "max_target_len" in texts:
            texts.setdefault("max_decode_len", texts["max_target_len"])
        resolver.override(schema.Params(pretrains=True), texts)  # Checks them.
        uses = {name: resolver.declaration(name).use for name in texts if use}
        for name in (name for name in uses if uses[name] not in (use, "eval_may_override")):
            raise UserError(f"{name} cannot apply to {title} alone. Move it to values.")
        differing.append({n: texts.pop(n) for n in uses if uses[n] == "eval_may_override"})
        values.append(texts)
    return Config(_text("base", sections.get("base")), values, *differing[1:])


def _mapping(node: object) -> dict[str, object]:
    if not isinstance(node, dict | None):
        raise UserError("expected lines of name: value, with a space after the colon.")
    return {str(key): value for key, value in (node or {}).items()}


def _texts(section: dict[str, object]) -> dict[str, str]:
    texts = {name: _text(name, value) for name, value in section.items()}
    for name, text in texts.items():
        if isinstance(resolver.declaration(name).default, bool):
            texts[name] = str(_Loader.bool_values.get(text.lower(), text))
    return texts


def _text(name: str, value: object) -> str:
    if not isinstance(value, str | None):
        raise UserError(f"{name} takes one value. Quote a text that begins with [ or {{.")
    return value or ""
