"""The programs, as real processes."""

import contextlib
import os
import pty
import re
import signal
import sys
import termios

import psutil
import pytest

from tests import support
from tests.support import PEGASUS, ROOT, metrics, run, saved_steps, train_flags

WAYS_TO_START = {
    "verb": lambda verb: [*PEGASUS, verb],
    "module": lambda verb: [sys.executable, "-m", f"pegasus.bin.{verb}"],
    "file": lambda verb: [sys.executable, ROOT / f"pegasus/bin/{verb}.py"],
}
DEFAULTS = {
    "master": "''",
    "iterations_per_loop": "'1000'",
    "num_shards": "'1'",
    "[no]use_tpu": "'false'",
    "train_infeed_parallelism": "'32'",
    "save_checkpoints_steps": "'1000'",
    "keep_checkpoint_max": "'5'",
    "train_steps_overrides": "''",
    "tfds_train_examples": "'-1'",
}


@pytest.fixture
def no_tensorflow(tmp_path):
    """A PYTHONPATH under which importing TensorFlow fails."""
    (tmp_path / "tensorflow.py").write_text("raise ImportError('imported too early')")
    return f"{tmp_path}{os.pathsep}{ROOT}"


@pytest.mark.long
@pytest.mark.parametrize(
    "verb",
    [path.stem for path in sorted(ROOT.glob("pegasus/bin/[a-z]*.py"))],
)
def test_every_way_to_start_is_one_program(verb, no_tensorflow, tmp_path):
    paths = {"verb": no_tensorflow, "module": no_tensorflow, "file": tmp_path}
    results = [
        run(*start(verb), "--help", PYTHONPATH=paths[way], cwd=tmp_path)
        for way, start in WAYS_TO_START.items()
    ]
    assert {(r.returncode, r.stdout, r.stderr) for r in results} == {(0, results[0].stdout, "")}
    assert f"Usage: pegasus {verb}" in results[0].stdout


def test_the_originals_flag_defaults():
    shown = support.pegasus("train", "--help").stdout
    found = dict(re.findall(r"(?m)^  --(\S+):(?:.*\n    )+\(default: (.*)\)", shown))
    assert found.items() >= DEFAULTS.items()


def test_params_lists_and_shows(no_tensorflow):
    listing = support.pegasus("params", PYTHONPATH=no_tensorflow).stdout
    assert len(listing.splitlines()) == 1 + 13 + 8
    shown = support.pegasus("params", "base", "--param_overrides=seed=5", PYTHONPATH=no_tensorflow)
    assert re.search(r"(?m)^hidden_size=768 +# preset base +Width", shown.stdout)
    assert re.search(r"(?m)^seed=5 +# overrides ", shown.stdout)
    accented = ["base", "--param_overrides=input_field=Résumé"]
    assert "=Résumé" in support.pegasus("params", *accented, PYTHONIOENCODING="ascii").stdout


@pytest.mark.long
@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--model_dri=x", 'Did you mean "model_dir"'),
        ("--params=aeslc", 'Did you mean "aeslc_transformer"'),
        ("--params=small", "Set train_pattern"),
        ("--param_overrides=drop_out=0", 'Did you mean "dropout"'),
        ("--use_tpu", "this machine has no TPU"),
        ("--master=grpc://127.0.0.1:8470", "Add --use_tpu"),
        ("--tpu_zone=here", "Set --master=NAME"),
        ("--cpu_replicas=0", "at least 1"),
        ("--param_overrides=use_float16=1", "Set precision=float16"),
        ("--num_shards=0", "--num_shards must be at least 1"),
        ("--train_infeed_parallelism=0", "at least 1"),
        ("--train_steps_overrides=10,x", "whole numbers"),
        ("--train_steps_overrides=0", "at least one above 0"),
        ("--tfds_train_examples=5", "needs a TFDS train_pattern"),
        ("--eval_every_steps=-1", "at least 0"),
        ("--eval_sets=news", "NAME=PATTERN"),
        ("--best_set=test", "Add it to --eval_sets"),
        ("--best_metric=rouge2", 'Did you mean "rouge2-'),
        ("--best_metric=word-P", "Set --best_direction"),
        ("--bench_steps=5", "Add --benchmark"),
        ("--model_dir=", "--model_dir is missing"),
        ("--config=absent.yaml", "Cannot read --config=absent.yaml"),
        ("--param_overrides=eval.hidden_size=8", "cannot differ from training's"),
        ("batch_size=4", 'Unexpected argument "batch_size=4"'),
    ],
)
def test_mistakes_are_answered_before_tensorflow_loads(flag, message, tmp_path, no_tensorflow):
    flags = ["--params=demo", f"--model_dir={tmp_path}/run", flag]
    result = support.pegasus("train", *flags, PYTHONPATH=no_tensorflow)
    assert (result.returncode, result.stderr[:7]) == (2, "Error: ")
    assert message in result.stderr
    assert not (tmp_path / "run").exists()


