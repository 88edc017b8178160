"""Times our training: the loop and the prefetcher of `pegasus train`, on examples in memory."""

import itertools
import sys
import time

import numpy as np

from benchmarks.accelerator import examples, ours
from benchmarks.accelerator.job import UNTIMED_STEPS, Figures, Job, serve
from pegasus.data.packing import Example
from pegasus.models.architectures import build_model, for_device
from pegasus.params.schema import Params
from pegasus.training.batches import LoopInput, Prefetcher, packed_steps
from pegasus.training.state import TrainState
from pegasus.training.step import Step

_LEAST_SECONDS = 4


def measure(job: Job) -> Figures:
    params, device = Params(**job.values), ours.open_device(job)
    model = for_device(build_model(params, params.vocab_rows), params, device, training=True)
    data = [Example(*pair) for pair in examples.draw(job)]
    layout = device.layout(params, itertools.cycle(data))
    step = Step(model, params, params.batch_size)
    state = TrainState(step, device)
    began = time.perf_counter()
    loop = state.loop(layout)
    compiling = time.perf_counter() - began
    endless = enumerate(itertools.cycle(data))
    steps = packed_steps(endless, params.batch_size, layout, device.replicas, model)

    def take(call: LoopInput) -> None:
        # This waits for the last loss.
        outcome = loop.run(call.batches, state.step, lambda step: None)
        state.step += outcome.steps
        if not np.isfinite(outcome.gradient_norms).all():
            sys.exit(f"A loss or a gradient was not finite: {outcome.summed_losses.tolist()}")

    # Each timed call is one pass over the data.
    stops = 0, itertools.count(UNTIMED_STEPS, job.batches), lambda step, end: end
    with Prefetcher(steps, *stops, lambda _: params.learning_rate) as prefetcher:
        calls = prefetcher.calls()
        take(next(calls))
        prefetcher.wait()
        began, least = time.perf_counter(), 0 if job.tiny else _LEAST_SECONDS
        for call in calls:
            take(call)
            if (seconds := time.perf_counter() - began) >= least:
                break
    return ours.figures(device, model) | {
        "examples_per_sec": (state.step - UNTIMED_STEPS) * params.batch_size / seconds,
        "seconds_to_compile": compiling,
        "layout": str(layout),
        "padding_share": 1 - int(call.batches.real_tokens.sum()) / sum(call.slots),
    }


if __name__ == "__main__":
    serve(measure)
