"""Scores and samples for TensorBoard, under the original's tags."""

import textwrap
from collections.abc import Mapping, Sequence

from pegasus import files
from pegasus.backend import tf
from pegasus.evaluation.cases import Case, clipped

_TAGS = {
    "loss": "loss",
    "perplexity": "metrics/perplexity_pad_masked",
    "token_accuracy": "metrics/accuracy_pad_masked",
}


class Boards:
    """Keeps a writer for each subdirectory, since TensorBoard follows only its newest file."""

    def __init__(self, directory: files.Path) -> None:
        self._directory = directory
        self._writers: dict[str, tf.summary.SummaryWriter] = {}

    def write(
        self, name: str, step: int, scores: Mapping[str, float], samples: Sequence[Case] = ()
    ) -> None:
        try:
            if name not in self._writers:
                self._writers[name] = tf.summary.create_file_writer(str(self._directory / name))
            with self._writers[name].as_default(step):
                for score, value in scores.items():
                    tag = _TAGS.get(score, f"text_eval/{score.removesuffix('-token')}")
                    tf.summary.scalar(tag, value)
                for case in samples:
                    tf.summary.text(f"samples/{case.number}", _markdown(case))
            self._writers[name].flush()
        except tf.errors.OpError as error:
            raise OSError(error.message) from error

    def close(self) -> None:
        while self._writers:
            self._writers.popitem()[1].close()


def _markdown(case: Case) -> str:
    texts = {"Input": case.inputs, "Reference": case.targets, "Summary": case.prediction.text}
    # Indented, a text is a code block, in which Markdown and HTML mean nothing.
    return "\n\n".join(
        f"**{title}**\n\n" + textwrap.indent("\n".join(_lines(text)), "    ", lambda line: True)
        for title, text in texts.items()
    )


def _lines(text: str) -> list[str]:
    return [part for line in clipped(text, 1000).splitlines() for part in textwrap.wrap(line, 100)]
