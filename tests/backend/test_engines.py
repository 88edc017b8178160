"""Which engine runs, and that each takes up what the other wrote."""

import importlib
import json
import re
import shutil
import sys
import types

import numpy as np
import pytest

import pegasus
from pegasus import environment
from pegasus.backend import engines, ops, tpu, tpu_chips
from pegasus.backend.options import DeviceOptions, HostOptions
from pegasus.errors import UserError
from pegasus.params import extensions, registry
from tests import support
from tests.support import DEV, PEGASUS, ROOT, TINY, WITHOUT_TENSORFLOW, assert_error, metrics, run

pytestmark = support.needs_jax

VALUES = {"dropout": 0.0, "weight_averaging_decay": 0.9, "dev_pattern": DEV, "train_steps": 12}
PARAMS = support.reference_params(**TINY, **VALUES)
TEXTS = [text for text, _ in support.dev_pairs()[:4]]
# The command line, which then lists the engines that it has imported.
WATCHED = """
import atexit, sys
from pegasus.__main__ import main
atexit.register(lambda: print(*(e for e in ("jax", "tensorflow") if e in sys.modules)))
main()
"""


def losses(model_dir):
    return [line["loss"] for line in metrics(model_dir)]


def train(model_dir, engine, steps=None, params=PARAMS, **options):
    support.train(model_dir, params, steps, save_summary_steps=1, engine=engine, **options)


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """A run of each engine."""
    home = tmp_path_factory.mktemp("runs")
    for engine in ("tensorflow", "jax"):
        train(home / engine, engine, save_checkpoints_steps=4)
    return home


@pytest.fixture
def jax_run(runs, tmp_path):
    return shutil.copytree(runs / "jax", tmp_path / "run")


def test_both_engines_have_the_same_ops_and_the_docs_list_only_those():
    def names(engine):
        module = vars(importlib.import_module(f"pegasus.backend.{engine}.ops"))
        own = {k for k, v in module.items() if k.islower() and not isinstance(v, types.ModuleType)}
        return {name for name in own if not name.startswith("_")}

    assert names("jax") == names("tensorflow")
    page = (
        (ROOT / "docs/extending.md").read_text().partition("### The ops")[2].partition("\n## ")[0]
    )
    listed = {
        n for row in re.findall(r"(?m)^\| (`.*?) \|", page) for n in re.findall(r"`(\w+)", row)
    }
    assert len(listed) > 30
    assert listed <= names("jax")


def test_jaxs_random_numbers_are_uniform_and_independent():
    def draw(*key):
        return support.computed("jax", lambda key: ops.uniform([300, 300], key), np.int32(key))

    first, *others = draw(0, 0), draw(0, 1), draw(1, 0)
    assert 0 <= first.min() < first.max() < 1
    np.testing.assert_allclose(np.histogram(first, 10, (0, 1))[0], 9000, rtol=0.04)
    for other in [*others, np.roll(first, 1, 0), np.roll(first, 1, 1)]:
        assert abs(np.corrcoef(first.ravel(), other.ravel())[0, 1]) < 0.015


@pytest.mark.parametrize("order", [("jax", "tensorflow"), ("tensorflow", "jax")], ids="-".join)
@pytest.mark.long
def test_a_run_that_changes_engine_logs_the_same_losses(runs, tmp_path, order):
    for engine, steps in zip(order, (5, None), strict=True):
        train(tmp_path, engine, steps, keep_checkpoint_max=1)
    for engine in order:
        np.testing.assert_allclose(losses(tmp_path), losses(runs / engine), rtol=0, atol=1e-3)
    assert support.saved_steps(tmp_path) == [5, 12]  # Step 0 has gone, whichever engine wrote it.
    starts = (json.loads(path.read_text()) for path in sorted(tmp_path.glob("starts/*/*.json")))
    assert tuple(start["options"]["device"]["engine"] for start in starts) == order


@pytest.mark.long
def test_both_save_the_same_tensors(runs):
    ours, theirs = (support.tensors(runs / f"{e}/model.ckpt-12") for e in ("jax", "tensorflow"))
    assert {k: (v.shape, v.dtype) for k, v in ours.items()} == {
        k: (v.shape, v.dtype) for k, v in theirs.items()
    }
    for name in theirs:
        assert np.linalg.norm(ours[name] - theirs[name]) <= 1e-3 * np.linalg.norm(theirs[name])


