"""Chooses the fields that hold a file's inputs and targets, and takes them from each row.

A field's name is a path, such as meta.title, turns.content or answers.0.text.
"""

import contextlib
import dataclasses
import functools
import logging
import re
import string
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from pegasus import terminal
from pegasus.data.formats import OTHER_SHAPES, BadFile, BadRecord, Document, Record, TextPair, chats
from pegasus.errors import UserError, suggest

_log = logging.getLogger(__name__)

_Pairs = Sequence[tuple[str, str]]
_PREFERRED = (
    ("inputs", "targets"),
    ("text", "summary"),
    ("article", "highlights"),
    ("document", "summary"),
    ("source", "target"),
)
# The others count only if none of the preferred pairs fits, so they make no file ambiguous.
WELL_KNOWN = (*_PREFERRED, ("dialogue", "summary"), ("article", "abstract"))
# Preference data, which likewise counts only if none of those fits.
_CHOSEN, REJECTED = "chosen", "rejected"
_PREFERENCES = tuple((name, _CHOSEN) for name in ("prompt", *dict(WELL_KNOWN)))

REPEATED = object()  # Stands for the value of a name that occurs twice in a row.
_PARAMS = ("input_field", "target_field")
_OR_IN_THE_PATTERN = ", or name this file's own columns, as in FILE#INPUT:TARGET."
_MOST_LISTED = 30
_INDEX = re.compile(r"\.[0-9]{1,9}(?=\.|$)")
# Such as </s> and <|im_end|>, with the spaces around them.
_CLOSING_TOKENS = re.compile(r"(\s*<[^<>\s]+>){0,3}\s*\Z")
_SURROGATE = re.compile("[\ud800-\udfff]")


class NoSuchFields(BadFile):
    pass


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


# Takes the columns of a file, and raises BadFile if they will not do.
Choose = Callable[[Sequence[str]], Selection]


