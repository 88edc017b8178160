"""Sharding changes where the state lies, and not the result."""

import dataclasses
import json
import math
import re
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import pegasus
from pegasus.backend.loop import ReplicaBatches
from pegasus.backend.options import DeviceOptions
from pegasus.data import packing
from pegasus.errors import UserError
from pegasus.models.architectures import build_model
from pegasus.models.interface import Rows
from pegasus.training.state import TrainState
from pegasus.training.step import Replica, Step
from tests import support
from tests.distributed import assert_same_run, flags, losses
from tests.support import CHECKPOINT, DEV, reference_params, run

jax = pytest.importorskip("jax")
sharding = pytest.importorskip("pegasus.backend.jax.sharding")


def partitioner(replicas, model_shards, fsdp=True):
    mesh = jax.sharding.AbstractMesh((replicas, model_shards), (sharding.REPLICA, sharding.MODEL))
    return sharding.Partitioner(mesh, fsdp)


@given(st.integers(1, 8), st.integers(1, 8), st.integers(1, 99), st.integers(1, 9), st.booleans())
def test_a_matrix_is_split_evenly_if_one_side_divides(replicas, shards, rows, factor, axis):
    shape = rows, replicas * shards * factor
    own = partitioner(replicas, shards).of_weight(shape, int(axis)).shard_shape(shape)
    assert math.prod(own) * replicas * shards == math.prod(shape)


@pytest.mark.parametrize("model_name", ["transformer", "bart", "t5", "pegasus_x"])
def test_model_shards_split_heads_width_and_vocabulary(model_name):
    params = reference_params(model_name=model_name, optimizer_name="adamw")
    step = Step(build_model(params, 454), params, 4)
    axes, layer = step.model_axes(), "decoder/layer_1"
    assert axes["embeddings/weights"] == axes["embeddings/weights/Adam_1"] == 0
    for name in ("memory_attention/k_proj", "self_attention/q_proj", "ffn/dense"):
        assert axes[f"{layer}/{name}/kernel"] == 1
    for name in ("self_attention/output_proj", "ffn/dense_1"):
        assert axes[f"{layer}/{name}/kernel"] == 0
    assert axes[f"{layer}/ffn/LayerNorm/gamma"] is None


def test_pegasus_vocabulary_leaves_the_split_to_the_other_axis():
    shape = 96_103, 1024
    assert partitioner(16, 4).of_weight(shape, 0).shard_shape(shape) == (96_103, 16)
    assert partitioner(16, 4, fsdp=False).of_weight(shape, 0).shard_shape(shape) == (96_103, 256)


def test_the_checksum_is_the_same_on_a_device_and_sees_any_changed_bit():
    value = np.random.default_rng(0).standard_normal((5, 7), np.float32)
    whole = int(sharding.weighted_sum(value))
    assert int(jax.jit(sharding.weighted_sum)(value)) == whole
    for at, bit in np.ndindex(value.size, 32):
        changed = value.copy()
        changed.view(np.uint32).flat[at] ^= np.uint32(1 << bit)
        assert sharding.weighted_sum(changed) != whole


@dataclasses.dataclass(frozen=True)
class Chip:
    id: int
    coords: tuple[int, int, int]
    process_index: int
    device_kind: str = "TPU v4"
    platform, core_on_chip = "tpu", 0


@pytest.mark.parametrize("model_shards", [1, 2, 4])
def test_a_tpus_mesh_follows_its_links_and_keeps_a_replica_on_one_host(model_shards):
    places = [(x, y, z) for z in range(4) for y in range(2) for x in range(2)]
    chips = [Chip(number, place, place[2]) for number, place in enumerate(places)]
    grid = sharding._along_the_links(np.array(chips).reshape(-1, model_shards))
    assert sorted(chip.id for chip in grid.flat) == list(range(16))
    assert all(len({chip.process_index for chip in row}) == 1 for row in grid)
    tray = [dataclasses.replace(chip, device_kind="TPU v5 lite") for chip in chips[:4]]
    ring = [chip.coords for chip in sharding._along_the_links(np.array(tray)[:, None]).flat]
    assert np.abs(ring - np.roll(ring, 1, 0)).sum(1).tolist() == [1] * 4


