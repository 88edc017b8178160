"""Times our beam search, from ids on the host to ids on the host."""

import dataclasses
import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from benchmarks import timing
from benchmarks.accelerator import examples, ours
from benchmarks.accelerator.job import Figures, Job, serve
from pegasus.backend import ops
from pegasus.backend.device import DevicePool
from pegasus.backend.jax import jax
from pegasus.backend.jax.device import JaxDevice
from pegasus.inference.decoders import decode_all, make_decoder
from pegasus.inference.search import Search
from pegasus.models.architectures import build_model, decoding_signature, for_device
from pegasus.models.interface import Weights
from pegasus.params.schema import Params


class _CompilingAhead(JaxDevice):
    """Given weights that are on the host, it compiles the search and does not run it.

    JAX never returns memory to the GPU, so a search that ran early would take it from other cases.
    """

    def compile(self, function: Callable[..., Any], *specs: Any) -> Callable[..., Any]:
        jitted = jax.jit(ops.using("jax")(function))
        programs: dict[tuple[int, ...], Any] = {}

        def call(weights: Weights, ids: np.ndarray, *others: np.ndarray) -> Any:
            if not isinstance(next(iter(weights.values())), np.ndarray):
                return programs[ids.shape](*jax.device_put((weights, ids, *others)))
            if ids.shape not in programs:
                programs[ids.shape] = None  # Other threads leave it to this one.
                programs[ids.shape] = jitted.lower(weights, ids, *others).compile()
            return ids, ids  # In place of the outputs and their scores, which nothing reads.

        return call


def measure(job: Job, wait_for_turn: Callable[[], None]) -> Figures:
    params, opened = Params(**job.values), ours.open_device(job)
    device = _CompilingAhead(
        **{f.name: getattr(opened, f.name) for f in dataclasses.fields(opened)}
    )
    model = for_device(build_model(params, params.vocab_rows), params, device)
    kept_as = decoding_signature(model, params.decoding_type)
    rng, weights = np.random.default_rng(params.seed), {}
    for name, spec in model.weight_specs().items():
        weights[name] = np.asarray(spec.initializer(rng, spec.shape), kept_as[name].dtype)

    search = Search.from_params(model, params)
    decode, size = make_decoder(search, device, params), params.examples_at_once
    inputs = sorted((ids for ids, _ in examples.draw(job)), key=len, reverse=True)
    batches = [inputs[at : at + size] for at in range(0, len(inputs), size)]
    with ThreadPoolExecutor(job.batches) as threads:
        list(threads.map(functools.partial(decode, weights), batches))

    wait_for_turn()
    pool = DevicePool(device, weights)

    def decode_once() -> None:
        outputs = np.array([output.ids[0] for output in decode_all(decode, pool, inputs, size)])
        assert outputs.shape == (len(inputs), params.max_decode_len)
        assert examples.EOS not in outputs and outputs[:, -1].any(), "An output ended early."

    seconds = timing.seconds_when_warm(decode_once)
    return ours.figures(device, model) | {"examples_per_sec": len(inputs) / seconds}


if __name__ == "__main__":
    serve(measure)
