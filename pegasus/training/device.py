"""How each kind of device is best used. docs/benchmarks.md has the measurements."""

import dataclasses
import itertools
from collections.abc import Iterator
from typing import Self

from pegasus import backend
from pegasus.data import packing
from pegasus.data.examples import Example

# A CPU is fastest on small micro-batches, two at a time: each fills the other's serial stretches.
_CPU_SLOTS = 768
_CPU_MICRO_BATCHES_AT_ONCE = 2
_SAMPLE_STEPS = 32
_SAMPLE_EXAMPLES = 4096


@dataclasses.dataclass(frozen=True)
class Device:
    is_gpu: bool
    xla: bool

    @classmethod
    def detect(cls, xla: bool | None) -> Self:
        is_gpu = backend.has_gpu()
        return cls(is_gpu, is_gpu if xla is None else xla)

    def __str__(self) -> str:
        if self.is_gpu:
            return f"GPU with{'' if self.xla else 'out'} XLA"
        return f"CPU with {'XLA' if self.xla else backend.cpu_kernels()}"

    @property
    def micro_batches_at_once(self) -> int:
        return 1 if self.is_gpu else _CPU_MICRO_BATCHES_AT_ONCE

    def layout(
        self,
        sample: Iterator[Example],
        max_lengths: tuple[int, int],
        batch_size: int,
        num_shards: int,
    ) -> packing.Layout:
        """Reads from `sample` only if one shape must be chosen for the whole run."""
        # On a GPU, as much as one shard's padded batch, which users have sized to fit.
        slots = batch_size * max_lengths[0] if self.is_gpu else _CPU_SLOTS
        if not self.xla:
            return packing.FittedLayout(slots)
        size = batch_size * num_shards
        count = min(max(_SAMPLE_EXAMPLES // size, 1), _SAMPLE_STEPS)
        steps = [list(itertools.islice(sample, size)) for _ in range(count)]
        return packing.FixedLayout.for_steps(steps, max_lengths, max(slots // max_lengths[0], 1))
