"""Evaluation sets by name, as --eval_sets lists them."""

import dataclasses
import re
from collections.abc import Iterable
from typing import Self

from pegasus.data import patterns, sources
from pegasus.data.blocks import Source
from pegasus.errors import UserError
from pegasus.params.schema import Params

_OWN = ("train", "dev", "test")


@dataclasses.dataclass(frozen=True)
class EvalSet:
    name: str
    pattern: str
    source: Source
    available: int  # Examples before the cap.

    def capped(self, most: int) -> Self:
        """Keeps the first `most` examples, or all if that is not above 0."""
        return dataclasses.replace(self, source=self.source.first(most)) if most > 0 else self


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
        pattern = own_pattern or (
            sources.dev_pattern(params) if name == "dev" else getattr(params, f"{name}_pattern")
        )
        if not pattern:
            raise UserError(
                f"There is no {name} set to evaluate. Set {name}_pattern, as in "
                f"--param_overrides={name}_pattern={name}.csv."
            )
        source = sources.for_task(sources.open_source(pattern, params), params)
        if not source:
            raise UserError(
                f'Set {params.task_id} of "{pattern}" has no examples. Set dev_pattern.'
            )
        opened.append(EvalSet(name, pattern, source, len(source)))
    return opened
