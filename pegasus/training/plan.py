"""Decides where a start of training begins and ends, and checks it against the saved run."""

import dataclasses
import logging
import math
import zlib
from collections.abc import Sequence
from typing import Any, Self

from pegasus.checkpoints.resume import ResumeState
from pegasus.checkpoints.run_directory import RunDirectory
from pegasus.data.overlap import LeftOut, TrainingData
from pegasus.data.sources.blocks import Source
from pegasus.errors import UserError
from pegasus.optim.schedule import Schedule
from pegasus.params import overrides, saved
from pegasus.params.extensions import OPTIMIZERS
from pegasus.params.schema import RUN, Params
from pegasus.text import gaps
from pegasus.training.options import RunOptions
from pegasus.training.start import Start

_log = logging.getLogger(__name__)

MOST_SUMMARY_STEPS = 100
_WARM_START_WARMUP_STEPS = 10_000  # The original's, whose presets mostly have 30,000 steps or more.
_TRAINABLE_PARAMS = ("lora_rank", "lora_alpha", "lora_targets", "freeze")
_DATA_PARAMS = {
    *("train_pattern", "input_field", "input_template", "target_field", "target_lists"),
    *("text_encoding", "dev_share", "dev_group_field"),
}


@dataclasses.dataclass(frozen=True)
class RunPlan:
    """The steps that one start is to take. Training saves at the end of each segment."""

    params: Params
    first_step: int
    segment_ends: Sequence[int]
    planned_steps: int  # The length of the run, by the params or else by the segments.
    warmup_steps: int
    global_batch_size: int
    batch_size_since: list[int]  # The step at which this size began, and the examples before it.
    data: dict[str, Any]  # The size and fingerprint of the training data.
    left_out: LeftOut
    earlier: dict[str, Any]  # The run.json of the run that is resumed, or {}.
    published: dict[str, Any] | None  # The hub model that the run descends from.
    base_is_published: bool  # LoRA is added to that model, just as it is on the hub.
    ranked_rows: int  # How many rows an objective that ranks draws on, or else 0.

    @classmethod
    def make(cls, start: Start, options: RunOptions, data: TrainingData, ends: list[int]) -> Self:
        params, initial, resume, facts = start.params, start.initial, start.resume, start.facts
        is_presets = "optimizer_name" in params.assigned and "learning_rate" not in params.assigned
        if is_presets and not resume and (fault := _rate_is_high(params)):
            raise UserError(f"The preset's {fault} Set learning_rate.")
        earlier, size = facts if resume else {}, options.device.global_batch_size(params)
        since_step, since_examples = _batch_size_since(resume, earlier, size)
        # Rounded first, or 0.07 epochs of 100 examples would be more than 7 of them.
        examples = round(params.num_epochs * len(data.source), 6)
        of_epochs = examples and since_step + math.ceil(max(examples - since_examples, 0) / size)
        planned_steps = params.train_steps or int(of_epochs) or max(ends, default=0)
        if not planned_steps:
            raise UserError("The run has no length. Set train_steps or num_epochs.")
        is_published = earlier.get("base_is_published", initial and initial.is_published(params))
        ranked_rows = len(data.source) * params.ranks
        if params.writes_candidates:  # That takes long, so a short run writes only what it needs.
            needed = max([planned_steps, *ends]) * size
            ranked_rows = earlier.get("ranked_rows") or min(ranked_rows, needed)
        return cls(
            params,
            first_step=resume.step if resume else 0,
            segment_ends=ends or [planned_steps],
            planned_steps=planned_steps,
            warmup_steps=_warmup_steps(params, options, earlier, planned_steps),
            global_batch_size=size,
            batch_size_since=[since_step, since_examples],
            data=_describe_data(params, data.source),
            left_out=data.left_out,
            earlier=earlier,
            published=facts.get("published"),
            base_is_published=bool(params.lora_rank and is_published),
            ranked_rows=ranked_rows,
        )

    @property
    def end(self) -> int:
        return self.segment_ends[-1]

    @property
    def last_step(self) -> int:
        """The last step of the whole run, which a later start may be the one to reach."""
        return max(self.planned_steps, self.end)

    @property
    def summary_steps(self) -> int:
        """The steps between logged metrics that give even a short run a curve."""
        return min(max(self.end // 20, 1), MOST_SUMMARY_STEPS)

    @property
    def schedule(self) -> Schedule:
        return Schedule(self.params, self.warmup_steps, self.last_step)

    def facts(self) -> dict[str, Any]:
        """Returns what run.json records of the plan."""
        ends = self.earlier.get("segment_ends", [])
        reached = [end for end in ends if isinstance(end, int) and end <= self.first_step]
        first = self.earlier.get("origins", {})
        return {
            "origins": {
                n: first.get(n, o) if o == RUN else o for n, o in self.params.origins.items()
            },
            "last_step": self.last_step,
            "segment_ends": sorted({*reached, *self.segment_ends}),
            "global_batch_size": self.global_batch_size,
            "batch_size_since": self.batch_size_since,
            "warmup_steps": self.warmup_steps,
            "data": self.data,
            "left_out": dataclasses.asdict(self.left_out),
            **({} if self.published is None else {"published": self.published}),
            **({"base_is_published": True} if self.base_is_published else {}),
            **({"ranked_rows": self.ranked_rows} if self.params.writes_candidates else {}),
        }

    def warn_of_rates(self) -> None:
        params, schedule, earlier = self.params, self.schedule, self.earlier
        if schedule.warmup_steps > self.end:
            _log.warning(
                f"The warm-up of {schedule.warmup_steps} steps is longer than the run of "
                f"{self.end}, so the learning rate reaches only "
                f"{100 * self.end / schedule.warmup_steps:.3g}% of its peak. "
                "Lower --train_warmup_steps."
            )
        if fault := _rate_is_high(params):
            _log.warning(fault)
        length = max(earlier.get("last_step", self.last_step), self.first_step)
        was = dataclasses.replace(schedule, last_step=length)(self.first_step)
        if was != (now := schedule(self.first_step)):
            _log.warning(
                f"The schedule now spans {self.last_step} steps, which moves the learning rate "
                f"from {was:.3g} to {now:.3g}."
            )


def check_resume(plan: RunPlan, options: RunOptions, run: RunDirectory) -> None:
    """Refuses params that would make the run another experiment, and changed data."""
    earlier = plan.earlier
    if not earlier:
        return
    changes = saved.differences(plan.params, earlier["params"])
    if "optimizer_name" in changes:
        raise UserError(
            f"{run.path} has no state for {plan.params.optimizer_name}. Set "
            f"optimizer_name={changes['optimizer_name'][1]}, or pass the run as "
            "--train_init_checkpoint, with a new --model_dir."
        )
    for name in filter(changes.__contains__, _TRAINABLE_PARAMS):
        raise UserError(
            f"{run.path} was trained with {name}={overrides.spell(changes[name][1])}, which "
            "decides what its checkpoints hold. Set it back, or pass the run as "
            "--train_init_checkpoint, with a new --model_dir."
        )
    shares = plan.params.held_out_share, saved.restored(earlier["params"]).held_out_share
    if shares[0] != shares[1]:
        changes["dev_share"] = shares  # Adding or removing dev_pattern does that too.
    if earlier.get("data") == plan.data:
        # The same examples, which have been moved or saved in another way.
        changes = {name: pair for name, pair in changes.items() if name not in _DATA_PARAMS}
    elif "data" in earlier and not changes.keys() & _DATA_PARAMS:
        changed = (
            f"The training data has changed since the last start: it had "
            f"{earlier['data'].get('examples')} examples, and has {plan.data['examples']}."
        )
        if not options.overwrite_params:
            raise UserError(
                f"{changed} Restore it, pass --overwrite_params to go on with the new data, or "
                "choose another --model_dir."
            )
        _log.warning("%s Some examples of this epoch will be repeated and some left out.", changed)
    if all(changes.get("teacher", [""])):
        del changes["teacher"]  # It may have been moved. Its checksum is compared when it is read.
    if "global_batch_size" in earlier:
        changes.pop("batch_size", None)
    counts = {
        "batch_size x --num_shards": (plan.global_batch_size, earlier.get("global_batch_size")),
        "--train_warmup_steps": (plan.warmup_steps, earlier.get("warmup_steps")),
    }
    changes |= {name: (now, was) for name, (now, was) in counts.items() if was not in (now, None)}
    listed = ", ".join(
        f"{name}={overrides.spell(now)} (was {overrides.spell(was)})"
        for name, (now, was) in changes.items()
    )
    if changes and not options.overwrite_params:
        raise UserError(
            f"{run.path} was trained with other params: {listed}. Set them back, "
            "pass --overwrite_params to go on with the new ones, or choose another --model_dir."
        )
    if changes:
        _log.warning("Going on with other params: %s.", listed)


def _rate_is_high(params: Params) -> str:
    most, name = params.build(OPTIMIZERS).highest_usual_rate, params.optimizer_name
    fault = (
        f"learning_rate={params.learning_rate} is high for {name}, which seldom takes over {most}."
    )
    return fault if params.learning_rate > most else ""


def _warmup_steps(
    params: Params, options: RunOptions, earlier: dict[str, Any], planned_steps: int
) -> int:
    if options.train_warmup_steps is not None:
        return options.train_warmup_steps
    # A run that is made longer, or resumed without --train_init_checkpoint, keeps its warm-up.
    if "warmup_steps" in earlier and earlier["params"].get("warmup_ratio") == params.warmup_ratio:
        return int(earlier["warmup_steps"])
    if params.warmup_ratio:
        return round(params.warmup_ratio * planned_steps)
    return min(_WARM_START_WARMUP_STEPS, planned_steps // 3) if options.train_init_checkpoint else 0


def _describe_data(params: Params, source: Source) -> dict[str, Any]:
    data = {"examples": len(source), "fingerprint": source.fingerprint()}
    if params.pretrains:  # Stop words decide the gaps, and their file can change.
        ignored = sorted(gaps.load_stop_words(params.parser_rouge_stopwords_filename))
        data["stop_words"] = zlib.crc32(" ".join(ignored).encode())
    if params.ranks and not params.writes_candidates:
        checksum = 0
        for row in source.texts():
            others = getattr(row, "rejected", ""), *getattr(row, "candidates", ())
            checksum = zlib.crc32("\0".join([*others, ""]).encode(), checksum)
        data["candidates"] = checksum
    return data


def _batch_size_since(resume: ResumeState | None, earlier: dict[str, Any], size: int) -> list[int]:
    if not resume:
        return [0, 0]
    since, examples = earlier.get("batch_size_since", [0, 0])
    if since > resume.step:  # The run has been taken back to before the change.
        return [resume.step, resume.examples_seen()]
    if (was := earlier.get("global_batch_size", size)) != size:
        return [resume.step, examples + (resume.step - since) * was]
    return [since, examples]