def test_examples_of_different_replicas_get_different_dropout_masks():
    """A mask goes by the segment number, which each replica counts from 1."""
    params, layout = reference_params(), packing.FixedLayout(1, 48, 16)
    replica = Replica(Step(build_model(params, 454), params, 4), layout, 3)
    example = packing.Example(np.int32([5, 1]), np.int32([1]))
    each = [packing.to_arrays([[example] * count], 1, 48, 16) for count in (2, 0, 3)]
    data = np.array([[np.concatenate([side.ravel() for side in batch])] for batch in each])
    shares = ReplicaBatches(data, *np.zeros((4, 3), np.int32))
    sides = support.computed("jax", lambda shares: replica._joined(shares, 0), shares)
    inputs, targets = (Rows(*planes) for planes in sides)
    assert targets.segments[:, :4].tolist() == [[1, 2, 0, 0], [0, 0, 0, 0], [3, 4, 5, 0]]
    assert inputs.segments[2, :7].tolist() == [3, 3, 4, 4, 5, 5, 0]


@pytest.mark.parametrize("how", [{"sharding": "fsdp"}, {"model_shards": 2}], ids=str)
def test_tensorflow_refuses(how):
    with pytest.raises(UserError, match="Pass --engine=jax"):
        DeviceOptions(engine="tensorflow", **how)


def test_model_shards_must_divide_the_devices():
    with pytest.raises(UserError, match="must divide the 1 CPU devices"):
        support.cpu(model_shards=2)


@pytest.mark.long
def test_fsdp_with_model_shards_gives_what_one_device_does(tmp_path, one_device):
    """tests/backend/test_hosts.py has FSDP alone."""
    how = ["--cpu_replicas=4", "--sharding=fsdp", "--model_shards=2"]
    own = flags(tmp_path, 4, micro_batch_size=2)
    result = support.pegasus("train", *own, *how, f"--results={tmp_path}/r")
    assert result.returncode == 0, result.stderr
    assert_same_run(tmp_path, one_device)

    # A shard that has changed is noticed.
    chunk = max(tmp_path.glob("model.ckpt-20.orbax/**/d/*"), key=lambda file: file.stat().st_size)
    content = bytearray(chunk.read_bytes())
    content[::64] = bytes(len(content[::64]))
    chunk.write_bytes(content)
    with pytest.raises(UserError, match="damaged"):
        support.opened(tmp_path)


@pytest.mark.long
def test_summaries_are_the_originals_with_a_vocabulary_that_does_not_divide(tmp_path):
    texts = [text for text, _ in support.dev_pairs()[:5]]
    home = support.reference_run(tmp_path / "run", beam_size=4, batch_size=5)
    support.write_jsonl(tmp_path / "in.jsonl", [(text, "") for text in texts])
    own = [f"--model_dir={home}", "--input=in.jsonl", "--output=out.jsonl"]
    result = support.pegasus(
        "summarize", *own, "--cpu_replicas=4", "--model_shards=4", cwd=tmp_path
    )
    assert result.returncode == 0, result.stderr
    summaries = [row["summary"] for row in support.json_lines(tmp_path / "out.jsonl")]

    assert summaries == pegasus.load(home).summarize(texts)


@pytest.mark.long
def test_frozen_weights_and_a_teacher_are_sharded_too(tmp_path):
    values = {"train_pattern": DEV, "batch_size": 2, "dropout": 0.0, "train_steps": 3}
    values |= {"lora_rank": 2, "teacher": str(CHECKPOINT), "optimizer_name": "adamw"}
    values |= {"weight_averaging_decay": 0.5, "remat": True} | support.TINY
    options = {"train_init_checkpoint": CHECKPOINT, "train_warmup_steps": 0, "num_shards": 2}
    options["save_summary_steps"] = 1
    support.train(tmp_path / "whole", reference_params(**values), None, **options)
    own = [
        *support.train_flags(tmp_path / "split", **values),
        "--cpu_replicas=2",
        "--sharding=fsdp",
    ]
    result = support.pegasus(
        "train", *own, *(f"--{name}={value}" for name, value in options.items())
    )
    assert result.returncode == 0, result.stderr
    np.testing.assert_allclose(losses(tmp_path / "split"), losses(tmp_path / "whole"), rtol=1e-4)
    first = (support.opened(tmp_path / name / "model.ckpt-0") for name in ("split", "whole"))
    np.testing.assert_equal(*map(support.arrays, first))


def most_gathered_at_once(program):
    """Counts the values of gathered matrices that are alive at a time, in the compiled order."""
    most = 0
    for computation in program.split("\n\n"):
        lines = list(enumerate(computation.splitlines()))
        last_use = {name: at for at, line in lines for name in re.findall(r"%[\w.-]+", line)}
        gathers = [
            (at, last_use[found[1]], int(found[2]) * int(found[3]))
            for at, line in lines
            if (found := re.match(r" *(%\S+) = f32\[(\d+),(\d+)\]\S* all-gather\(", line))
        ]
        for now, _, _ in gathers:
            most = max(most, sum(size for first, last, size in gathers if first <= now <= last))
    return most


