"""The `precision` param: what it comes to on each device, and training and decoding in it."""

import dataclasses
import json
import logging
import re

import numpy as np
import pytest

import pegasus
from pegasus import environment
from pegasus.backend import ops
from pegasus.backend.engines import check_tpu_params
from pegasus.backend.options import DeviceOptions
from pegasus.backend.tensorflow.device import TensorFlowDevice
from pegasus.data.packing import FixedLayout
from pegasus.errors import UserError
from pegasus.evaluation import sets
from pegasus.evaluation.evaluator import Evaluator
from pegasus.inference.search import Search
from pegasus.models.architectures import build_model
from pegasus.params import config, extensions, overrides, registry, resolver, saved
from pegasus.params.resolver import Config
from pegasus.training.step import Replica, Step
from tests import support
from tests.support import TINY, reference_params


@pytest.fixture
def has_bfloat16(monkeypatch):
    monkeypatch.setattr(TensorFlowDevice, "has_bfloat16", True)


def types(params, has_bfloat16=True, kind="CPU"):
    decoding = resolver.on_device(params.for_evaluation(), kind, has_bfloat16).matmul_precision
    return resolver.on_device(params, kind, has_bfloat16).matmul_precision, decoding


@pytest.mark.parametrize(
    ("preset", "changes", "training", "decoding"),
    [
        ("small", "", "bfloat16", "bfloat16"),
        ("fine_tune", "eval.precision=float32", "bfloat16", "float32"),
        ("pegasus_base", "precision=float16", "float16", "float16"),
        ("base", "use_bfloat16=true", "bfloat16", "float32"),
        ("base", "use_bfloat16=false", "float32", "float32"),
        ("base", "precision=auto,use_bfloat16=false", "bfloat16", "bfloat16"),
        ("pegasus_large", "", "float32", "float32"),
        ("xsum_transformer", "", "float32", "float32"),
        ("xsum_transformer", "use_bfloat16=true,eval.precision=auto", "bfloat16", "bfloat16"),
    ],
)
def test_what_the_params_come_to(preset, changes, training, decoding):
    params = registry.get_params(preset)(changes)
    assert types(params) == types(saved.restored(saved.recorded(params))) == (training, decoding)


@pytest.mark.parametrize(
    ("changes", "on_a_gpu", "on_a_tpu"),
    [
        ("", ("tensorfloat32",) * 2, ("bfloat16",) * 2),
        ("use_bfloat16=true", ("bfloat16", "tensorfloat32"), ("bfloat16",) * 2),
        ("precision=float32", ("float32",) * 2, ("float32",) * 2),
        ("precision=tensorfloat32", ("tensorfloat32",) * 2, ("float32",) * 2),
    ],
)
def test_the_originals_presets_have_what_it_had_under_its_true_name(changes, on_a_gpu, on_a_tpu):
    params = registry.get_params("xsum_transformer")(changes)
    assert (types(params, kind="GPU"), types(params, kind="TPU")) == (on_a_gpu, on_a_tpu)
    assert types(params, has_bfloat16=False, kind="GPU")[1] == types(params)[1] == "float32"


@support.needs_jax
@pytest.mark.parametrize(("precision", "asked"), [("float32", True), ("tensorfloat32", False)])
def test_float32_asks_jax_for_every_bit_of_every_product(precision, asked):
    from pegasus.backend.jax import loop

    params, device = reference_params(**TINY, precision=precision), support.cpu(engine="jax")
    model = build_model(params, 454)
    replica = Replica(Step(model, params, 2), FixedLayout(2, 48, 16), 1)
    weights = {name: np.zeros(s.shape, np.float32) for name, s in model.weight_specs().items()}
    search = device.jitted(Search.from_params(model, params).whole, precision)
    for lowered in (
        loop.traced_step(replica, device.partitioner, {}).lower(),
        search.lower(weights, *(np.zeros(shape, np.int32) for shape in ([2, 8], [2], [2]))),
    ):
        products = re.findall(r"stablehlo.dot_general.*", lowered.as_text())
        assert {"HIGHEST, HIGHEST" in product for product in products} == {asked}


