"""`pegasus preflight` on JAX, which estimates."""

import json

import pytest

from pegasus.params import registry
from tests import support
from tests.support import assert_error

pytestmark = support.needs_jax
T5_XXL = (
    "model_name=t5,hidden_size=4096,filter_size=10240,num_heads=64,head_size=64,gated_ffn=true,"
    "activation=gelu_tanh,tie_embeddings=false,num_encoder_layers=24,num_decoder_layers=24,"
    "vocab_size=32000,use_bfloat16=true"
)


@pytest.mark.long
def test_t5_xxl_lowers_on_64_devices_and_needs_sharding(tmp_path):
    def figures(status, *flags):
        own = ["--params=base", f"--param_overrides={T5_XXL},remat=true", "--results=r", *flags]
        result = support.pegasus("preflight", *own, cwd=tmp_path)
        assert result.returncode == status, result.stderr
        return json.loads((tmp_path / "r").read_text()), result

    found, result = figures(0, "--tpu_type=v4-128", "--sharding=fsdp", "--model_shards=2")
    assert "The step lowers for v4-128" in result.stderr
    assert (found["devices"], round(found["parameters"] / 1e9, 1)) == (64, 11.1)
    assert found["estimated_bytes"]["state"] == pytest.approx(4 * found["parameters"] / 64, 0.05)
    assert found["peak_bytes"] == sum(found["estimated_bytes"].values())

    found, result = figures(3, "--gpus=8", "--gpu_memory_gib=30", "--step=decoding")
    assert found["estimated_bytes"]["state"] == 4 * found["parameters"]
    assert (found["suggested_flags"], found["suggested_overrides"]) == ("--sharding=fsdp", "")
    assert "With --sharding=fsdp it should fit" in result.stdout


# docs/benchmarks.md has these figures of the TPU compiler's, in GiB.
@pytest.mark.parametrize(
    ("setting", "compiled"),
    [
        ("precision=float32", 10.72),
        ("precision=bfloat16", 9.26),
        ("precision=float32,remat=true", 5.12),
        ("precision=float32,micro_batch_size=4", 4.49),
    ],
)
def test_the_estimate_is_near_the_compilers_figure(setting, compiled):
    from pegasus.backend.options import DeviceOptions
    from pegasus.preflight.estimate import Estimate

    # TensorFlow, whose step was compiled, knows no size of memory, so its loss has small pieces.
    job = Estimate("TPU", 1, 0, DeviceOptions(), "training", 96_103)
    estimated = job.verdict(registry.get_params("base")(setting)).peak_bytes / 2**30
    assert 0.95 < estimated / compiled < 1.4


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--gpus=8"], "pass --gpu_type or --gpu_memory_gib"),
        (["--gpu_type=h100", "--tpu_type=v4-8"], "in place of --tpu_type"),
        (["--gpu_memory_gib=80", "--hlo=step.hlo"], "--hlo is for the program that --gpu_type"),
        (["--tpu_type=v4-8", "--sharding=fsdp", "--engine=tensorflow"], "Pass --engine=jax"),
        (["--gpus=6", "--gpu_memory_gib=80", "--model_shards=4"], "must divide the 6 devices"),
    ],
)
def test_mistakes(flags, message):
    assert_error(support.pegasus("preflight", "--params=demo", *flags), message)
