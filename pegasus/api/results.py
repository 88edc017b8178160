"""Scores as Python gets them: a dict that is shown as the command's table."""

import html
from collections.abc import Mapping
from typing import Any, Self

from pegasus import terminal
from pegasus.evaluation.comparison import Comparison
from pegasus.evaluation.outputs import format_table
from pegasus.evaluation.scoring import Evaluation


class Results(dict[str, Any]):
    """Holds what --results would."""

    def __init__(self, values: Mapping[str, Any], table: str) -> None:
        super().__init__(values)
        self._table = terminal.printable(table)

    @classmethod
    def of_evaluation(cls, evaluation: Evaluation) -> Self:
        return cls(evaluation.results(), format_table(evaluation))

    @classmethod
    def of_comparison(cls, comparison: Comparison) -> Self:
        return cls(comparison.results(), comparison.table())

    def __repr__(self) -> str:
        return self._table

    def _repr_html_(self) -> str:
        # The class keeps MathJax from taking the $ in a name for a formula.
        return f'<pre class="tex2jax_ignore mathjax_ignore">{html.escape(self._table)}</pre>'
