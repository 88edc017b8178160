"""How each kind of device is best used. docs/benchmarks.md has the measurements."""

import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Self, TypeVar

from pegasus import backend
from pegasus.data import packing
from pegasus.data.examples import Example
from pegasus.errors import UserError

Task = TypeVar("Task")
Result = TypeVar("Result")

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

    def compile(self, function: Callable[..., Any], *specs: Any) -> Any:
        """Traces `function` for good: a concrete function is never traced again."""
        if self.xla:
            backend.start_xla()
        traced = backend.tf.function(function, jit_compile=self.xla, autograph=False)
        return traced.get_concrete_function(*specs)

    def map(self, work: Callable[[Task], Result], tasks: Iterable[Task]) -> Iterator[Result]:
        """Does as many tasks at a time as keep the device busy, and yields results in order."""
        with backend.without_grappler():
            threads = ThreadPoolExecutor(self.micro_batches_at_once, "pegasus-device")
            try:
                yield from threads.map(work, tasks)
            finally:
                threads.shutdown(cancel_futures=True)

    def slots(self, batch_size: int, max_input_len: int) -> int:
        """Returns how many input tokens to work on at a time."""
        # On a GPU, as much as one shard's padded batch, which users have sized to fit.
        return batch_size * max_input_len if self.is_gpu else _CPU_SLOTS

    def layout(
        self,
        sample: Iterator[Example],
        max_lengths: tuple[int, int],
        batch_size: int,
        num_shards: int,
    ) -> packing.Layout:
        """Reads from `sample` only if one shape must be chosen for the whole run."""
        slots = self.slots(batch_size, max_lengths[0])
        if not self.xla:
            return packing.FittedLayout(slots)
        size = batch_size * num_shards
        count = min(max(_SAMPLE_EXAMPLES // size, 1), _SAMPLE_STEPS)
        steps = [list(itertools.islice(sample, size)) for _ in range(count)]
        return packing.FixedLayout.for_steps(steps, max_lengths, max(slots // max_lengths[0], 1))


@contextlib.contextmanager
def memory_explained(fix: str) -> Iterator[None]:
    try:
        yield
    except (MemoryError, backend.tf.errors.ResourceExhaustedError) as error:
        raise UserError(f"Out of memory. {fix}") from error