@dataclasses.dataclass(frozen=True)
class Fields:
    """What the user asks for. An empty name means a well-known one."""

    names: tuple[str, str] = ("", "")
    labelled: bool = True
    insists: bool = True  # If false, a file without these names may use well-known ones.
    takes_documents: bool = False  # If only the input is named, or there is no target.
    template: str = ""
    group: str = ""
    takes_first_target: bool = False
    references: Sequence[str] = ()
    needs_references: bool = False  # If false, a file without any of them has its target read.
    trains: bool = False  # The target is then chosen as usual, whatever the references are.
    may_lack_inputs: bool = False
    kept: Sequence[str] = ()
    fix: str = ""  # How to name another field, if not by the params.
    labels: str = ""  # A regex for further columns to read as text, if there are any.
    rejected: str = ""  # Only training data must have it.
    candidates: Sequence[str] = ()

    def choose(self, columns: Sequence[str]) -> Selection:
        columns = chats.with_roles(columns)
        inputs, references = self._of_the_template(columns), self._of_the_references(columns)
        names = (inputs[0], self.names[1]) if inputs else self._of_a_chat(columns) or self.names
        asked = dataclasses.replace(self, names=names)
        if references and not self.trains:
            asked = dataclasses.replace(asked, labelled=False, takes_documents=False)
        try:
            chosen = asked._by_preference(columns)
        except NoSuchFields:
            if self.references and not (references or self.trains):
                _required(self.references[0], columns, "Correct reference_fields.")
            raise
        return Selection(
            inputs or tuple(filter(None, chosen[:1])),
            chosen[1] if len(chosen) > 1 else None,
            self.template if inputs else "",
            self.group and _required(self.group, columns, "Set dev_group_field."),
            self.takes_first_target,
            references,
            tuple(_kept(name, columns) for name in self.kept),
            tuple(name for name in columns if self.labels and re.fullmatch(self.labels, name)),
            self._of_the_rejected(columns, chosen[1:]),
            tuple(_required(n, columns, "Correct candidate_fields.") for n in self.candidates),
        )

    def _of_the_rejected(self, columns: Sequence[str], target: Sequence[str]) -> str:
        if self.rejected and self.trains:
            return _required(self.rejected, columns, "Correct rejected_field.")
        name = self.rejected or REJECTED * bool(_matches(_CHOSEN, target))
        return (name and _column(name, columns)) or ""

    def _by_preference(self, columns: Sequence[str]) -> tuple[str, ...]:
        """The input's name is empty if it may be, and the file has none."""
        with contextlib.suppress(NoSuchFields):
            return self._input_and_target(columns, _PREFERRED)
        try:
            return self._input_and_target(columns, WELL_KNOWN)
        except NoSuchFields:
            with contextlib.suppress(NoSuchFields):
                if _matches(_CHOSEN, columns):
                    return self._input_and_target(columns, _PREFERENCES)
            if not self.may_lack_inputs or self.names[0]:
                raise
            if not self.labelled:
                return ("",)
            names = [self.names[1]] if self.names[1] else [target for _, target in WELL_KNOWN]
            if len(found := {column for name in names if (column := _column(name, columns))}) != 1:
                raise
            return "", found.pop()

    def _of_a_chat(self, columns: Sequence[str]) -> tuple[str, str] | None:
        """Beside a column of summaries, a conversation is only what they summarize."""
        pair = chats.usual_fields(columns)
        if not pair or self.takes_documents or any(_matches(t, columns) for _, t in WELL_KNOWN):
            return None
        is_wanted = all(name in ("", own) for name, own in zip(self._wanted, pair, strict=False))
        return pair if is_wanted else None

    def _of_the_references(self, columns: Sequence[str]) -> tuple[str, ...]:
        """Returns nothing for a file that has none of them and need not, such as the training's."""
        if not (self.needs_references or any(_column(name, columns) for name in self.references)):
            return ()
        fix = f"Correct reference_fields{_OR_IN_THE_PATTERN}"
        return tuple(_required(name, columns, fix) for name in self.references)

    def log_substitutes(self, file_name: str, chosen: Selection) -> None:
        """Says which columns are read in a file that need not have the named ones, and has not."""
        wanted, names = self._wanted[: 1 + bool(chosen.target)], chosen.names
        wanted = wanted[bool(chosen.template) :]
        lacking = [name for name in wanted if name and not _matches(name, names)]
        if self.template and not chosen.template:
            lacking = [*_template_fields(self.template), *lacking]
        if not (chosen.references or self.trains):
            lacking += self.references
        if lacking:
            (_log.warning if self.labelled else _log.info)(
                f"{file_name} has no {' or '.join(lacking)}, so its {' and '.join(names)} "
                "will be read."
            )
        if self.rejected and not chosen.rejected:
            _log.warning(f"{file_name} has no {self.rejected}, so it has no pairs to score.")

    @property
    def guesses_inputs(self) -> bool:
        """Tells whether a model is to get inputs from a column that nobody has named."""
        return self.labelled and not (self.names[0] or self.template or self.may_lack_inputs)

    @property
    def _wanted(self) -> tuple[str, ...]:
        return self.names[: 1 + self.labelled]

    def _of_the_template(self, columns: Sequence[str]) -> tuple[str, ...]:
        """Returns the columns that the template names, or nothing if it does not apply."""
        if not self.template:
            return ()
        names, fix = _template_fields(self.template), "Correct input_template."
        applies = self.insists or any(_column(name, columns) for name in names)
        if not applies and _has_pair(columns, self.labelled, WELL_KNOWN):
            return ()
        found = tuple(_required(name, columns, fix) for name in names)
        for name, (_, _, of_an_item) in zip(found, _pieces(self.template), strict=False):
            for inner in _template_fields(of_an_item) if of_an_item else ():
                _required(f"{name}.{inner}", columns, fix)
        return found

    def _input_and_target(self, columns: Sequence[str], known: _Pairs) -> tuple[str, ...]:
        if self.takes_documents and not self._is_named(1, columns):
            wants_documents = self._is_named(0, columns) or not _has_pair(columns, True, known)
            if wants_documents:
                return dataclasses.replace(self, labelled=False)._choose(columns, known)
        return self._choose(columns, known)

    def _is_named(self, side: int, columns: Sequence[str]) -> bool:
        return bool(self.names[side] and (self.insists or _matches(self.names[side], columns)))

    def _choose(self, columns: Sequence[str], known: _Pairs) -> tuple[str, ...]:
        named = self._named(columns, known)
        pairs = {
            tuple(name or _column(usual, columns) for name, usual in zip(named, pair, strict=False))
            for pair in known
        }
        whole = [pair for pair in pairs if None not in pair and len(set(pair)) == len(pair)]
        if len(whole) > 1:
            whole = _likeliest(whole, columns, known)
        if len(whole) == 1:
            return tuple(map(str, whole[0]))
        wanted = [param for param, name in zip(_PARAMS, named, strict=False) if not name]
        if not wanted:
            raise NoSuchFields("input_field and target_field name one column. Change one.")
        cause = "several columns could be" if whole else "no well-known columns for"
        roles = " and ".join(param.removesuffix("_field") for param in wanted)
        has_only_inputs = self.labelled and not whole and _has_pair(columns, False, known)
        raise NoSuchFields(
            f"{cause} the {roles} ({_found(columns)}). Set {' and '.join(wanted)}, as in "
            f"--param_overrides={','.join(f'{param}=NAME' for param in wanted)}."
            + " To pre-train without targets, use --params=pegasus_small." * has_only_inputs
            + f" {OTHER_SHAPES}" * (not whole)
        )

    def _named(self, columns: Sequence[str], known: _Pairs) -> list[str | None]:
        named = [_column(name, columns) if name else None for name in self._wanted]
        if not (self.insists or any(named)) and _has_pair(columns, self.labelled, known):
            return named
        return [
            _required(name, columns, self._fix(param), taken=named) if name else None
            for param, name in zip(_PARAMS, self._wanted, strict=False)
        ]

    def _fix(self, param: str) -> str:
        return self.fix or f"Set {param}{_OR_IN_THE_PATTERN if self.labelled else '.'}"


