"""Finds the best checkpoint of a run without best.json, by the scores that are filed for it."""

import collections
import contextlib
import json
import re
from typing import NamedTuple

from pegasus import files
from pegasus.checkpoints.store import CheckpointList
from pegasus.errors import NotThereYet, UserError
from pegasus.evaluation import metrics
from pegasus.evaluation.evaluator import comparable_part
from pegasus.evaluation.table import (
    read_text_metrics,
)

# What continuous_eval writes, and then what evaluate does.
_DEV_TAGS = ("eval_decode_dev", ".dev.full", ".dev")
_NAME = re.compile(r".*?-(\d+)-(.*)\.txt")

Scores = dict[int, float]  # By step.


class Ranking(NamedTuple):
    steps: list[int]  # Of the checkpoints that exist, best first.
    best_of_all: int
    left_out: list[int]  # Steps that have been scored only under other settings.


def rank(checkpoints: CheckpointList, directory: files.Path, pattern: str | None) -> Ranking:
    """Ranks by the settings under which the most checkpoints were scored."""
    groups = _comparable_scores(directory, pattern)
    if not groups:
        raise NotThereYet(
            f"--best needs scores, and {directory} has none ({pattern or 'text_metrics-*dev.txt'})."
            " Train with --eval_every_steps, run evaluate or continuous_eval, or remove --best."
        )
    existing = set(filter(checkpoints.has, {step for scores in groups for step in scores}))
    if not existing:
        raise NotThereYet(
            f"Every checkpoint that has scores in {directory} has been deleted. Remove --best."
        )
    steps = [sorted(existing & scores.keys()) for scores in groups]
    most = max(steps, key=len)
    if other := next((own for own in steps if len(own) == len(most) and own != most), None):
        raise UserError(
            f"--best cannot rank steps {most} and {other}, which were scored under different "
            "settings. Evaluate them all under the same, or name one checkpoint as --model_dir."
        )
    scores = groups[steps.index(most)]
    ranked = sorted(scores, key=lambda step: (-scores[step], step))
    left = [step for step in ranked if step in existing]
    return Ranking(left, ranked[0], sorted(existing - scores.keys()))


def _comparable_scores(directory: files.Path, pattern: str | None) -> list[Scores]:
    globs = [f"text_metrics-*-{tag}{end}.txt" for tag in _DEV_TAGS for end in ("", ".[0-9]*")]
    groups: dict[str, Scores] = collections.defaultdict(dict)
    for path in (
        p for each in ([pattern] if pattern else globs) for p in files.named(directory, each)
    ):
        if name := _NAME.fullmatch(path.name):
            # The original files no settings, so its scores count as comparable if their tag is one.
            settings = _settings(path.with_name(f"results-{name[1]}-{name[2]}.json")) or name[2]
            score = metrics.combined_rouge(read_text_metrics(path))
            groups[settings].setdefault(int(name[1]), score)
    return list(groups.values())


def _settings(path: files.Path) -> str:
    with files.reported(f"read {path}", "Check its permissions."):
        content = path.read_bytes() if path.exists() else b""
    with contextlib.suppress(ValueError, AttributeError):
        (results,) = json.loads(content).values()
        if part := comparable_part(results, metrics.COMBINED_ROUGE):
            return json.dumps(part, sort_keys=True)
    return ""