def test_the_version_is_the_changelogs():
    version = support.pegasus("--version").stdout.strip()
    assert re.search(r"(?m)^## (.*)", (ROOT / "CHANGELOG.md").read_text())[1] == version


def test_a_wrong_verb():
    result = support.pegasus("trian")
    assert result.returncode == 2
    assert 'Did you mean "train"' in result.stderr


@pytest.mark.long
def test_bad_data_gets_one_line_and_writes_nothing(tmp_path):
    (tmp_path / "x.jsonl").write_text('{"inputs": "a", "targets": "b"}\n{"inputs": "a"}\n')
    flags = train_flags("run", train_pattern="jsonl:x.jsonl")
    result = support.pegasus("train", *flags, cwd=tmp_path)
    assert result.returncode == 2
    _, line = result.stderr.splitlines()
    assert line.startswith('Error: x.jsonl, line 2: no field "targets"')
    assert not (tmp_path / "run").exists()


@pytest.mark.long
@pytest.mark.parametrize(
    ("flags", "kernels"), [([], "oneDNN"), pytest.param(["--xla"], "XLA", marks=support.needs_xla)]
)
def test_a_staged_run_logs_plain_lines_and_no_noise(tmp_path, flags, kernels):
    flags = [*flags, "--train_steps_overrides=0,3,7", "--save_summary_steps=2"]
    flags += ["--train_warmup_steps=10", *train_flags("run", max_target_len=128)]
    result = run(*WAYS_TO_START["file"]("train"), *flags, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert re.match(rf"Using CPU:0, with TensorFlow [\d.]+ and {kernels}", result.stderr)
    words = " ".join(line.split()[0] for line in result.stderr.splitlines())
    # Checkpoints are written in the background, so their lines may come later.
    assert (
        words.replace(" Saved", "")
        == "Using Holding Training Warning: 18% Building The" + " step" * 4
    )
    assert (words.count("Saved"), words[-5:]) == (3, "Saved")
    assert "warm-up of 10 steps is longer than the run of 7" in result.stderr
    assert saved_steps(tmp_path / "run") == [0, 3, 7]
    rates = {line["step"]: line["learning_rate"] for line in metrics(tmp_path / "run")}
    assert rates == pytest.approx({2: 0.0015, 4: 0.0035, 6: 0.0055, 7: 0.007})


@contextlib.contextmanager
def endless_run(model_dir):
    """Yields a run on a terminal, well into its one call to the device."""
    screen, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, 120))
    never = ("iterations_per_loop", "save_summary_steps", "save_checkpoints_steps")
    flags = [*train_flags(model_dir, train_steps=3000), *(f"--{name}=3000" for name in never)]
    process = psutil.Popen(
        [*PEGASUS, "train", *flags],
        stderr=terminal,
        env=support.environment(),
        # A shell's background job hands down an ignored SIGINT.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    os.close(terminal)
    try:
        shown = b""
        while not re.search(rb"\| [1-9]\d*/3000 \[\d\d:\d\d<[\d:]+", shown):  # A bar with its ETA.
            shown += os.read(screen, 1000)
        yield process
    finally:
        if process.poll() is None:
            process.kill()
        process.wait()
        os.close(screen)


@pytest.mark.long
def test_ctrl_c_saves_in_the_middle_of_a_call(tmp_path):
    with endless_run(tmp_path) as process:
        process.send_signal(signal.SIGINT)
        assert process.wait(120) == 130
    _, step = saved_steps(tmp_path)
    assert 0 < step < 3000
    saved = support.tensors(tmp_path / f"model.ckpt-{step}")
    assert (saved["global_step"], saved["examples_seen"]) == (step, 8 * step)


@pytest.mark.long
def test_workers_end_with_a_killed_parent(tmp_path):
    with endless_run(tmp_path) as process:
        workers = process.children()
    assert workers
    _, left = psutil.wait_procs(workers, timeout=10)
    assert all(worker.status() == psutil.STATUS_ZOMBIE for worker in left)
