"""Sums over the steps of a log interval. A checkpoint holds them, so one can span a restart."""

import dataclasses
import math

from pegasus.backend.loop import Outcome
from pegasus.training.feed import Call


@dataclasses.dataclass
class Sums:
    steps: float = 0
    skipped_steps: float = 0
    real_tokens: float = 0
    slots: float = 0
    learning_rate: float = 0
    # Of the steps that were not skipped.
    target_tokens: float = 0
    loss: float = 0
    gradient_norm: float = 0

    def add(self, call: Call, outcome: Outcome) -> None:
        # One by one, so that the sums do not depend on how steps are grouped into calls.
        for at, (loss, norm) in enumerate(zip(*outcome, strict=True)):
            inputs, targets = call.feed.real_tokens[at].tolist()
            self.steps += 1
            self.real_tokens += inputs + targets
            self.slots += call.slots[at]
            self.learning_rate += float(call.feed.learning_rates[at])
            if math.isfinite(norm):
                self.target_tokens += targets
                self.loss += float(loss)
                self.gradient_norm += float(norm)
            else:
                self.skipped_steps += 1

    def figures(self) -> dict[str, float]:
        figures = {}
        if taken := self.steps - self.skipped_steps:
            figures["loss"] = self.loss / self.target_tokens
            figures["gradient_norm"] = self.gradient_norm / taken
        return figures | {
            "learning_rate": float(f"{self.learning_rate / self.steps:.7g}"),
            "padding_share": 1 - self.real_tokens / self.slots,
            "skipped_steps": int(self.skipped_steps),
        }
