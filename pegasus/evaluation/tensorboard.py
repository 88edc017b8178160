"""Scores and samples for TensorBoard, under the original's tags."""

import textwrap
from collections.abc import Mapping, Sequence

from pegasus.evaluation.cases import Case, clipped

_TAGS = {
    "loss": "loss",
    "perplexity": "metrics/perplexity_pad_masked",
    "token_accuracy": "metrics/accuracy_pad_masked",
}


def tagged(scores: Mapping[str, float], samples: Sequence[Case] = ()) -> dict[str, float | str]:
    tags = (_TAGS.get(name, f"text_eval/{name.removesuffix('-token')}") for name in scores)
    texts = {f"samples/{case.number}": _markdown(case) for case in samples}
    return {**dict(zip(tags, scores.values(), strict=True)), **texts}


def _markdown(case: Case) -> str:
    texts = {"Input": case.inputs, "Reference": case.targets, "Summary": case.prediction.text}
    # Indented, a text is a code block, in which Markdown and HTML mean nothing.
    return "\n\n".join(
        f"**{title}**\n\n" + textwrap.indent("\n".join(_lines(text)), "    ", lambda line: True)
        for title, text in texts.items()
    )


def _lines(text: str) -> list[str]:
    return [part for line in clipped(text, 1000).splitlines() for part in textwrap.wrap(line, 100)]