@support.needs_xla
def test_float32_asks_tensorflow_for_them_too():
    from pegasus.backend import tf

    tf.config.experimental.enable_tensor_float_32_execution(True)
    device, matrix = support.cpu(xla=True), ops.Spec((4, 4))

    def is_asked(precision):
        device.compile(lambda x: x, matrix, precision=precision)
        product = tf.function(lambda x: ops.dense(x, x), jit_compile=True, autograph=False)
        return "highest" in product.experimental_get_compiler_ir(tf.zeros([4, 4]))("hlo")

    assert [is_asked("tensorfloat32"), is_asked("float32")] == [False, True]


def test_a_remote_tpu_refuses_float32():
    remote = DeviceOptions(master="grpc://127.0.0.1:1", use_tpu=True)
    device = dataclasses.replace(support.cpu(), kind="TPU", options=remote)
    assert device.resolved(reference_params()).precision == "bfloat16"
    with pytest.raises(UserError, match="Set precision=bfloat16"):
        device.resolved(reference_params(precision="float32"))


def test_a_run_keeps_its_attention_dropout_where_its_preset_now_has_none():
    def resumed(changes, before):
        params = resolver.with_run(registry.get_params("fine_tune")(changes), before)
        return params.attention_dropout_rate, "attention_dropout" in saved.differences(
            params, before
        )

    assert resumed("", {}) == resumed("", {"attention_dropout": -1.0}) == (0.1, False)
    assert resumed("", {"attention_dropout": 0.0}) == (0, False)
    assert (
        resumed("attention_dropout=0", {}) == resumed("", {"attention_dropout": 0.3}) == (0, True)
    )


def test_auto_is_float32_without_the_instructions():
    assert types(registry.get_params("small")(), has_bfloat16=False) == ("float32", "float32")


def test_auto_is_float32_for_a_users_model(monkeypatch):
    monkeypatch.setattr(extensions.MODELS, "is_a_users", lambda name: True)
    assert types(registry.get_params("small")()) == ("float32", "float32")


def test_overrides_beat_a_config_in_either_spelling():
    def resolved(values, changes):
        return types(resolver.requested("small", overrides.parse(changes), Config(values=[values])))

    assert resolved({"use_bfloat16": "true"}, "precision=float32") == ("float32", "float32")
    assert resolved({"precision": "float32"}, "use_bfloat16=true") == ("bfloat16", "float32")
    assert resolved({"precision": "bfloat16"}, "use_bfloat16=false") == ("bfloat16", "bfloat16")
    with pytest.raises(UserError, match="Both precision and use_bfloat16"):
        resolved({}, "precision=bfloat16,use_bfloat16=true")


@pytest.mark.parametrize("name", ["float16", "bfloat16"])
def test_a_stored_run_or_config_with_the_former_switch_keeps_its_precision(tmp_path, name):
    stored = {"precision": "", "use_bfloat16": False, "use_float16": False}
    assert types(saved.restored(stored)) == ("float32", "float32")
    assert types(saved.restored(stored | {f"use_{name}": True})) == (name, "float32")
    for section, value, trains in [
        ("values", "yes", name),
        ("train", 1, name),
        ("train", "no", "float32"),
    ]:
        (tmp_path / "c").write_text(f"{section}: {{use_{name}: {value}}}")
        params = resolver.requested("small", {}, config.load(str(tmp_path / "c")))
        assert types(params) == (trains, "float32")


@pytest.mark.parametrize("changes", ["precision=float16", "eval.precision=float16"])
def test_a_tpu_has_no_float16(changes):
    with pytest.raises(UserError, match="Set precision=bfloat16"):
        check_tpu_params(registry.get_params("small")(changes))


