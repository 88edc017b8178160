"""Chooses the fields that hold a file's inputs and targets."""

import contextlib
import dataclasses
import logging
import re
import unicodedata
from collections.abc import Callable, Iterable, Sequence

from pegasus import terminal
from pegasus.data.formats import OTHER_SHAPES, BadFile, TextPair, chats
from pegasus.data.formats.selection import (
    Selection,
    listing,
    template_fields,
    template_pieces,
    without_indexes,
)
from pegasus.errors import suggest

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

_PARAMS = ("input_field", "target_field")
_OR_IN_THE_PATTERN = ", or name this file's own columns, as in FILE#INPUT:TARGET."
# Such as </s> and <|im_end|>, with the spaces around them.
_CLOSING_TOKENS = re.compile(r"(\s*<[^<>\s]+>){0,3}\s*\Z")


class NoSuchFields(BadFile):
    pass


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
            lacking = [*template_fields(self.template), *lacking]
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
        names, fix = template_fields(self.template), "Correct input_template."
        applies = self.insists or any(_column(name, columns) for name in names)
        if not applies and _has_pair(columns, self.labelled, WELL_KNOWN):
            return ()
        found = tuple(_required(name, columns, fix) for name in names)
        for name, (_, _, of_an_item) in zip(found, template_pieces(self.template), strict=False):
            for inner in template_fields(of_an_item) if of_an_item else ():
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
            f"{cause} the {roles} ({listing(columns)}). Set {' and '.join(wanted)}, as in "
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
            f"learn to copy it ({listing(columns)}). Set input_field or input_template to the "
            f"input without its answer, or set input_field={name} if this is meant."
        )


def _without_closing_tokens(text: str) -> str:
    return (text[:-100] + _CLOSING_TOKENS.sub("", text[-100:])).strip()


def _required(name: str, columns: Sequence[str], fix: str, taken: Sequence[object] = ()) -> str:
    if column := _column(name, columns):
        return column
    others = [terminal.one_line(c) for c in columns[:1000] if c and c not in taken]
    hint = f" {suggest(name, others)}" if others else ""
    raise NoSuchFields(f'no column "{name}" ({listing(columns)}). {fix}{hint}')


def _kept(name: str, columns: Sequence[str]) -> str:
    """An object can be kept whole, though only the fields in it are columns."""
    is_an_object = any(column.startswith(f"{name}.") for column in columns)
    return name if is_an_object else _required(name, columns, "Correct --keep_fields.")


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
