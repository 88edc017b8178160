"""Times our beam search, from ids on the host to ids on the host."""

import numpy as np

from benchmarks import timing
from benchmarks.accelerator import examples, ours
from benchmarks.accelerator.job import Figures, Job, serve
from pegasus.backend.pool import DevicePool
from pegasus.inference.decoders import decode_all, make_decoder
from pegasus.inference.search import Search
from pegasus.models.architectures import build_model, decoding_signature, for_device, for_rows
from pegasus.params.schema import Params


def measure(job: Job) -> Figures:
    params, device = Params(**job.values), ours.open_device(job)
    model = for_rows(for_device(build_model(params, params.vocab_rows), params, device), 1)
    kept_as = decoding_signature(model, params.compute_type)
    rng, weights = np.random.default_rng(params.seed), {}
    for name, spec in model.weight_specs().items():
        weights[name] = np.asarray(spec.initializer(rng, spec.shape), kept_as[name].dtype)
    decode = make_decoder(Search.from_params(model, params), device, params)
    inputs, pool = [ids for ids, _ in examples.draw(job)], DevicePool(device, weights)

    def decode_once() -> None:
        decoded = decode_all(decode, pool, inputs, params.examples_at_once)
        outputs = np.array([output.ids[0] for output in decoded])
        assert outputs.shape == (len(inputs), params.max_decode_len)
        assert examples.EOS not in outputs and outputs[:, -1].any(), "An output ended early."

    seconds = timing.seconds_when_warm(decode_once)
    return ours.figures(device, model) | {"examples_per_sec": len(inputs) / seconds}


if __name__ == "__main__":
    serve(measure)
