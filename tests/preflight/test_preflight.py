"""`pegasus preflight`. The tests marked tpu_compiler run the real one; see `make test-tpu`."""

import json
import sys

import pytest

from pegasus.errors import UserError
from pegasus.params import overrides, registry, resolver
from pegasus.preflight import Check, Verdict, has_toolchain, parse_tpu_type
from tests import support
from tests.support import IS_TPU_BUILD, ROOT, assert_error, run


def real_compiler(test):
    skip = pytest.mark.skipif(not has_toolchain(), reason="needs `pegasus preflight --setup`")
    return pytest.mark.tpu_compiler(skip(test))


def preflight(directory, tpu_type, changes, *flags):
    flags = ["--params=demo", f"--param_overrides={changes}", f"--tpu_type={tpu_type}", *flags]
    result = support.pegasus("preflight", *flags, "--results=r", cwd=directory)
    assert result.returncode in (0, 3), result.stderr
    return result, json.loads((directory / "r").read_text())


@real_compiler
@pytest.mark.parametrize(
    ("tpu_type", "devices", "changes", "passes"),
    [
        ("v4-8", 4, "weight_averaging_decay=0.9", 3),
        ("v4-8", 4, "model_name=t5", 3),
        ("v5e-16", 16, "use_bfloat16=1,remat=1,micro_batch_size=8", 4),
    ],
)
def test_the_training_step_compiles(tmp_path, tpu_type, devices, changes, passes):
    result, figures = preflight(tmp_path, tpu_type, f"hidden_size=256,filter_size=1024,{changes}")
    assert (result.returncode, figures["fits"], figures["devices"]) == (0, True, devices)
    assert 8 * figures["parameters"] < figures["peak_bytes"] < 2**30
    # One example's matrix products, by hand: encoder, cross-attention keys, decoder, logits.
    products = (
        128 * (12 * 256**2 + 2 * 128 * 256) + 128 * 2 * 256**2 + 16 * 14 * 256**2 + 16 * 503 * 256
    )
    assert figures["flops"] == pytest.approx(2 * passes * products * 32 * devices, rel=0.15)


@real_compiler
@pytest.mark.parametrize(
    ("tpu_type", "changes"),
    [
        ("v4-8", "beam_size=4,min_decode_len=2,no_repeat_ngram_size=3"),
        ("v4-8", "model_name=t5,gated_ffn=true,tie_embeddings=false,beam_size=4"),
        ("v5e-8", "temperature=1,top_p=0.9"),
    ],
)
def test_the_decoding_step_compiles(tmp_path, tpu_type, changes):
    result, figures = preflight(tmp_path, tpu_type, changes, "--step=decoding")
    assert (result.returncode, figures["fits"]) == (0, True)
    assert 4 * figures["parameters"] < figures["peak_bytes"] < 2**30


@real_compiler
def test_what_does_not_fit_gets_a_remedy(tmp_path):
    result, figures = preflight(tmp_path, "v5e-1", "batch_size=2000,max_input_len=1024")
    assert (result.returncode, figures["fits"]) == (3, False)
    assert figures["peak_bytes"] > figures["available_bytes"]
    assert figures["flops"] > 1e12
    assert f"With {figures['suggested_overrides']} it fits" in result.stdout
    assert figures["suggested_overrides"].startswith("micro_batch_size=")


@real_compiler
def test_a_users_model_with_adamw(tmp_path):
    changes = "model_name=biased,biased.scale=2,optimizer_name=adamw,max_gradient_norm=1"
    flags = [f"--import_modules={ROOT}/examples/my_module.py", f"--param_overrides={changes}"]
    flags += ["--params=demo", "--tpu_type=v5e-1", f"--results={tmp_path}/r"]
    result = support.pegasus("preflight", *flags)
    assert result.returncode == 0, result.stderr
    assert json.loads((tmp_path / "r").read_text())["parameters"] == 115_392 + 503  # With the bias.


