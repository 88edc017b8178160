"""Writes the trainer's steps as HLO, with their inputs, for `benchmarks.gpu.run`. Needs no GPU.

Usage: python -m benchmarks.gpu.export --out=DIR --data=train.jsonl.gz --vocab=vocab.model [NAME...]

Each NAME gets NAME.hlo.gz, NAME.npz and NAME.json. Timings hold ids of the data, so keep them out
of the repository.
"""

import gzip
import itertools
import json
import pathlib
import random
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from benchmarks import workloads
from pegasus import files
from pegasus.backend import tf, without_grappler
from pegasus.data import sources
from pegasus.data.examples import Example, ExampleEncoder
from pegasus.data.packing import FixedLayout
from pegasus.decoding.search import Search, Settings
from pegasus.devices.device import Device
from pegasus.devices.options import DeviceOptions
from pegasus.models.interface import weight_signature
from pegasus.models.selection import build_model
from pegasus.params import overrides, registry
from pegasus.params.fields import Value
from pegasus.params.schema import Params
from pegasus.text.vocabulary import Vocabulary
from pegasus.training import feed, loss_scale
from pegasus.training.replica import CUE_SPEC, Replica
from pegasus.training.step import Step

Values = Mapping[str, Value]
Arrays = dict[str, np.ndarray]
# The serialised HLO, its arrays, and the other facts about it.
Export = tuple[bytes, Arrays, dict[str, Any]]

_REFERENCE = pathlib.Path(__file__).parents[2] / "tests/reference"
_REFERENCE_IDS = 454
_REFERENCE_VALUES: Values = {
    "hidden_size": 32,
    "filter_size": 128,
    "num_heads": 4,
    "num_encoder_layers": 2,
    "num_decoder_layers": 2,
    "max_input_len": 48,
    "max_target_len": 16,
    "dropout": 0.0,
}
_RELEASED_IDS = 96_103
_TIMED_STEPS = 32

# All but the one named tf32 forbid TensorFloat-32, which TensorFlow allows by default.
CHECKS: dict[str, Values] = {
    "float32": {},
    "tf32": {},
    "bfloat16": {"use_bfloat16": True},
    "float16": {"use_float16": True},
    "remat": {"remat": True, "micro_batch_size": 2},
    "adamw": {"optimizer_name": "adamw", "max_gradient_norm": 0.25, "weight_decay": 0.1},
    "dropout": {"dropout": 0.1},
}
DECODES = ["greedy", "beam4_alpha0.8", "beam4_min5_max10"]
TIMINGS: dict[str, tuple[str, Values]] = {
    f"{name}-{batch}-{kind}": (
        param_set,
        {**values, "batch_size": batch, "use_bfloat16": kind == "bfloat16"},
    )
    for name, param_set, values, batches in [
        ("benchmark", "aeslc_transformer", workloads.TRAINING, [16, 256]),
        ("base", "base", {}, [16, 128]),
        ("large", "large", {}, [64]),
    ]
    for batch in batches
    for kind in ("float32", "bfloat16")
}


def _params(param_set: str, values: Values) -> Params:
    changes = ",".join(f"{name}={overrides.spell(value)}" for name, value in values.items())
    return registry.get_params(param_set)(changes)


def _flat(function: Callable[..., Any], specs: Sequence[Any], jit: bool) -> Any:
    """Takes and returns lists of tensors, with a dict's in the order of their names."""

    def flat(*tensors: tf.Tensor) -> Any:
        return tf.nest.flatten(function(*tf.nest.pack_sequence_as(specs, tensors)))

    return tf.function(flat, jit_compile=jit, autograph=False)


def _lower(function: Callable[..., Any], specs: Sequence[Any]) -> bytes:
    lowered = _flat(function, specs, jit=True).experimental_get_compiler_ir(*tf.nest.flatten(specs))
    hlo: bytes = lowered(stage="hlo_serialized", platform_name="GPU")
    return hlo


