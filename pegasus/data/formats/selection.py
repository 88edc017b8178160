"""Takes the chosen fields from each row of a file.

A field's name is a path, such as meta.title, turns.content or answers.0.text.
"""

import contextlib
import functools
import re
import string
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from pegasus import terminal
from pegasus.data.formats import OTHER_SHAPES, BadFile, BadRecord, Document, Record, chats
from pegasus.errors import UserError

REPEATED = object()  # Stands for the value of a name that occurs twice in a row.
_MOST_LISTED = 30
_INDEX = re.compile(r"\.[0-9]{1,9}(?=\.|$)")
_SURROGATE = re.compile("[\ud800-\udfff]")


class WholeNumber(float):
    """A whole number of JSON. As a float it may have any length, and `digits` keeps it exact."""

    def __init__(self, digits: str) -> None:
        self.digits = digits


class Selection(NamedTuple):
    """The fields that were chosen for one file, spelled as that file spells them."""

    inputs: Sequence[str] = ("inputs",)  # With a template, one for each of its fields.
    target: str | None = "targets"
    template: str = ""
    group: str = ""
    takes_first_target: bool = False
    references: Sequence[str] = ()  # Without a `target`, the first that has a text is that.
    kept: Sequence[str] = ()
    labels: Sequence[str] = ()
    rejected: str = ""
    candidates: Sequence[str] = ()

    @property
    def names(self) -> tuple[str, ...]:
        return (*self.inputs, *filter(None, [self.target]))

    def among(self, keys: Iterable[str]) -> list[str]:
        """Returns the keys of a row that the chosen fields lie in."""
        paths = (*self.names, *filter(None, [self.group]), *self.references, *self.kept)
        paths += (*self.labels, *filter(None, [self.rejected]), *self.candidates)
        return [k for k in keys if k in paths or any(p.startswith(f"{k}.") for p in paths)]

    def record(self, row: Mapping[str, Any]) -> Record:
        if self.template:
            inputs = _filled(self.template, row, self.inputs)
        else:
            inputs = _text(self.inputs[0], _value(row, self.inputs[0])) if self.inputs else ""
            for name in self.names:
                _refuse_a_system_prompt(row, name)
        references = [text for name in self.references for text in self._summaries(row, name)]
        record: Record
        if self.target is None:
            record = Record(inputs, *references[:1]) if self.references else Document(inputs)
        elif isinstance(targets := _value(row, self.target), list):
            each = _texts(self.target, targets)
            record = Record(inputs, " ".join(each[:1] if self.takes_first_target else each))
            record.has_several_targets = len(each) > 1
            references = references or each * self.takes_first_target
        else:
            record = Record(inputs, _text(self.target, targets))
        if references and references != [record.targets]:
            record.references = references
        if any(isinstance(_value(row, name), list) for name in self.references):
            record.has_several_targets = True
        if self.group:
            record.group = _text(self.group, _value(row, self.group), takes_numbers=True)
        if self.kept:
            record.kept = [_unchanged(name, _value(row, name)) for name in self.kept]
        if self.labels:
            record.labels = {name: _label(row, name) for name in self.labels}
        if self.rejected:
            record.rejected = _text(self.rejected, _value(row, self.rejected))
        if self.candidates:
            record.candidates = [t for n in self.candidates for t in _texts(n, _value(row, n))]
        return record

    def _summaries(self, row: Mapping[str, Any], name: str) -> list[str]:
        value = _value(row, name)
        if isinstance(value, list) and self.takes_first_target:
            return _texts(name, value)
        return [text] if (text := _text(name, value)).strip() else []


def listing(columns: Iterable[str]) -> str:
    names = [terminal.one_line(column[:60]) for column in columns if column.strip()]
    more = ", ..." * (len(names) > _MOST_LISTED)
    return f"found: {', '.join(names[:_MOST_LISTED]) or 'none'}{more}"


def without_indexes(path: str) -> str:
    return _INDEX.sub("", path)


def columns_of(row: Mapping[str, Any]) -> list[str]:
    """Returns the paths in a row. A list counts too, since a template can go through it."""

    def paths(path: str, value: Any, depth: int) -> Iterator[str]:
        if not (depth and value and isinstance(value, dict)):
            yield path
        for item in (value[:_MOST_LISTED] if isinstance(value, list) else [value]) if depth else ():
            for name, inner in item.items() if isinstance(item, dict) else ():
                yield from paths(f"{path}.{name}", inner, depth - 1)

    return list(dict.fromkeys(p for name, value in row.items() for p in paths(name, value, 4)))


def _value(row: Any, path: str) -> Any:
    try:
        return _follow(row, path)
    except KeyError:
        found = listing(columns_of(row) if isinstance(row, dict) else [])
        raise BadRecord(
            f'no field "{path}" ({found}). Give every record the same fields.'
        ) from None