@pytest.mark.parametrize(
    ("flags", "most", "expected"),
    [
        ("avx2 avx512f avx512_vnni", "", False),
        ("avx512f avx512_bf16 amx_bf16", "", True),
        ("avx512f avx512_bf16", "AVX512_CORE_BF16", True),
        ("avx512f avx512_bf16", "avx2", False),
    ],
)
def test_which_cpus_have_it(flags, most, expected, tmp_path, monkeypatch):
    (tmp_path / "cpuinfo").write_text(f"processor\t: 0\nflags\t\t: {flags}\n")
    monkeypatch.setattr(environment, "_CPU_INFO", tmp_path / "cpuinfo")
    monkeypatch.setenv("ONEDNN_MAX_CPU_ISA", most)
    assert environment.onednn_has_bfloat16() is expected


@pytest.mark.long
@pytest.mark.parametrize(
    ("engine", "precision"),
    [("tensorflow", "bfloat16"), pytest.param("jax", "float16", marks=support.needs_jax)],
)
def test_scores_hold_in_16_bits(engine, precision, tmp_path):
    model_dir, device = support.reference_run(tmp_path), support.cpu(engine=engine)

    def results(precision):
        trained = support.opened(model_dir, f"precision={precision},beam_size=2,batch_size=32")
        (dataset,) = sets.open_all(["dev"], trained.params)
        return Evaluator(trained, device).evaluate(trained, dataset).results()

    wide, narrow = results("float32"), results(precision)
    assert narrow["settings"]["precision"] == precision
    assert narrow["loss"] != wide["loss"]
    assert narrow["loss"] == pytest.approx(wide["loss"], rel=0.02)
    assert narrow["rouge1-F"] == pytest.approx(wide["rouge1-F"], abs=0.02)


@pytest.mark.long
def test_scores_hold_with_the_cpus_own_bfloat16(tmp_path, monkeypatch):
    monkeypatch.setenv("ONEDNN_MAX_CPU_ISA", "ALL")  # Only a new process reads it again.
    if not environment.onednn_has_bfloat16():
        pytest.skip("needs a CPU with bfloat16 instructions")
    model_dir, file = support.reference_run(tmp_path / "run"), tmp_path / "results.json"

    def results(precision):
        flags = f"--model_dir={model_dir}", f"--param_overrides=precision={precision},beam_size=4"
        result = support.pegasus("evaluate", *flags, f"--results={file}")
        assert result.returncode == 0, result.stderr
        (scores,) = json.loads(file.read_text()).values()
        return scores

    wide, narrow = results("float32"), results("auto")
    assert narrow["settings"]["precision"] == "bfloat16"
    assert narrow["loss"] == pytest.approx(wide["loss"], rel=0.002)
    assert narrow["rouge1-F"] == pytest.approx(wide["rouge1-F"], abs=0.03)


@pytest.mark.long
def test_calls_with_other_options_share_the_rounded_weights(tmp_path):
    model = pegasus.load(support.reference_run(tmp_path), param_overrides="precision=bfloat16")
    first, other, wide = (
        model._predictors.get(changes)[1]
        for changes in ({}, {"top_k": 2}, {"precision": "float32"})
    )
    assert first is other
    assert {weight.dtype.name for weight in wide.values()} == {"float32"}


@pytest.mark.long
def test_a_presets_auto_is_for_new_runs(has_bfloat16, tmp_path, caplog):
    caplog.set_level(logging.INFO, "pegasus")
    params = reference_params(**TINY).replace("preset", precision="auto")
    old = support.reference_run(tmp_path / "old", **TINY, steps=())
    support.train(old, reference_params(**TINY), 1)
    record = json.loads((old / "run.json").read_text())
    del record["params"]["precision"]
    (old / "run.json").write_text(json.dumps(record))
    caplog.clear()
    support.train(old, params, 2)
    assert "parameters in float32" in caplog.text
    support.train(tmp_path / "new", params, 2)
    assert "parameters in bfloat16" in caplog.text
    losses = [support.metrics(run)[-1]["loss"] for run in (old, tmp_path / "new")]
    assert np.isfinite(losses).all()
    assert support.opened(old).params.precision == ""
    assert support.opened(tmp_path / "new").params.precision == "auto"
    assert pegasus.load(tmp_path / "new")._predictors.get({})[0].precision == "bfloat16"