class _Training:
    """One replica's step, in the layout that a run on a GPU would choose for these batches."""

    def __init__(self, params: Params, num_ids: int, batches: Sequence[Sequence[Example]]) -> None:
        device = Device("GPU", True, DeviceOptions(), tf.distribute.get_strategy())
        layout = device.layout(params, itertools.cycle(itertools.chain(*batches)))
        assert isinstance(layout, FixedLayout)
        self.layout, self._batches = layout, batches
        self.step = Step(build_model(params, num_ids), params, params.batch_size)
        self._replica = Replica(self.step, layout, replicas=1, at_once=1, jit=False)
        self.specs = [self._replica.state_spec, self._replica.share_spec, CUE_SPEC]

    def take_step(self, *arguments: Any) -> Any:
        state, share, cue = arguments
        return self._replica.take_step(state, share, cue, lambda sums: sums)

    def feeds(self, rates: np.ndarray) -> Arrays:
        """The fields of `Share` and `Cue` in order, each with a row for every step."""
        steps, (most, size) = len(self._batches), self._replica.share_spec.data.shape
        data, counts = np.zeros((steps, most, size), np.int32), np.zeros(steps, np.int32)
        for number, batch in enumerate(self._batches):
            packed = [np.append(*sides) for sides in self.layout.pack(batch)]
            data[number, : len(packed)], counts[number] = packed, len(packed)
        tokens = [sum(len(example.targets) for example in batch) for batch in self._batches]
        return {
            "feed/data": data,
            "feed/starts": np.zeros((steps, most), np.int32),  # A fixed layout reads neither.
            "feed/shapes": np.zeros((steps, most, 3), np.int32),
            "feed/count": counts,
            "feed/number": np.zeros(steps, np.int32),
            "feed/step": np.arange(steps, dtype=np.int32),
            "feed/target_tokens": np.array(tokens, np.int32),
            "feed/learning_rate": rates.astype(np.float32),
            "feed/wants_to_stop": np.zeros(steps, np.float32),
        }


def _reference_weights(names: Sequence[str]) -> Arrays:
    reader = tf.train.load_checkpoint(str(_REFERENCE / "model.ckpt-1500"))
    return {name: reader.get_tensor(name) for name in names}


def check(name: str) -> Export:
    """The 20 reference steps, with what TensorFlow makes of them on this CPU."""
    params = _params("aeslc_transformer", {**_REFERENCE_VALUES, **CHECKS[name]})
    steps = np.load(_REFERENCE / "steps.npz")
    batches = [
        [Example(i[i > 0], t[t > 0]) for i, t in zip(*batch, strict=True)]
        for batch in zip(steps["inputs"], steps["targets"], strict=True)
    ]
    tf.config.experimental.enable_tensor_float_32_execution(name == "tf32")
    training = _Training(params, _REFERENCE_IDS, batches)
    # AdamW's rate is absolute, where Adafactor's is relative to the weight.
    feeds = training.feeds(steps["learning_rate"] * (0.1 if name == "adamw" else 1))
    weights = _reference_weights(list(training.step.model.weight_specs()))
    start = {
        key: weights.get(key, np.full(shape, loss_scale.FIRST_VALUES.get(key, 0), np.float32))
        for key, shape in sorted(training.step.state_shapes().items())
    }
    # XLA draws other random numbers than TensorFlow's own kernels do.
    on_cpu = _flat(training.take_step, training.specs, jit=params.dropout > 0)
    state, figures = list(start.values()), []
    with without_grappler(), tf.device("CPU"):
        for one in zip(*feeds.values(), strict=True):
            *state, latest = on_cpu(*map(tf.constant, (*state, *one)))
            figures.append(latest)
    arrays = feeds | {f"start/{key}": value for key, value in start.items()}
    arrays |= {f"cpu/{k}": np.array(v) for k, v in zip(start, state, strict=True) if k in weights}
    arrays["cpu_figures"] = np.array(figures)
    if name not in ("adamw", "dropout"):  # The original took its steps with neither.
        arrays |= {key: steps[key] for key in steps if key.startswith("final/") or key == "loss"}
    facts = {"kind": "check", "dropout": params.dropout}
    return _lower(training.take_step, training.specs), arrays, facts


