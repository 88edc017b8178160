"""The steps that a start is to take."""

import dataclasses
import functools
import logging
import math
import zlib
from collections.abc import Sequence
from typing import Any, Self

from pegasus.checkpoints import bundles
from pegasus.checkpoints.origin import Origin
from pegasus.data.blocks import Source
from pegasus.errors import UserError
from pegasus.gaps import stop_words
from pegasus.optim.schedule import Schedule
from pegasus.params.pretrain_params import PretrainParams
from pegasus.params.schema import Params
from pegasus.training.options import RunOptions

_log = logging.getLogger(__name__)

_WARM_START_WARMUP_STEPS = 10_000
# AdamW's rate is absolute, and the presets' rates are meant for Adafactor.
_HIGH_ADAMW_RATE = 3e-3


@dataclasses.dataclass(frozen=True)
class Plan:
    params: Params
    options: RunOptions
    origin: Origin
    source: Source
    segment_ends: Sequence[int]
    planned_steps: int  # By the params, or else by the segments.

    @classmethod
    def make(
        cls, params: Params, options: RunOptions, origin: Origin, source: Source, ends: list[int]
    ) -> Self:
        # Rounded first, or 0.07 epochs of 100 examples would be more than 7 of them.
        examples = round(params.num_epochs * len(source), 6)
        size = options.device.global_batch_size(params)
        since_step, since_examples = _batch_size_since(origin, size)
        of_epochs = examples and since_step + math.ceil(max(examples - since_examples, 0) / size)
        planned_steps = params.train_steps or int(of_epochs) or max(ends, default=0)
        if not planned_steps:
            raise UserError("The run has no length. Set train_steps or num_epochs.")
        return cls(params, options, origin, source, ends or [planned_steps], planned_steps)

    @functools.cached_property
    def first_step(self) -> int:
        return self.origin.counter(bundles.STEP)

    @property
    def end(self) -> int:
        return self.segment_ends[-1]

    @property
    def last_step(self) -> int:
        """Of the whole run, which a later plan may be the one to reach."""
        return max(self.planned_steps, self.end)

    @property
    def global_batch_size(self) -> int:
        return self.options.device.global_batch_size(self.params)

    @functools.cached_property
    def schedule(self) -> Schedule:
        params, options, before = self.params, self.options, self.before
        if options.train_warmup_steps is not None:
            warmup = options.train_warmup_steps
        # A longer run, or one without its --train_init_checkpoint, must not warm up anew.
        elif (
            "warmup_steps" in before and before["params"].get("warmup_ratio") == params.warmup_ratio
        ):
            warmup = before["warmup_steps"]
        elif params.warmup_ratio:
            warmup = round(params.warmup_ratio * self.planned_steps)
        else:
            warmup = _WARM_START_WARMUP_STEPS if options.train_init_checkpoint else 0
        return Schedule(params, warmup, self.last_step)

    def facts(self) -> dict[str, Any]:
        """For run.json."""
        reached = [end for end in self.before.get("segment_ends", []) if self._has_passed(end)]
        return {
            "last_step": self.last_step,
            "segment_ends": sorted({*reached, *self.segment_ends}),
            "global_batch_size": self.global_batch_size,
            "batch_size_since": _batch_size_since(self.origin, self.global_batch_size),
            "warmup_steps": self.schedule.warmup_steps,
            "data": self.data,
            **{key: value for key, value in self.origin.facts.items() if key == "published"},
        }

    def warn_of_rates(self) -> None:
        params, schedule, before = self.params, self.schedule, self.before
        if schedule.warmup_steps > self.end:
            _log.warning(
                f"The warm-up of {schedule.warmup_steps} steps is longer than the run of "
                f"{self.end}, so the learning rate reaches only "
                f"{100 * self.end / schedule.warmup_steps:.3g}% of its peak. "
                "Lower --train_warmup_steps."
            )
        if params.optimizer_name == "adamw" and params.learning_rate > _HIGH_ADAMW_RATE:
            _log.warning(
                f"learning_rate={params.learning_rate} is high for AdamW, which usually takes "
                "1e-5 to 1e-3."
            )
        length = max(before.get("last_step", self.last_step), self.first_step)
        was = dataclasses.replace(schedule, last_step=length)(self.first_step)
        if was != (now := schedule(self.first_step)):
            _log.warning(
                f"The schedule now spans {self.last_step} steps, which moves the learning rate "
                f"from {was:.3g} to {now:.3g}."
            )

    @functools.cached_property
    def before(self) -> dict[str, Any]:
        """The run.json of the run that is resumed."""
        return self.origin.facts if self.origin.resumes else {}

    @functools.cached_property
    def data(self) -> dict[str, Any]:
        data = {"examples": len(self.source), "fingerprint": self.source.fingerprint()}
        if isinstance(self.params, PretrainParams):  # They decide the gaps, and may be in a file.
            ignored = sorted(stop_words.load(self.params.parser_rouge_stopwords_filename))
            data["stop_words"] = zlib.crc32(" ".join(ignored).encode())
        return data

    def _has_passed(self, step: object) -> bool:
        return isinstance(step, int) and step <= self.first_step


def _batch_size_since(origin: Origin, size: int) -> list[int]:
    """Returns the step from which the run has had this size, and the examples before it."""
    before, step = origin.facts if origin.resumes else {}, origin.counter(bundles.STEP)
    since, examples = before.get("batch_size_since", [0, 0])
    if since > step:  # The run has been taken back to before the change.
        return [step, origin.counter(bundles.EXAMPLES_SEEN)]
    if (was := before.get("global_batch_size", size)) != size:
        return [step, examples + (step - since) * was]
    return [since, examples]