def _follow(value: Any, path: str) -> Any:
    """Returns what lies at the path. Through a list, that is a list of what its items hold."""
    if isinstance(value, dict):
        if path in value:
            return value[path]
        for key, inner in value.items():
            if path.startswith(f"{key}."):
                with contextlib.suppress(KeyError):
                    return _follow(inner, path[len(key) + 1 :])
    elif isinstance(value, list):
        if path in chats.ROLES and any(map(chats.role_of, value)):
            return chats.said_by(path, value)
        first, _, rest = path.partition(".")
        if not _INDEX.fullmatch(f".{first}"):
            return [_follow(item, path) for item in value]
        item = value[int(first)] if int(first) < len(value) else None
        return _follow(item, rest) if rest else item
    elif value is None or path == "0":  # A lone text stands for a list of one.
        return value
    raise KeyError(path)


def _refuse_a_system_prompt(row: Any, path: str) -> None:
    """Only some rows may have one, so a turn's position does not tell whose it is."""
    if index := _INDEX.search(path):
        with contextlib.suppress(KeyError):
            if chats.role_of(_follow(row, path[: index.end()])) == "system":
                turns = path[: index.start()]
                raise BadFile(
                    f'"{path}" is a system prompt here. Name turns by their role: '
                    f"{', '.join(f'{turns}.{role}' for role in chats.ROLES)}."
                )


def _text(name: str, value: Any, takes_numbers: bool = False) -> str:
    """Returns a field's text. The texts of a list are joined with spaces."""
    if isinstance(value, str):
        if not value.isascii() and _SURROGATE.search(value):
            raise BadRecord(f'"{name}" holds half of a \\u surrogate pair. Remove it.')
        return value
    if isinstance(value, list):
        return " ".join(filter(None, (_text(name, v, takes_numbers).strip() for v in value)))
    if value is None or value != value:  # NaN, as pandas writes a missing value.
        return ""
    if isinstance(value, bytes):
        try:
            return value.decode()
        except UnicodeDecodeError:
            raise BadRecord(f'"{name}" is not UTF-8 text. Store it as a string.') from None
    if value is REPEATED:
        raise BadRecord(f'"{name}" occurs twice. Keep one.')
    if isinstance(value, dict):
        raise BadRecord(
            f'"{name}" holds an object ({listing(columns_of(value))}). Name a field in it, as in '
            f"{name}.NAME. {OTHER_SHAPES}"
        )
    if takes_numbers:
        return str(value).removesuffix(".0")  # JSON's whole numbers are read as floats.
    kinds = {bool: "boolean"} | dict.fromkeys((int, float, WholeNumber), "number")
    kind = kinds.get(type(value), type(value).__name__)
    raise BadRecord(f'"{name}" is a {kind}. Make it a string.')


def _label(row: Mapping[str, Any], name: str) -> str:
    """Nobody asked for this column, so it never makes its row a bad one."""
    if isinstance(value := row.get(name), WholeNumber):
        return value.digits
    try:
        return _text(name, value, takes_numbers=True)
    except BadRecord:
        return ""


def _texts(name: str, values: Any) -> list[str]:
    values = values if isinstance(values, list) else [values]
    return [text for value in values if (text := _text(name, value).strip())]


def _unchanged(name: str, value: Any) -> Any:
    """Returns a value as the file has it, and refuses one that could not be written again."""
    if isinstance(value, dict):
        return {_text(name, key): _unchanged(name, inner) for key, inner in value.items()}
    if isinstance(value, list):
        return [_unchanged(name, item) for item in value]
    if isinstance(value, WholeNumber):
        try:
            return int(value.digits)
        except ValueError:
            raise BadRecord(f'"{name}" has too many digits. Make it a string.') from None
    return _text(name, value) if isinstance(value, str | bytes) or value is REPEATED else value


@functools.cache
def template_pieces(template: str) -> list[tuple[str, str, str]]:
    """Returns each stretch of text, the field after it, and the template of that field's items."""
    pieces, text = [], ""
    with contextlib.suppress(ValueError):
        parsed = list(string.Formatter().parse(template))
        for literal, name, of_an_item, _ in parsed:
            text += literal
            if name is not None:
                pieces.append((text, name, of_an_item or ""))
                text = ""
        if pieces and all(name != "" and not conversion for _, name, _, conversion in parsed):
            return [*pieces, (text, "", "")]
    raise UserError(
        f"Cannot read {template!r} in input_template. Put each field in braces, as in "
        '"{query} {turns:{speaker}: {content}}", and double a brace that is text.'
    )


def template_fields(template: str) -> list[str]:
    return [name for _, name, _ in template_pieces(template)[:-1]]


def _filled(template: str, row: Any, names: Sequence[str]) -> str:
    """Returns the template with the row's values, or nothing if every one of them is empty."""
    pieces, values = template_pieces(template), []
    for name, (_, _, of_an_item) in zip(names, pieces, strict=False):
        value = _value(row, name)
        if of_an_item:
            items, inner = (
                value if isinstance(value, list) else [value],
                template_fields(of_an_item),
            )
            value = "\n".join(filter(None, (_filled(of_an_item, item, inner) for item in items)))
        values.append(_text(name, value, takes_numbers=True))
    if not any(map(str.strip, values)):
        return ""
    return "".join(piece[0] + value for piece, value in zip(pieces, [*values, ""], strict=True))