def decode(name: str) -> Export:
    decodes = json.loads((_REFERENCE / "decodes.json").read_text())
    run, ids = decodes["runs"][name], np.array(decodes["inputs"], np.int32)
    params = _params("aeslc_transformer", _REFERENCE_VALUES | run["params"])
    model = build_model(params, _REFERENCE_IDS)
    search = Search(model, Settings.from_params(params), Vocabulary.eos_id)
    inputs = {
        "feed/ids": ids,
        "feed/lengths": np.count_nonzero(ids, axis=1).astype(np.int32),
        "feed/keys": np.zeros(len(ids), np.int32),
    }
    specs = [weight_signature(model), *(tf.TensorSpec(x.shape, tf.int32) for x in inputs.values())]
    # The original goes on writing ids after an EOS.
    expected = np.array(run["ids"])
    ends = expected == Vocabulary.eos_id
    arrays = {f"start/{k}": v for k, v in _reference_weights(sorted(model.weight_specs())).items()}
    arrays |= inputs | {"expected": expected * (ends.cumsum(axis=1) == ends)}
    tf.config.experimental.enable_tensor_float_32_execution(True)
    return _lower(search.whole, specs), arrays, {"kind": "decode"}


def timing(name: str, data: str, vocab: str) -> Export:
    params = _params(*TIMINGS[name])
    vocabulary = Vocabulary.load(files.Path(vocab), params)
    encode, size = ExampleEncoder.from_params(params, vocabulary), params.batch_size
    texts = list(sources.open_source(f"jsonl:{data}").texts())
    examples = [encode(*pair) for pair in random.Random(0).choices(texts, k=_TIMED_STEPS * size)]
    batches = [examples[at : at + size] for at in range(0, len(examples), size)]
    # A model of that size starts from the released weights, whose logits are far wider.
    num_ids = _RELEASED_IDS if name.startswith("large") else vocabulary.num_ids
    tf.config.experimental.enable_tensor_float_32_execution(True)
    training = _Training(params, num_ids, batches)
    layout, model = training.layout, training.step.model
    unpadded = Example(np.ones(layout.input_width), np.ones(layout.target_width))
    facts = {
        "kind": "timing",
        "compute_type": params.compute_type,
        "batch_size": size,
        "layout": [layout.rows, layout.input_width, layout.target_width],
        "shapes": dict(sorted(training.step.state_shapes().items())),
        "tokens": [sum(len(e[side]) for e in examples) / _TIMED_STEPS for side in (0, 1)],
        "flops": feed.flops(model, examples) / _TIMED_STEPS,
        "unpadded_flops": feed.flops(model, [unpadded] * layout.rows),
    }
    feeds = training.feeds(np.full(_TIMED_STEPS, params.learning_rate))
    return _lower(training.take_step, training.specs), feeds, facts


def main() -> None:
    parser = workloads.argument_parser(__doc__)
    parser.add_argument("--out", required=True, type=pathlib.Path)
    known = [*CHECKS, *DECODES, *TIMINGS]
    parser.add_argument("names", nargs="*", help=f"all by default: {', '.join(known)}")
    args = parser.parse_args()
    if unknown := set(args.names).difference(known):
        parser.error(f"unknown names: {', '.join(sorted(unknown))}")
    args.out.mkdir(parents=True, exist_ok=True)
    for name in args.names or known:
        if name in TIMINGS:
            hlo, arrays, facts = timing(name, args.data, args.vocab)
        else:
            hlo, arrays, facts = (check if name in CHECKS else decode)(name)
        (args.out / f"{name}.hlo.gz").write_bytes(gzip.compress(hlo, 6))
        np.savez_compressed(args.out / f"{name}.npz", allow_pickle=False, **arrays)
        (args.out / f"{name}.json").write_text(json.dumps(facts))
        print(name, flush=True)


if __name__ == "__main__":
    main()
