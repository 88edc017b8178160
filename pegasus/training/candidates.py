"""Readies the data of an objective that ranks: writes the candidates, ranks them and keeps them.

The run keeps each part of that work as a file, so a killed job goes on, and a resumed run has the
same examples.
"""

import contextlib
import functools
import hashlib
import itertools
import json
import logging
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from pegasus import files
from pegasus.checkpoints.trained import TrainedModel
from pegasus.data import sources
from pegasus.data.formats import Record, TextPair, references_of
from pegasus.data.sources.blocks import Member, Source
from pegasus.data.tokenizing import ExampleEncoder
from pegasus.errors import UserError
from pegasus.evaluation import metrics, scoring
from pegasus.evaluation.pairs import TargetScorer
from pegasus.evaluation.sets import EvalSet
from pegasus.inference.predictor import LengthCounts, Predictor
from pegasus.models.interface import Weights
from pegasus.params.extensions import MODELS, OBJECTIVES
from pegasus.params.schema import INPUT_FORM, Params
from pegasus.terminal import Progress
from pegasus.training.callbacks import RunContext

_log = logging.getLogger(__name__)

_BATCHES_A_PART = 16
_ROWS_FOR_THE_SETTINGS = 1000  # Their script decides how ROUGE finds words.
# What a part depends on, beside its rows. Decoding may change on a resume, but not the candidates.
_SETTINGS = (
    *(*INPUT_FORM, "max_input_len", "max_target_len"),
    *("rank_by", "num_candidates", "candidate_diversity"),
)
_WITHOUT_OTHER_SEARCHES: dict[str, Any] = {
    "temperature": 0.0,
    "top_k": 0,
    "top_p": 0.0,
    "rerank": "",
}
_WITHOUT_OTHER_SEARCHES |= {"rerank_candidates": 0, "long_inputs": "truncate"}

Line = dict[str, Any]


class Examples(NamedTuple):
    """What the steps are taken on."""

    source: Source
    target_width: int = 0  # What the longest example needs, if it has several targets.


def check(params: Params, source: Source, has_start: bool) -> None:
    """Refuses a run that cannot rank, before anything is written."""
    objective = f"objective={params.choice(OBJECTIVES)}"
    if not has_start:
        raise UserError(f"{objective} improves a trained model. Pass --train_init_checkpoint.")
    if not (params.rejected_field or params.candidate_fields or params.rank_by):
        raise UserError(
            f"{objective} needs summaries to rank. Name their columns with rejected_field or "
            "candidate_fields, or use --params=calibrate to have the model write them."
        )
    if MODELS.is_a_users(params.model_name) or params.pretrains:
        raise UserError(f"{objective} needs a built-in model, and a preset such as fine_tune.")
    for name in filter(params.__getitem__, ("add_task_id", "length_bucket_size", "shrink")):
        raise UserError(f"{objective} does not work with {name}. Remove one of them.")
    if params.rank_by:
        criterion(params)
    rows = source.texts() if params.candidate_fields else ()
    most = max((len(set(getattr(row, "candidates", ()))) for row in rows), default=0)
    if most > params.num_candidates:
        raise UserError(f"A row has {most} candidates. Set num_candidates={most}.")


def criterion(params: Params) -> metrics.Criterion:
    name = metrics.score_named(params.rank_by, "rank_by")
    if name in metrics.LIKELIHOOD or not (direction := metrics.directions()[name]):
        raise UserError(
            f"{name} does not say which of two summaries is better. Set rank_by to a score such "
            "as rouge-combined or faithfulness."
        )
    return metrics.Criterion(name, direction)


