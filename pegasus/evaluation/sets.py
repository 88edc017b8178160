"""Evaluation sets by name, as --eval_sets lists them."""

import dataclasses
import re
from collections.abc import Iterable
from typing import Self

from pegasus.data import sources
from pegasus.data.sources import patterns
from pegasus.data.sources.blocks import Source
from pegasus.errors import UserError
from pegasus.params import saved
from pegasus.params.schema import Params

_OWN = ("train", "dev", "test")


@dataclasses.dataclass(frozen=True)
class EvalSet:
    name: str
    pattern: str
    source: Source
    available: int  # Examples before the cap.
    fingerprint: str  # Of the examples before the cap.
    has_inputs: bool = True  # References alone can score a file of predictions.

    @property
    def shown_pattern(self) -> str:
        return saved.without_credentials(self.pattern)

    def capped(self, most: int) -> Self:
        """Keeps the first `most` examples, or all if that is not above 0."""
        if not 0 < most < len(self.source):
            return self
        if not self.pattern.startswith(f"{patterns.HELD_OUT}:"):
            return dataclasses.replace(self, source=self.source.first(most))
        # The training file may be sorted, so these come from all over it. They are read once.
        some = self.source.first(most, spread=True).texts()
        return dataclasses.replace(self, source=sources.spooled(self.pattern, some))


def parse(entries: Iterable[str]) -> dict[str, str | None]:
    """Maps each name to its pattern, or to None where the params hold it."""
    named: dict[str, str | None] = {}
    for entry in entries:
        name, equals, pattern = entry.partition("=")
        # Names go into file names.
        if not re.fullmatch(r"[\w-]{1,60}", name) or not (pattern if equals else name in _OWN):
            raise UserError(
                f'Cannot read "{entry}" in --eval_sets. List train, dev, test or NAME=PATTERN, '
                "with a name of letters, digits, _ and -, as in dev,news=jsonl:news.jsonl."
            )
        if name in named:
            raise UserError(f"--eval_sets has the name {name} twice. Rename one.")
        if pattern:
            patterns.parse(pattern)
        named[name] = pattern or None
    return named


def open_all(entries: Iterable[str], params: Params) -> list[EvalSet]:
    opened = []
    for name, own_pattern in parse(entries).items():
        if pattern := own_pattern or getattr(params, f"{name}_pattern"):
            source = sources.for_task(sources.open_source(pattern, params), params)
        else:
            pattern = sources.held_out_pattern(params)
            source = sources.open_held_out(params) if name == "dev" else Source([])
        if not source:
            raise UserError(
                f"There is no {name} set to evaluate. Set {name}_pattern, as in "
                f"--param_overrides={name}_pattern={name}.csv."
            )
        opened.append(EvalSet(name, pattern, source, len(source), source.fingerprint()))
    return opened
