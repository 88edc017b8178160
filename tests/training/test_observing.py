"""The figures of a run, and the flags that look into one."""

import importlib
import json
import threading

import numpy as np
import pytest

from pegasus.backend import tf
from pegasus.backend.peaks import _PEAKS, peak_flops
from pegasus.backend.tensorflow import ops
from pegasus.data.packing import Example
from pegasus.models.pegasus import Transformer
from pegasus.training.batches import training_flops
from pegasus.training.step import Step
from tests import support
from tests.support import TINY, metrics, padded_rows, reference_params, train_flags

PAIR = ("the budget for the next year is due on Friday", "budget due")


def test_flops_are_those_of_the_graphs_matrix_products(monkeypatch):
    model, weights = support.reference_model()
    counted = []

    def counting(product):
        def multiply(*arguments, **options):
            result = product(*arguments, **options)
            counted.append(2 * int(tf.size(result)) * arguments[-2].shape[-1])
            return result

        return multiply

    for name in ("einsum", "matmul", "dense"):
        monkeypatch.setattr(ops, name, counting(getattr(ops, name)))
    examples = [Example(np.full(i, 200), np.full(t, 200)) for i, t in [(40, 3), (7, 11)]]
    for example in examples:
        inputs, targets = (padded_rows(ids[None]) for ids in example)
        support.forward(model, weights, inputs, targets)
    assert training_flops(model, examples) == 3 * sum(counted)


def test_the_figures_of_a_known_step(tmp_path, monkeypatch):
    from pegasus.checkpoints.trained import TrainedModel
    from pegasus.data.tokenizing import ExampleEncoder

    monkeypatch.setitem(_PEAKS, "CPU", (2, 3, 1))
    pattern = support.write_jsonl(tmp_path / "one.jsonl", [PAIR])
    params = reference_params(**TINY, train_pattern=pattern, batch_size=1, dropout=0.0)
    support.train(tmp_path, params, 1)
    (line,) = metrics(tmp_path)

    first = TrainedModel.open(tmp_path / "model.ckpt-0", params)
    example = ExampleEncoder.from_params(params, first.vocabulary)(*PAIR)
    rows = [padded_rows(ids[None]) for ids in example]
    _, gradients = support.gradients(Step(first.model, params, 1), first.weights, [rows])
    norm = tf.linalg.global_norm([*gradients.values()]) / len(example.targets)
    assert line["gradient_norm"] == pytest.approx(float(norm), rel=1e-5)
    assert line["padding_share"] == pytest.approx(1 - sum(map(len, example)) / (64 + 16))
    flops = training_flops(first.model, [example])
    assert line["flops_per_sec"] == pytest.approx(flops * line["examples_per_sec"])
    assert line["utilization"] == pytest.approx(line["flops_per_sec"] / 1e12)
    assert 0 < line["input_wait_share"] < 1


def test_peaks():
    names = ["NVIDIA H100 80GB HBM3", "NVIDIA H100 PCIe", "NVIDIA A100-SXM4-40GB", "TPU v5e"]
    assert [peak_flops(name, "bfloat16") / 1e12 for name in names] == [989, 756, 312, 197]
    for unknown in (
        "CPU:0",
        "NVIDIA L40S",
        "NVIDIA RTX A1000",
        "NVIDIA H100 NVL",
        "TPU:0 of worker 0",
    ):
        assert peak_flops(unknown, "float32") is None


@pytest.mark.long
@support.on_both_engines
def test_training_goes_on_while_a_checkpoint_is_written(tmp_path, monkeypatch, engine):
    from pegasus.training.callbacks.logs import Logging

    store = importlib.import_module(f"pegasus.backend.{engine}.checkpoints")
    params, moved_on = reference_params(**TINY), threading.Event()
    support.train(tmp_path / "plain", params, 2, engine=engine)
    write, log = store.write, Logging.on_step_end

    def late_write(prefix, tensors, **how):
        assert not prefix.name.endswith("-2") or moved_on.wait(60)
        write(prefix, tensors, **how)

    monkeypatch.setattr(store, "write", late_write)

    def note_the_last_step(callback, context):
        log(callback, context)
        if context.step == 4:
            moved_on.set()

    monkeypatch.setattr(Logging, "on_step_end", note_the_last_step)
    support.train(tmp_path / "slow", params, 4, save_checkpoints_steps=2, engine=engine)
    plain, slow = (support.tensors(tmp_path / f"{name}/model.ckpt-2") for name in ("plain", "slow"))
    np.testing.assert_equal({name: slow[name] for name in plain}, plain)


@pytest.mark.long
@support.on_both_engines
def test_a_profile_holds_one_step(tmp_path, engine):
    flags = [
        *train_flags(tmp_path, train_steps=5),
        "--save_profiling_steps=3",
        f"--engine={engine}",
    ]
    result = support.pegasus("train", *flags)
    assert result.returncode == 0, result.stderr
    assert [line for line in result.stderr.splitlines() if "Traced" in line] == [
        f"Traced step 3, in {tmp_path}/plugins/profile."
    ]
    (trace,) = tmp_path.glob("plugins/profile/*/*.xplane.pb")
    assert {"tensorflow": b"Softmax", "jax": b"dot_general"}[engine] in trace.read_bytes()


@pytest.mark.long
@pytest.mark.parametrize("existing", [False, True])
def test_a_benchmark_writes_nothing(tmp_path, existing):
    if existing:
        support.reference_run(tmp_path / "run")
    before = set(tmp_path.rglob("*")), support.snapshot(tmp_path)
    flags = [*train_flags("run"), "--benchmark", f"--bench_start={2 * existing}", "--bench_steps=3"]
    refused = support.pegasus("train", *flags, "--overwrite_output", cwd=tmp_path)
    support.assert_error(refused, "--benchmark writes nothing")
    result = support.pegasus("train", *flags, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    figures = json.loads(result.stdout)
    assert figures["steps"] == 3
    assert figures["seconds_per_step"] * figures["examples_per_sec"] == pytest.approx(8)
    assert f"Steps {1 + 2 * existing} to {3 + 2 * existing} took" in result.stderr
    assert (set(tmp_path.rglob("*")), support.snapshot(tmp_path)) == before


@pytest.mark.long
def test_eager_shows_values_to_a_debugger_and_trains_alike(tmp_path, monkeypatch):
    params = reference_params(**TINY)
    support.train(tmp_path / "traced", params, 3)
    seen, logits = [], Transformer.logits

    def spied(model, weights, states):
        seen.append((threading.current_thread().name, states.numpy().shape[1]))
        return logits(model, weights, states)

    monkeypatch.setattr(Transformer, "logits", spied)
    support.train(tmp_path / "eager", params, 3, eager=True)
    assert set(seen) == {(threading.current_thread().name, 32)}
    eager, traced = (metrics(tmp_path / name)[0]["loss"] for name in ("eager", "traced"))
    assert eager == pytest.approx(traced, rel=1e-5)


@pytest.mark.long
def test_eager_on_two_replicas_and_verbosity(tmp_path):
    flags = [*train_flags(tmp_path, train_steps=1), "--eager", "--cpu_replicas=2"]
    result = support.pegasus("train", *flags, "--verbosity=0", TF_CPP_MIN_LOG_LEVEL=3)
    assert result.returncode == 0, result.stderr
    assert "oneDNN custom operations are on" in result.stderr  # From TensorFlow's C++.
    assert "Using MirroredStrategy with devices" in result.stderr  # From its Python.