class Candidates:
    def __init__(
        self, context: RunContext, source: Source, start: Callable[[], TrainedModel], keeps: bool
    ) -> None:
        """`start` opens the model that the run began with. Files are written only if it `keeps`."""
        self._context, self._params, self._start = context, context.params, functools.cache(start)
        self._source, self._directory = source, context.run.candidates if keeps else None
        self._encoder = ExampleEncoder.from_params(context.params, context.get_vocabulary())
        self._needs_log_probs = context.params.build(OBJECTIVES).needs_start_log_probs
        self._numbers, self._longest = itertools.count(), 0

    def ranked(self) -> Examples:
        """Leaves out the rows whose summaries are all equal."""
        params, plan, source = self._params, self._context.plan, self._source
        rows = source.sample(plan.ranked_rows, params.seed)
        if len(rows) < min(len(source), plan.end * plan.global_batch_size):
            _log.warning(
                f"The run goes through the {len(rows):,} rows that it ranked at first, of "
                f"{len(source):,}. For more of them, start a longer run in a new --model_dir."
            )
        work = "Writing and ranking" if params.writes_candidates else "Ranking"
        _log.info(f"{work} the summaries of {len(rows):,} rows.")
        with Progress("row", len(rows)) as progress:
            members = [
                Member(sources.spooled(params.train_pattern, self._records(own, progress)), weight)
                for own, weight in rows.members or [Member(rows, 1)]
            ]
        if not (members := [member for member in members if member.source]):
            by = f"rank_by={params.rank_by}" if params.rank_by else "the data"
            raise UserError(
                f"No row has two summaries of which one is better. Check {by}, and start again "
                "with --overwrite_output."
            )
        whole = Source.mixture(members) if rows.members else members[0].source
        if left_out := len(rows) - len(whole):
            # Short candidates often tie, so only a majority suggests a mistake.
            say = _log.warning if left_out > len(whole) else _log.info
            say(f"Leaving out {left_out:,} of {len(rows):,} rows, where no summary beats another.")
        return Examples(whole, 8 * -(-self._longest // 8))

    def _records(self, source: Source, progress: Progress) -> Iterator[Record]:
        rest, size = source.texts(), _BATCHES_A_PART * self._context.plan.global_batch_size
        while rows := list(itertools.islice(rest, size)):
            for row, line in zip(rows, self._part(rows), strict=True):
                if len(set(line["ranks"]) - {0}) > 1:
                    record = Record(*row)
                    record.candidates = line.get("candidates") or self._given(row)
                    record.ranks = line["ranks"]
                    record.start_log_probs = line.get("start_log_probs", ())
                    self._longest = max(self._longest, line["target_ids"])
                    yield record
            progress.add(len(rows))

    def _part(self, rows: Sequence[TextPair]) -> list[Line]:
        """Reads what an earlier start has stored for these rows, or else does the work."""
        context, directory = self._context, self._directory
        if not directory:
            return self._lines(rows)
        settings = [self._needs_log_probs, *map(self._params.__getitem__, _SETTINGS)]
        texts = [[*row, references_of(row), self._given(row)] for row in rows]
        key = hashlib.sha256(json.dumps([settings, texts]).encode()).hexdigest()[:16]
        number = f"{next(self._numbers):06}"
        lines = _read(path := directory / f"{number}-{key}.jsonl")
        if context.device.hosts.any(len(lines) != len(rows)):
            lines = self._lines(rows)
            with context.device.hosts.together(), context.run.writing():
                if context.is_chief:
                    directory.mkdir(exist_ok=True)
                    for outdated in files.named(directory, f"{number}-*.jsonl"):
                        outdated.unlink()
                    text = "".join(json.dumps(line, ensure_ascii=False) + "\n" for line in lines)
                    files.write_atomically(path, text.encode(), private=True)
        return lines

    def _lines(self, rows: Sequence[TextPair]) -> list[Line]:
        params = self._params
        each = self._written(rows) if params.writes_candidates else list(map(self._given, rows))
        lines: list[Line] = []
        for row, own, ranks in zip(rows, each, self._ranks(rows, each), strict=True):
            texts = {}
            if params.writes_candidates:  # With the row, so that the files are training data too.
                own[:] = [text for _, text in sorted(zip(ranks[1:], own, strict=True))]
                ranks.sort()
                texts = {"inputs": row.inputs, "targets": row.targets, "candidates": own}
            ids = sum(len(self._encoder.encode_target(text)) for text in (row.targets, *own))
            lines.append(texts | {"ranks": ranks, "target_ids": ids})
        if self._needs_log_probs:
            summaries = [(r.inputs, [r.targets, *own]) for r, own in zip(rows, each, strict=True)]
            found = self._scorer.log_probs(self._start().weights, summaries)
            for line, targets in zip(lines, found, strict=True):
                line["start_log_probs"] = [float(of_ids.sum()) for of_ids in targets]
        return lines

    def _given(self, row: TextPair) -> list[str]:
        params = self._params
        if params.rejected_field:
            rejected = getattr(row, "rejected", "")
            return [rejected] * (rejected.strip() not in ("", row.targets.strip()))
        return list(dict.fromkeys(getattr(row, "candidates", ())))

    def _written(self, rows: Sequence[TextPair]) -> list[list[str]]:
        predictor, weights = self._writer
        predictions = predictor.predict(weights, (row.inputs for row in rows), LengthCounts())
        texts = ((c.summary.strip() for c in own.candidates) for own in predictions)
        return [list(dict.fromkeys(filter(None, own))) for own in texts]

    def _ranks(self, rows: Sequence[TextPair], each: Sequence[Sequence[str]]) -> list[list[int]]:
        """The target's comes first. Beside candidates, it serves the cross-entropy alone."""
        if self._params.rejected_field:
            return [[1, 2][: 1 + len(own)] for own in each]
        if not self._params.rank_by:
            return [list(range(1 + len(own))) for own in each]
        by, (metric, settings) = criterion(self._params), self._judge
        # ROUGE is twice as fast without the figures that compare a summary with its input.
        reads_inputs = metrics.owners()[by.name] != metrics.ALWAYS
        examples = (
            metrics.Example(row.inputs if reads_inputs else None, references_of(row), text)
            for row, own in zip(rows, each, strict=True)
            for text in own
        )
        # Rounded, so that the order of a sum does not break a tie.
        merits = (round(by.merit(scores.values), 9) for scores in metric.score(examples, settings))
        of_rows = [list(itertools.islice(merits, len(own))) for own in each]
        return [[0, *(1 + sum(other > m for other in own) for m in own)] for own in of_rows]

    @functools.cached_property
    def _writer(self) -> tuple[Predictor, Weights]:
        params, device, count = self._params, self._context.device, self._params.num_candidates
        own = params.for_evaluation().replace(**_WITHOUT_OTHER_SEARCHES, beam_size=count)
        trained = self._start().with_params(own)
        predictor = Predictor(trained, device, count, device.hosts, params.candidate_diversity)
        return predictor, predictor.weights_of(trained)

    @functools.cached_property
    def _scorer(self) -> TargetScorer:
        device = self._context.device
        return TargetScorer(self._start().with_params(self._params), device, device.hosts)

    @functools.cached_property
    def _judge(self) -> tuple[metrics.Metric, dict[str, Any]]:
        name = metrics.owners()[criterion(self._params).name]
        metric = metrics.build([name], self._params)[name]
        metric.open(self._context.device)
        sample = self._source.sample(_ROWS_FOR_THE_SETTINGS, self._params.seed)
        return metric, scoring.settings_of(self._params, EvalSet("train", "", sample, 0, ""))


def _read(path: files.Path) -> list[Line]:
    """A part that is missing or damaged has no lines."""
    with files.reported(f"read {path}", files.access_fix(path)):
        content = path.read_bytes() if path.exists() else b""
    with contextlib.suppress(ValueError):
        return list(map(json.loads, content.splitlines()))
    return []
