"""Reads another system's summaries, and lines them up with their references."""

import dataclasses
import itertools
import logging
import re
from collections.abc import Iterator
from typing import Self

from pegasus.data import sources
from pegasus.data.formats import Record, TextPair
from pegasus.data.sources import patterns
from pegasus.errors import UserError
from pegasus.evaluation.sets import EvalSet
from pegasus.inference.predictor import Prediction
from pegasus.params.schema import Params

_log = logging.getLogger(__name__)

_SEPARATOR = re.compile(r"(?m)^-----:\d+(?:\n|\Z)")


@dataclasses.dataclass(frozen=True)
class References:
    dataset: EvalSet
    is_scored: list[bool]  # For each row of the file. One with an empty side is not.

    @classmethod
    def open(cls, pattern: str, params: Params, name: str) -> Self:
        parsed = patterns.parse(pattern := patterns.or_text_file(pattern))
        if (
            isinstance(parsed, patterns.FilePattern)
            and parsed.kind == "text"
            and not parsed.targets
        ):
            lines = sources.open_column(pattern, "summary", params.text_encoding).texts()
            source = sources.spooled(pattern, (Record("", line.inputs) for line in lines))
        else:
            source = sources.open_references(pattern, params)
        sides = [(bool(row.inputs.strip()), bool(row.targets.strip())) for row in source.texts()]
        has_inputs = any(has_input for has_input, _ in sides)
        is_scored = [has_target and has_input == has_inputs for has_input, has_target in sides]
        if not any(is_scored):
            raise UserError(f'"{pattern}" has no references. Name data that has some.')
        if not has_inputs:
            _log.info("No inputs were found in %s, so no score needs them.", pattern)
        if empty := is_scored.count(False):
            _log.warning(f"Skipped {empty:,} rows of %s whose input or target is empty.", pattern)
            source = sources.spooled(pattern, itertools.compress(source.texts(), is_scored))
        dataset = EvalSet(name, pattern, source, len(source), source.fingerprint(), has_inputs)
        return cls(dataset, is_scored)

    def summaries_in(self, pattern: str, params: Params) -> list[str]:
        """Returns one for each scored row. The file may have one for each row that is not, too."""
        column = sources.open_column(
            patterns.or_text_file(pattern), "summary", params.text_encoding
        )
        texts = [row.inputs for row in column.texts()]
        if texts[:1] == ["-----:0"]:  # As `evaluate` and the original write them.
            texts = [text.removesuffix("\n") for text in _SEPARATOR.split("\n".join(texts))[1:]]
        rows, scored = len(self.is_scored), len(self.dataset.source)
        while len(texts) > rows and not texts[-1].strip():
            texts.pop()
        if len(texts) == rows:
            return list(itertools.compress(texts, self.is_scored))
        if len(texts) != scored:
            raise UserError(
                f"{pattern} has {len(texts):,} summaries, and {self.dataset.pattern} has {rows:,} "
                "examples. Give each example one summary, in the same order. In a text file, a "
                "summary is one line."
            )
        return texts

    def paired(self, summaries: list[str]) -> Iterator[tuple[TextPair, Prediction]]:
        predictions = (Prediction(text, False, False) for text in summaries)
        return zip(self.dataset.source.texts(), predictions, strict=True)
