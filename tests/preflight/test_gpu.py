"""`pegasus preflight --gpu_type`, with the real compiler. `make test-newest` installs that."""

import json
import re

import pytest

from pegasus import environment
from pegasus.params import overrides
from pegasus.preflight import traffic
from tests import support
from tests.support import PEGASUS, run

HAS_COMPILER = environment.is_installed("jax_plugins")
SMALL = "hidden_size=128,filter_size=256,num_heads=2,num_encoder_layers=1,num_decoder_layers=1"
SMALL += ",max_input_len=256,max_target_len=32,max_decode_len=20,batch_size=4,vocab_size=1000"


def compiles(test):
    reason = "needs JAX's CUDA build; `make test-newest` runs it"
    return pytest.mark.long(pytest.mark.skipif(not HAS_COMPILER, reason=reason)(test))


@pytest.fixture
def preflight(tmp_path):
    def compiled(changes, *flags, status=0):
        changes = overrides.join(overrides.parse(SMALL) | overrides.parse(changes))
        own = ["--params=xsum_transformer", f"--param_overrides={changes}", *flags]
        result = support.pegasus("preflight", *own, "--results=r", "--hlo=step.hlo", cwd=tmp_path)
        assert result.returncode == status, result.stderr
        found = json.loads((tmp_path / "r").read_text())
        return found, (tmp_path / "step.hlo").read_text(), result.stdout

    return compiled


@compiles
@pytest.mark.parametrize(
    ("changes", "gpu", "attention", "calls"),
    [
        ("precision=bfloat16", "h100", "cuDNN with offsets", 6),
        ("model_name=t5,precision=bfloat16", "h100", "cuDNN with offsets", 6),
        ("model_name=pegasus_x,global_tokens=8,block_size=64", "h100", "cuDNN with offsets", 4),
        ("model_name=llama,num_encoder_layers=0,num_kv_heads=1", "h100", "cuDNN with offsets", 2),
        ("model_name=t5gemma,num_kv_heads=1", "h100", "cuDNN with offsets", 6),
        ("model_name=bart", "a100", "cuDNN with a mask", 6),
        ("model_name=t5,precision=bfloat16,remat=true", "l4", "cuDNN with a mask", 9),
    ],
)
def test_each_architecture_compiles_fused(preflight, changes, gpu, attention, calls):
    found, hlo, said = preflight(changes, f"--gpu_type={gpu}")
    assert found["fits"] and found["attention"] == attention
    assert len(re.findall(r'custom_call_target="__cudnn\$fmha\w*Dropout', hlo)) == calls
    assert 4 * found["parameters"] < found["peak_bytes"] < found["bytes_moved"]
    assert found["kernels"] == traffic.count(hlo).kernels > 100
    assert re.search(r"By an estimate .* ms\. Nothing has been run", said)
    if "pegasus_x" not in changes:  # Its encoder loops over blocks.
        assert " while(" not in hlo


@compiles
def test_all_reduces_overlap_the_backward_pass(preflight):
    wide = "hidden_size=1024,filter_size=8192,num_heads=16,precision=bfloat16"
    found, _, _ = preflight(wide, "--gpu_type=h100", "--gpus=8")
    assert found["collective_bytes"] == pytest.approx(4 * found["parameters"], rel=0.01)
    assert found["overlapped_bytes"] > found["collective_bytes"] / 2


@compiles
def test_a_sharded_step_on_two_hosts_accumulates(preflight):
    flags = "--gpu_type=h100", "--gpus=16", "--sharding=fsdp", "--model_shards=2"
    found, hlo, _ = preflight("model_name=t5,precision=bfloat16,micro_batch_size=2", *flags)
    assert (found["devices"], found["host_waits"]) == (16, 2)
    assert "all-gather" in hlo and found["attention"] == "cuDNN with offsets"


@compiles
def test_decoding_waits_for_the_host_once_in_eight_ids(preflight):
    found, hlo, _ = preflight(
        "beam_size=4,precision=bfloat16", "--gpu_type=h100", "--step=decoding"
    )
    assert found["host_waits"] == 3
    assert 'known_trip_count":{"n":"8"' in hlo


@compiles
def test_a_suggestion_has_been_compiled_and_fits(preflight):
    changes = "precision=float32,batch_size=64,max_input_len=1024"
    found, _, said = preflight(changes, "--gpu_type=l4", "--gpu_memory_gib=1", status=3)
    assert not found["fits"] and found["attention"] == "plain"
    assert re.fullmatch(r"micro_batch_size=\d+", found["suggested_overrides"])
    assert re.search(r"With micro_batch_size=\d+ it fits: 0\.\d\d of 1\.00 GiB", said)


@compiles
def test_ctranslate2_finds_its_cublas():
    script = "import ctypes; from pegasus.inference import ctranslate2; ctranslate2.load_cublas()"
    result = run(PEGASUS[0], "-c", f"{script}; ctypes.CDLL('libcublas.so.12').cublasCreate_v2")
    assert result.returncode == 0, result.stderr


@support.needs_jax
@pytest.mark.skipif(HAS_COMPILER, reason="JAX's CUDA build is installed")
def test_a_missing_compiler_is_named():
    result = support.pegasus("preflight", "--params=demo", "--gpu_type=h100")
    support.assert_error(result, r"pip install '\.\[jax-cuda\]'")


PROGRAM = """
%body (p: f32[10]) -> f32[10] {
  %p = f32[10]{0} parameter(0)
  ROOT %a = f32[10]{0} fusion(%p, %p), kind=kLoop, calls=%fused
}

ENTRY %main (x: bf16[4,5]) -> f32[10] {
  %x = bf16[4,5]{1,0} parameter(0)
  %y = f32[10]{0} parameter(1)
  %early = (f32[10]{0}, f32[10]{0}) all-reduce-start(%y), to_apply=%add
  %product = (bf16[4,4]{1,0}, s8[999]{0}) custom-call(%x), custom_call_target="__cublas$lt$matmul"
  %summed = f32[10]{0} all-reduce-done(%early)
  %late = bf16[4,5]{1,0} all-reduce-start(%x), to_apply=%add
  %waited = bf16[4,5]{1,0} all-reduce-done(%late)
  %known = f32[10]{0} while(%y), body=%body, backend_config={"known_trip_count":{"n":"3"}}
  ROOT %open = f32[10]{0} while(%known), condition=%more, body=%body
}
"""


def test_what_is_counted():
    assert traffic.count(PROGRAM, open_trips=2) == traffic.Traffic(
        kernels=6,
        bytes_by_kind={"products": 40 + 32, "other": 5 * 80},
        collective_bytes=80,
        overlapped_bytes=40,
        host_waits=2,
    )