@pytest.mark.skipif(not IS_TPU_BUILD, reason="needs tensorflow-tpu; `make test-tpu` runs it")
@pytest.mark.parametrize(
    "model",
    [
        "transformer",
        "t5",
        "t5,max_input_len=2000",
        "pegasus_x",
        "llama,num_kv_heads=2",
        "t5gemma,sliding_window=8,attention_soft_cap=50",
    ],
)
@pytest.mark.parametrize(("step", "op"), [("training", b"all-reduce"), ("decoding", b"while")])
def test_a_tpu_has_a_kernel_for_every_op(tmp_path, model, step, op):
    params = resolver.override(
        registry.get_params("demo")(), overrides.parse(f"model_name={model},beam_size=4")
    )
    request = {"step": step, "params": params.values(), "modules": [], "hlo": str(tmp_path / "hlo")}
    request |= {"num_ids": 32_128, "num_shards": 4, "devices": 4, "compiled_devices": 4}
    result = run(sys.executable, "-m", "pegasus.preflight.lowering", stdin=json.dumps(request))
    assert result.returncode == 0, result.stderr
    assert op in (tmp_path / "hlo").read_bytes()


@pytest.mark.skipif(not IS_TPU_BUILD, reason="needs tensorflow-tpu; `make test-tpu` runs it")
def test_a_tpu_has_a_kernel_for_every_op_of_lora_and_a_teacher(tmp_path):
    teacher = registry.get_params("demo")()
    params = registry.get_params("demo")("lora_rank=2,teacher=run,use_bfloat16=true")
    request = {"step": "training", "params": params.values(), "teacher": teacher.values()}
    request |= {"num_ids": 96_103, "num_shards": 4, "devices": 4, "compiled_devices": 4}
    request |= {"modules": [], "hlo": str(tmp_path / "hlo")}
    result = run(sys.executable, "-m", "pegasus.preflight.lowering", stdin=json.dumps(request))
    assert result.returncode == 0, result.stderr
    assert b"all-reduce" in (tmp_path / "hlo").read_bytes()


@pytest.mark.long
def test_the_toolchain_has_every_package_that_lowering_imports():
    script = f"""import importlib.metadata as metadata, sys
sys.path.append("{ROOT}/examples")
import pegasus.backend.tensorflow
before = set(sys.modules)
import my_module, pegasus.preflight.lowering
owners = metadata.packages_distributions()
new = {{name.partition(".")[0] for name in set(sys.modules) - before}} - {{"pegasus", "google"}}
print(*{{owners[name][0] for name in new if name in owners}})"""
    result = run(sys.executable, "-c", script)
    assert result.returncode == 0, result.stderr
    imported = {name.lower().replace("_", "-") for name in result.stdout.split()}
    pins = (ROOT / "pegasus/preflight/requirements.txt").read_text().splitlines()
    assert "sentencepiece" in imported
    assert imported <= {line.partition("==")[0] for line in pins}


def test_remedies_go_from_the_harmless_to_the_last_resort():
    job, params = (
        Check(parse_tpu_type("v5e-8"), 8, "training", 96_103),
        registry.get_params("large")("precision=float32"),
    )
    verdict = Verdict(False, 30 * 2**30, 0, 568_503_296)
    assert list(map(overrides.join, job._candidates(params, verdict))) == [
        "micro_batch_size=4",
        "micro_batch_size=2",
        "micro_batch_size=1",
        "micro_batch_size=1,remat=true",
        "micro_batch_size=1,remat=true,precision=bfloat16",
    ]
    assert job.remedy(params, verdict._replace(parameters=3 * 10**9)) is None
    # Decoding in 16 bits holds the weights and their rounded copy.
    params.precision, job = "bfloat16", Check(job.tpu, 8, "decoding", 96_103)
    assert job.remedy(params, verdict._replace(parameters=3 * 10**9)) is None


def test_tpu_types():
    devices = {"v3-8": 8, "v4-8": 4, "v4-64": 32, "v5p-8": 4, "v5litepod-4": 4, "v6e-256": 256}
    assert {name: parse_tpu_type(name).devices for name in devices} == devices
    for name in ("v5e", "v4-4", "v4-9", "v5e-12", "v5e-0", "a100-8"):
        with pytest.raises(UserError, match="is not known"):
            parse_tpu_type(name)


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--num_shards=8", "preflight --setup"),
        ("--param_overrides=attention=fused", "Only JAX fuses attention"),
        ("--tpu_type=", "Pass --params and --tpu_type"),
        ("--param_overrides=precision=float16", "no float16"),
    ],
)
def test_mistakes(tmp_path, flag, message):
    flags = ["--params=demo", "--tpu_type=v4-8", flag]
    assert_error(support.pegasus("preflight", *flags, XDG_CACHE_HOME=tmp_path), message)