def refuse_answers_in_inputs(
    pairs: Iterable[TextPair], chosen: Selection, columns: Sequence[str]
) -> None:
    """Data sets for chat models often have a `text` that is the whole prompt with its answer."""
    if chosen.names == _PREFERRED[0]:  # These names leave no doubt.
        return
    texts = [tuple(map(_without_closing_tokens, pair)) for pair in pairs]
    texts = [(inputs, target) for inputs, target in texts if inputs and target]
    found = [target for inputs, target in texts if inputs.endswith(target) and inputs != target]
    # A short target, such as a number, may be there by chance.
    if len(found) >= 0.9 * len(texts) and any(len(target) >= 8 for target in found):
        name = chosen.inputs[0]
        raise BadFile(
            f'the column "{name}" ends with the target "{chosen.target}", so a model would only '
            f"learn to copy it ({_found(columns)}). Set input_field or input_template to the input "
            f"without its answer, or set input_field={name} if this is meant."
        )


def _without_closing_tokens(text: str) -> str:
    return (text[:-100] + _CLOSING_TOKENS.sub("", text[-100:])).strip()


def _required(name: str, columns: Sequence[str], fix: str, taken: Sequence[object] = ()) -> str:
    if column := _column(name, columns):
        return column
    others = [terminal.one_line(c) for c in columns[:1000] if c and c not in taken]
    hint = f" {suggest(name, others)}" if others else ""
    raise NoSuchFields(f'no column "{name}" ({_found(columns)}). {fix}{hint}')


def _kept(name: str, columns: Sequence[str]) -> str:
    """An object can be kept whole, though only the fields in it are columns."""
    is_an_object = any(column.startswith(f"{name}.") for column in columns)
    return name if is_an_object else _required(name, columns, "Correct --keep_fields.")


def _found(columns: Iterable[str]) -> str:
    names = [terminal.one_line(column[:60]) for column in columns if column.strip()]
    more = ", ..." * (len(names) > _MOST_LISTED)
    return f"found: {', '.join(names[:_MOST_LISTED]) or 'none'}{more}"


def without_indexes(path: str) -> str:
    return _INDEX.sub("", path)


def _matches(name: str, columns: Sequence[str]) -> list[str]:
    return (
        [column for column in columns if column == name]
        or [c for c in columns if _plain(c) == _plain(name)]
        or [name] * (without_indexes(name) in columns)
    )


def _plain(name: str) -> str:
    """On a Mac, an accent may be a character of its own."""
    return unicodedata.normalize("NFC", name).strip().casefold()


def _column(name: str, columns: Sequence[str]) -> str | None:
    matches = _matches(name, columns)
    if len(matches) > 1:
        raise BadFile(f'"{name}" occurs twice. Rename one.')
    return matches[0] if matches else None


def _has_pair(columns: Sequence[str], labelled: bool, known: _Pairs) -> bool:
    return any(all(_matches(n, columns) for n in pair[: 1 + labelled]) for pair in known)


def _likeliest(
    choices: list[tuple[str | None, ...]], columns: Sequence[str], known: _Pairs
) -> list[tuple[str | None, ...]]:
    """Narrows several choices: to inputs/targets, or else to a pair with both names present."""
    present = [{_column(name, columns) for name in pair} for pair in known]
    own = [choice for choice in choices if present[0].issuperset(choice)]
    paired = [
        c for c in choices if any(None not in pair and pair.issuperset(c) for pair in present)
    ]
    # Beside a text, `source` usually says where it came from.
    texts = [choice for choice in choices if list(choice) == [_column("text", columns)]]
    return own or paired or texts or choices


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
        found = _found(columns_of(row) if isinstance(row, dict) else [])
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
            f'"{name}" holds an object ({_found(columns_of(value))}). Name a field in it, as in '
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
def _pieces(template: str) -> list[tuple[str, str, str]]:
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


def _template_fields(template: str) -> list[str]:
    return [name for _, name, _ in _pieces(template)[:-1]]


def _filled(template: str, row: Any, names: Sequence[str]) -> str:
    """Returns the template with the row's values, or nothing if every one of them is empty."""
    pieces, values = _pieces(template), []
    for name, (_, _, of_an_item) in zip(names, pieces, strict=False):
        value = _value(row, name)
        if of_an_item:
            items, inner = (
                value if isinstance(value, list) else [value],
                _template_fields(of_an_item),
            )
            value = "\n".join(filter(None, (_filled(of_an_item, item, inner) for item in items)))
        values.append(_text(name, value, takes_numbers=True))
    if not any(map(str.strip, values)):
        return ""
    return "".join(piece[0] + value for piece, value in zip(pieces, [*values, ""], strict=True))