def inspect_on_four_devices():
    from jax._src.cudnn import fused_attention_stablehlo as cudnn  # noqa: TID251

    from pegasus.backend.attention import AttentionNeeds
    from pegasus.backend.jax import attention, loop
    from pegasus.models import fusing, loss
    from pegasus.training.batches import make_batches
    from tests.backend.cudnn import stand_in_for_cudnn

    device = support.cpu(cpu_replicas=4, sharding="fsdp")
    values = {"hidden_size": 256, "filter_size": 1024, "attention_dropout": 0.0} | support.TINY
    params, layout = reference_params(**values, dropout=0.0), packing.FixedLayout(1, 48, 16)
    step = Step(build_model(params, 454), params, 4)
    examples = [support.encoder()(*pair) for pair in support.dev_pairs()[:7]]
    found = {"weights": sum(math.prod(s.shape) for s in step.model.weight_specs().values())}

    def figures(step, device):
        state = TrainState(step, device)
        batches = make_batches([layout.deal(examples, device.replicas)], [0.01])
        taken = state.loop(layout)
        return np.ravel(taken.run(batches, 0, lambda _: None)[:3]).tolist(), state, taken

    # A teacher's or a large vocabulary's logits come in pieces, which each replica cuts alike.
    loss._MOST_LOGITS = 454 * 6
    step = dataclasses.replace(step, global_batch_size=7)
    found["figures"], state, taken = figures(step, device)
    arrays = state.variables.state.values()
    found["share"] = sum(x.addressable_data(0).nbytes for x in arrays) / sum(
        x.nbytes for x in arrays
    )
    found["gathered"] = most_gathered_at_once(taken._program(taken._step).as_text())
    found["expected"] = figures(step, support.cpu(engine="jax"))[0]

    device = support.cpu(cpu_replicas=4, sharding="fsdp", model_shards=2)
    cudnn.dot_product_attention = stand_in_for_cudnn
    layout = dataclasses.replace(layout, examples_a_row=3)

    def with_kernel(step, kernel, **more):
        return dataclasses.replace(
            step, model=dataclasses.replace(step.model, attention_kernel=kernel, **more)
        )

    found["fused"] = figures(with_kernel(step, attention.Splash(interpret=True)), device)[0]
    replica = Replica(with_kernel(step, attention.Splash()), layout, 2)
    traced = loop.traced_step(replica, device.partitioner, step.model_axes())
    found["tpu"] = "tpu_custom_call" in traced.lower(lowering_platforms=("tpu",)).as_text()
    # Each replica has a part of the gradient of T5's bias, and each model shard some of its heads.
    params.model_name = "t5"
    t5 = Step(build_model(params, 454), params, 7)
    found["t5"] = figures(with_kernel(t5, attention.Cudnn(), on_gpu=True), device)[0]
    found["t5_expected"] = figures(t5, support.cpu(engine="jax"))[0]
    # The model shards outnumber its heads of keys.
    params.model_name, params.num_kv_heads = "llama", 1
    llama = Step(build_model(params, 454), params, 7)
    found["llama"] = [
        figures(each, device)[0]
        for each in (llama, with_kernel(llama, attention.Cudnn(), on_gpu=True))
    ]
    found["llama_expected"] = figures(llama, support.cpu(engine="jax"))[0]
    needs = AttentionNeeds(2, 8, "bfloat16", bias_width=48)
    found["check"] = fusing.failure(attention.Cudnn(), needs, device)
    print(json.dumps(found))


@pytest.mark.long
def test_a_device_holds_its_share_and_never_gathers_all_the_weights():
    script = "from tests.backend import test_sharding; test_sharding.inspect_on_four_devices()"
    result = run(sys.executable, "-c", script)
    assert result.returncode == 0, result.stderr
    found = json.loads(result.stdout)
    assert 0.25 < found["share"] < 0.3
    assert 0 < found["gathered"] < 0.3 * found["weights"]
    assert found["figures"] == pytest.approx(found["expected"], rel=1e-5)
    assert found["fused"] == pytest.approx(found["expected"], rel=1e-5)
    assert found["t5"] == pytest.approx(found["t5_expected"], rel=2e-3)  # The kernel has 16 bits.
    for each, tolerance in zip(found["llama"], (1e-4, 2e-3), strict=True):
        assert each == pytest.approx(found["llama_expected"], rel=tolerance)
    assert found["tpu"] and found["check"] == ""
