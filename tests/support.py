"""Paths, settings and small helpers that several test files use."""

import json
import os
import pathlib
import subprocess
import sys

import numpy as np
import pytest

from pegasus.data import infeed
from pegasus.data.examples import Example
from pegasus.params import estimator_utils, overrides, registry

ROOT = pathlib.Path(__file__).parent.parent
REFERENCE = ROOT / "tests/reference"
CHECKPOINT = REFERENCE / "model.ckpt-1500"
AESLC = ROOT.parent / "shared/data/aeslc"
needs_aeslc = pytest.mark.skipif(not AESLC.is_dir(), reason=f"the AESLC corpus is not at {AESLC}")

# The model of the reference checkpoint.
REFERENCE_VALUES = {
    "hidden_size": 32,
    "filter_size": 128,
    "num_heads": 4,
    "num_encoder_layers": 2,
    "num_decoder_layers": 2,
    "max_input_len": 48,
    "max_target_len": 16,
    "vocab_filename": str(REFERENCE / "vocab.model"),
    "train_pattern": f"tfrecord:{REFERENCE}/train.tfrecord",
    "learning_rate": 0.01,
}
# Half the layers trace in half the time.
TINY = {"num_encoder_layers": 1, "num_decoder_layers": 1}
PEGASUS = [sys.executable, "-m", "pegasus"]


def override_string(**values):
    return ",".join(f"{k}={overrides.spell(v)}" for k, v in (REFERENCE_VALUES | values).items())


def reference_params(**values):
    return registry.get_params("aeslc_transformer")(override_string(**values))


def make_estimator(model_dir, params, iterations_per_loop=1000, num_shards=1, **options):
    return estimator_utils.create_estimator(
        "", model_dir, False, iterations_per_loop, num_shards, params, **options
    )


def input_fn(params, parallelism=1):
    return infeed.get_input_fn(
        params.parser, params.train_pattern, "train", parallelism=parallelism
    )


def train(model_dir, params, max_steps, **options):
    make_estimator(model_dir, params, **options).train(input_fn(params), max_steps=max_steps)


def train_flags(model_dir, **values):
    return [
        "--params=aeslc_transformer",
        f"--param_overrides={override_string(**TINY | values)}",
        f"--model_dir={model_dir}",
    ]


def environment(**extra):
    """As a user's shell has it, without what importing the package has set in this process."""
    inherited = {k: v for k, v in os.environ.items() if not k.startswith("TF_")}
    return inherited | {"PYTHONPATH": str(ROOT)} | {k: str(v) for k, v in extra.items()}


def run(*command, cwd=None, timeout=600, **variables):
    return subprocess.run(
        list(map(str, command)),
        cwd=cwd,
        env=environment(**variables),
        capture_output=True,
        text=True,
        timeout=timeout,
    )


def metrics(model_dir):
    return [json.loads(line) for line in (model_dir / "metrics.jsonl").read_text().splitlines()]


def saved_steps(model_dir):
    return sorted(int(path.stem.split("-")[1]) for path in model_dir.glob("model.ckpt-*.index"))


def tensors(prefix):
    from pegasus.backend import tf

    reader = tf.train.load_checkpoint(str(prefix))
    return {name: reader.get_tensor(name) for name in reader.get_variable_to_shape_map()}


def snapshot(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


def write_jsonl(path, pairs):
    path.write_text("".join(json.dumps({"inputs": i, "targets": t}) + "\n" for i, t in pairs))
    return f"jsonl:{path}"


def all_texts(source):
    return [pair for part in source.parts for b in part.blocks() for pair in b.read().texts()]


def unpadded(inputs, targets):
    return [Example(i[i > 0], t[t > 0]) for i, t in zip(inputs, targets, strict=True)]


def padded_rows(ids):
    """One example to a row, as the original lays a batch out."""
    from pegasus.backend import tf
    from pegasus.models.interface import Rows

    segments = (ids > 0) * np.arange(1, len(ids) + 1)[:, None]
    positions = np.broadcast_to(np.arange(ids.shape[1]), ids.shape)
    return Rows(*(tf.constant(array, tf.int32) for array in (ids, segments, positions)))


def reference_model():
    """Returns the model and weights of the reference checkpoint."""
    from pegasus.backend import tf
    from pegasus.models.transformer import Transformer

    model, saved = Transformer.from_params(reference_params(), 454), tensors(CHECKPOINT)
    return model, {name: tf.constant(saved[name]) for name in model.weight_specs()}