@pytest.mark.long
@pytest.mark.parametrize(("writer", "reader"), [("jax", "tensorflow"), ("tensorflow", "jax")])
def test_each_starts_from_and_uses_the_others_run(runs, tmp_path, writer, reader):
    train(tmp_path, reader, 1, train_init_checkpoint=runs / writer)
    first, last = (
        support.tensors(p) for p in (tmp_path / "model.ckpt-0", runs / writer / "model.ckpt-12")
    )
    np.testing.assert_array_equal(first["embeddings/weights"], last["embeddings/weights"])
    dev = support.infeed.get_input_fn(PARAMS.parser, DEV, "eval")
    ours, theirs = (
        support.make_estimator(runs / writer, PARAMS, engine=e).evaluate(dev)
        for e in (reader, writer)
    )
    assert ours["loss"] == pytest.approx(theirs["loss"], rel=1e-5)
    assert ours["char-P"] == theirs["char-P"]


@pytest.mark.long
def test_a_jax_run_imports_no_tensorflow(tmp_path):
    def pegasus_(*arguments):
        result = run(sys.executable, "-c", WATCHED, *arguments, cwd=tmp_path)
        assert result.returncode == 0, result.stderr
        assert result.stdout.splitlines()[-1] == "jax"
        return result

    flags = [*support.train_flags("run", **VALUES), "--eval_every_steps=6", "--store_samples"]
    log = pegasus_("train", *flags, "--engine=jax", "--export_format=huggingface").stderr
    assert re.match(r"Using CPU:0, with JAX [\d.]+ and XLA\.\n", log)
    curve = dict(enumerate(losses(tmp_path / "run"), 1))
    assert support.board(tmp_path / "run")["loss"] == pytest.approx(curve)
    assert support.board(tmp_path / "run/validation_dev")["samples/0"]
    pegasus_("continuous_eval", "--model_dir=run", "--engine=jax")
    pegasus_("export", "--model_dir=run", "--format=ctranslate2", "--output=shipped")
    texts = [f"--text={TEXTS[0]}", "--engine=jax"]
    ours, exported = (
        pegasus_("summarize", f"--model_dir={place}", *texts).stdout
        for place in ("run", "hf:run/export/huggingface/12")
    )
    assert ours == exported


@pytest.mark.long
def test_a_jax_run_exports_a_saved_model(jax_run):
    train(jax_run, "jax", export_format=["saved_model"])
    (served,) = support.served(jax_run / "export/saved_model/12", [TEXTS])
    assert served == pegasus.load(jax_run, engine="jax").summarize(TEXTS)


@pytest.mark.long
def test_what_needs_tensorflow_says_so(runs, tmp_path):
    def pegasus_(*arguments):
        return support.pegasus(
            *arguments, cwd=tmp_path, TFDS_DATA_DIR=tmp_path, **WITHOUT_TENSORFLOW
        )

    ours, theirs = (f"--model_dir={runs / engine}" for engine in ("jax", "tensorflow"))
    result = pegasus_("summarize", ours, "--text=Hi")  # `auto` has no choice.
    assert (result.returncode, "with JAX" in result.stderr) == (0, True), result.stderr
    for message, arguments in {
        "model.ckpt-12": ["summarize", theirs, "--text=Hi"],
        "This run": ["summarize", ours, "--text=Hi", "--engine=tensorflow"],
        "saved_model": ["export", ours, "--format=saved_model", "--output=out"],
        'TFDS "aeslc"': ["train", "--params=aeslc_transformer", "--model_dir=run"],
    }.items():
        assert_error(pegasus_(*arguments), f"{message} needs TensorFlow.*pip install tensorflow")


@pytest.mark.long
def test_what_needs_jax_says_so(runs, monkeypatch):
    monkeypatch.setitem(sys.modules, "orbax", None)
    for options, subject in [({}, "model.ckpt-12"), ({"engine": "jax"}, "--engine=jax")]:
        with pytest.raises(UserError, match=rf"{subject} needs JAX.*pip install '\.\[jax\]'"):
            pegasus.load(runs / "jax", **options)


@pytest.mark.long
def test_damaged_orbax_checkpoints_are_set_aside(jax_run, runs, log):
    files = (path for path in (jax_run / "model.ckpt-12.orbax").rglob("*") if path.is_file())
    largest = max(files, key=lambda path: path.stat().st_size)
    flipped = bytearray(largest.read_bytes())
    for at in range(len(flipped) // 4, len(flipped), 5000):
        flipped[at] ^= 1
    largest.write_bytes(flipped)
    with pytest.raises(UserError, match=r"damaged or incomplete \(the checksum of"):
        pegasus.load(jax_run)
    (jax_run / "model.ckpt-8.orbax/manifest.ocdbt").write_bytes(b"")

    train(jax_run, "jax", save_checkpoints_steps=4)
    for step in (12, 8):
        assert (
            f"ckpt-{step} is damaged or missing. Going on from {jax_run}/model.ckpt-4" in log.text
        )
        assert (jax_run / f"model.ckpt-{step}.orbax.damaged").is_dir()
    np.testing.assert_equal(
        *(support.tensors(d / "model.ckpt-12") for d in (jax_run, runs / "jax"))
    )

    train(jax_run, "jax", 1, overwrite_output=True)
    assert sorted(p.name for p in jax_run.glob("model*")) == [
        f"model.ckpt-{n}.orbax" for n in (0, 1)
    ]


@pytest.mark.long
def test_ways_to_name_and_guard_an_orbax_checkpoint(jax_run):
    for name in ("model.ckpt-8", "model.ckpt-8.orbax", "model.ckpt-8.orbax/"):
        assert support.opened(f"{jax_run}/{name}").step == 8
    output = f"--output={jax_run}/model.ckpt-8.orbax/_METADATA"
    result = support.pegasus(
        "summarize", f"--model_dir={jax_run}", "--text=Hi", "--engine=jax", output
    )
    assert_error(result, "would replace a file that this command or its run uses")


@pytest.mark.long
def test_a_full_disk_on_jax(jax_run):
    flags = support.train_flags(jax_run, **VALUES | {"train_steps": 13})
    limited = ["bash", "-c", 'ulimit -f 40; exec "$@"', "-", *PEGASUS]
    result = run(*limited, "train", *flags, "--engine=jax", JAX_ENABLE_COMPILATION_CACHE=0)
    assert_error(result, f"Cannot write to {jax_run}", status=1)
    assert not list(jax_run.glob("model.ckpt-13*"))


@pytest.mark.long
def test_the_state_is_donated_and_a_stop_takes_only_the_steps_under_way():
    from pegasus.data.packing import Example, FixedLayout
    from pegasus.models.architectures import build_model
    from pegasus.training.batches import make_batches
    from pegasus.training.state import TrainState
    from pegasus.training.step import Replica, Step

    step, layout = Step(build_model(PARAMS, 454), PARAMS, 1), FixedLayout(1, 8, 8)
    variables = TrainState(step, support.cpu(engine="jax")).variables
    before, reached = list(variables.state.values()), []
    shares = layout.deal([Example(np.arange(2, 8), np.arange(2, 6))], 1)
    batches = make_batches([shares] * 50, [0.01] * 50)
    loop = variables.loop(Replica(step, layout, 1))
    outcome = loop.run(batches, 100, reached.append, lambda: len(reached) == 3)
    assert (reached, outcome.steps) == ([101, 102, 103], 5)
    assert all(value.is_deleted() for value in before)


@pytest.mark.long
def test_programs_are_kept_for_the_next_start(tmp_path, monkeypatch):
    monkeypatch.delenv("JAX_COMPILATION_CACHE_DIR")
    variables = {"XDG_CACHE_HOME": tmp_path, "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": 0}
    flags = [*support.train_flags(""), "--engine=jax", "--benchmark", "--bench_steps=1"]
    kept = []
    for _ in range(2):
        result = support.pegasus("train", *flags, **variables)
        assert result.returncode == 0, result.stderr
        programs = (tmp_path / "pegasus-trainer/jax").glob("jit_on_replica*-cache")
        kept.append({path: path.stat().st_mtime_ns for path in programs})
    assert len(kept[0]) == 1
    assert kept[0] == kept[1]


@pytest.mark.long
def test_eager_on_jax_gives_the_same_steps(runs, tmp_path):
    flags = [
        *support.train_flags(tmp_path, **VALUES | {"train_steps": 2}),
        "--save_summary_steps=1",
    ]
    result = support.pegasus("train", *flags, "--engine=jax", "--eager", "--cpu_replicas=2")
    assert result.returncode == 0, result.stderr
    np.testing.assert_allclose(losses(tmp_path), losses(runs / "jax")[:2], rtol=1e-5)


def test_running_out_of_memory_on_jax():
    device = support.cpu(engine="jax")
    huge = device.compile(lambda x: ops.broadcast_to(x, [2**30, 2**17]))
    with pytest.raises(UserError, match=r"Out of memory\. Less"), device.failures_explained("Less"):
        huge(np.float32(1)).block_until_ready()


@pytest.fixture
def machine(monkeypatch):
    """Returns a function that gives the machine its hardware and its builds."""
    from pegasus.backend.jax import device

    def fit(*has):
        present = {"jax", "orbax", "tensorflow", *has}
        monkeypatch.setattr(environment, "is_installed", present.__contains__)
        monkeypatch.setattr(device, "find_gpus", lambda: ["a"] * ("gpu" in has))
        monkeypatch.setattr(tpu_chips, "generation", lambda: "v5e")
        monkeypatch.setattr(tpu, "has_tpu_build", lambda: "tensorflow-tpu" in has)

    monkeypatch.setattr(tpu, "prepare", lambda options: None)
    monkeypatch.setattr(extensions.MODELS, "_registered", {})
    return fit


@pytest.mark.parametrize(
    ("has", "options", "engine"),
    [
        ([], {}, "tensorflow"),
        (["jax_plugins"], {}, "tensorflow"),
        (["jax_plugins", "gpu"], {}, "jax"),
        (["jax_plugins", "gpu"], {"device": "gpu"}, "jax"),
        (["jax_plugins", "gpu"], {"device": "cpu"}, "tensorflow"),
        (["jax_plugins", "gpu"], {"cpu_replicas": 2}, "tensorflow"),
        (["jax_plugins", "gpu"], {"xla": False}, "tensorflow"),
        (["jax_plugins", "gpu"], {"engine": "tensorflow"}, "tensorflow"),
        (["libtpu"], {}, "tensorflow"),
        (["libtpu"], {"use_tpu": True}, "jax"),
        (["libtpu"], {"use_tpu": True, "master": "pod"}, "tensorflow"),
        (["libtpu", "tensorflow-tpu"], {"use_tpu": True}, "tensorflow"),
    ],
    ids=str,
)
def test_what_auto_takes(machine, has, options, engine):
    machine(*has)
    assert engines.choose_engine(DeviceOptions(**options)).engine == engine


@pytest.mark.long
def test_a_model_for_tensorflow_stays_on_it(machine, tmp_path):
    machine("jax_plugins", "gpu")

    from pegasus.backend import tf
    from pegasus.models.pegasus import Transformer

    class Floored(Transformer):
        def logits(self, weights, states):
            return tf.maximum(super().logits(weights, states), self.dtype.min)

    registry.register_model("floored")(Floored.from_params)
    assert engines.choose_engine(DeviceOptions()).engine == "tensorflow"
    params = support.reference_params(**TINY, model_name="floored")
    with pytest.raises(
        UserError, match=r"registered for tensorflow alone\. Pass --engine=tensorflow"
    ):
        train(tmp_path, "jax", 1, params, device="cpu")
    train(tmp_path, "auto", 1, params)
    assert len(pegasus.load(tmp_path).summarize(TEXTS)) == len(TEXTS)


@pytest.mark.long
def test_the_docs_model_trains_alike_on_both(tmp_path):
    (tmp_path / "mine.py").write_text(support.first_example("extending.md", "python"))
    values = {"model_name": "capped", "dropout": 0.0, "train_steps": 3}
    for engine in ("jax", "tensorflow"):
        flags = [*support.train_flags(tmp_path / engine, **values), f"--engine={engine}"]
        result = support.pegasus("train", *flags, f"--import_modules={tmp_path}/mine.py")
        assert result.returncode == 0, result.stderr
    assert losses(tmp_path / "jax") == pytest.approx(losses(tmp_path / "tensorflow"), rel=1e-4)


@pytest.fixture
def nvidia_gpu(tmp_path, monkeypatch):
    (tmp_path / "nvidia0").touch()
    monkeypatch.setattr(engines, "_NVIDIA_DEVICES", f"{tmp_path}/nvidia[0-9]*")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")


@support.on_both_engines
def test_a_gpu_that_cannot_be_used_is_an_error(engine, nvidia_gpu, monkeypatch):
    assert support.cpu(engine=engine, device="cpu").kind == "CPU"
    with pytest.raises(UserError, match=r"NVIDIA GPU that .* cannot use.*jax-cuda.*--device=cpu"):
        support.cpu(engine=engine)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert support.cpu(engine=engine).kind == "CPU"


def test_several_hosts_take_jax_without_starting_it(machine, monkeypatch):
    from pegasus.backend.jax import device

    machine("jax_plugins")
    monkeypatch.setattr(device, "find_gpus", lambda: pytest.fail("JAX has started"))
    cluster = {"cluster": {"worker": ["127.0.0.1:1", "127.0.0.1:2"]}}
    monkeypatch.setenv("TF_CONFIG", json.dumps(cluster | {"task": {"type": "worker", "index": 0}}))
    for options in DeviceOptions(), DeviceOptions(device="cpu"):
        assert engines.choose_engine(options, HostOptions()).engine == "jax"
    assert engines.choose_engine(DeviceOptions(device="cpu")).engine == "tensorflow"  # Evaluation.


@pytest.mark.long
def test_the_reason_why_cuda_did_not_start_is_given(tmp_path):
    (tmp_path / "jax_plugins").mkdir()
    (tmp_path / "jax_plugins/old.py").write_text("def initialize(): raise OSError('Driver 535')")
    flags = [*support.train_flags(tmp_path / "run"), "--device=gpu"]
    result = support.pegasus(
        "train", *flags, JAX_PLATFORMS="", PYTHONPATH=f"{tmp_path}:{support.ROOT}"
    )
    assert_error(result, r"installed, but did not start \(OSError: Driver 535\).*jax-cuda12")


@pytest.mark.parametrize(("engine", "module"), [("tensorflow",) * 2, ("jax", "jax")])
def test_an_engine_that_fails_at_import_gets_a_plain_message(engine, module, tmp_path):
    (tmp_path / f"{module}.py").write_text("raise AttributeError('Too new')")
    flags = [*support.train_flags(tmp_path / "run"), f"--engine={engine}"]
    result = support.pegasus("train", *flags, PYTHONPATH=f"{tmp_path}:{support.ROOT}")
    assert_error(result, r"cannot be imported \(AttributeError: Too new\).*NumPy.*pip install")


@pytest.mark.long
@pytest.mark.parametrize("platforms", [None, "tpu,cpu"])
def test_a_tpu_vm_reads_a_checkpoint_on_its_cpu(platforms, tmp_path, monkeypatch):
    monkeypatch.delenv("JAX_PLATFORMS")
    variables = {"JAX_FORCE_TPU_INIT": 1} | ({"JAX_PLATFORMS": platforms} if platforms else {})
    flags = f"--model_dir={support.ROOT}/tests/formats/2/run", "--text=Open on Monday."
    result = support.pegasus("summarize", *flags, "--engine=jax", **variables)
    assert result.returncode == 0 and result.stdout.strip(), result.stderr


@pytest.mark.long
def test_an_engine_that_cannot_start_is_not_taken_for_damage(jax_run):
    before = sorted(jax_run.glob("model.ckpt*"))
    flags = [*support.train_flags(jax_run, **VALUES | {"train_steps": 13}), "--engine=tensorflow"]
    result = support.pegasus("train", *flags, JAX_PLATFORMS="absent")
    assert_error(result, "backend 'absent'.*no sign of damage", status=1)
    assert sorted(jax_run.glob("model.ckpt*")) == before


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"engine": "torch"}, "must be one of auto, tensorflow, jax"),
        ({"xla": False}, "exclude each other"),
        ({"use_tpu": True, "master": "pod"}, "without --master"),
        ({"use_tpu": True}, "has no TPU"),
        ({"device": "gpu"}, r"JAX finds no GPU.*jax-cuda"),
        ({"cpu_replicas": 3}, "1 of the 3 CPU devices"),
    ],
    ids=str,
)
def test_mistakes(options, message):
    support.cpu(engine="jax")
    with pytest.raises(UserError, match=message):
        support.cpu(**{"engine": "jax"} | options)


@pytest.mark.skipif(environment.is_installed("libtpu"), reason="libtpu would ask the metadata host")
def test_a_tpu_that_jax_cannot_start(tmp_path):
    program = (
        "from pegasus.backend import tpu_chips\ntpu_chips.generation = lambda: 'v5e'" + WATCHED
    )
    flags = [*support.train_flags(tmp_path), "--engine=jax", "--use_tpu"]
    result = run(sys.executable, "-c", program, "train", *flags, JAX_PLATFORMS="")
    assert_error(result, r"JAX cannot start the TPU.*jax-tpu")
