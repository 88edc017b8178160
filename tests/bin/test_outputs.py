"""No output replaces a file that is in use, and no closed stream stops the work."""

import json
import os
import shutil
import sys

import pytest

from pegasus import files
from pegasus.checkpoints import in_use
from tests import support
from tests.support import CASES, REFERENCE, assert_error, run, snapshot

NAMED = ("train.jsonl", "dev.jsonl", "test.jsonl", "extra.jsonl", "vocab.model", "c.yaml", "flags")


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """A run that was trained from here, with relative paths."""
    home = tmp_path_factory.mktemp("home")
    support.write_jsonl(home / "train.jsonl", [("budget due", "budget")])
    for name in NAMED[1:4]:
        shutil.copyfile(REFERENCE / "dev.jsonl", home / name)
    shutil.copyfile(REFERENCE / "vocab.model", home / "vocab.model")
    values = support.REFERENCE_VALUES | support.TINY | {"vocab_filename": "vocab.model"}
    values |= {f"{name}_pattern": f"{name}.jsonl" for name in ("train", "dev", "test")}
    values |= {"train_steps": 1, "eval_max_predictions": 2}
    (home / "c.yaml").write_text(json.dumps({"base": "aeslc_transformer", "values": values}))
    (home / "flags").write_text("--config=c.yaml\n--eval_sets=extra=extra.jsonl\n")
    (home / "elsewhere").mkdir()
    (home / "elsewhere/soft").symlink_to("../train.jsonl")
    os.link(home / "test.jsonl", home / "elsewhere/hard")
    flags = ["--flagfile=flags", "--model_dir=run", "--results=scores.json"]
    # The run records the command line of its process.
    result = run(*support.PEGASUS, "train", *flags, cwd=home)
    assert result.returncode == 0, result.stderr
    return home


@pytest.mark.parametrize("model", ["run", "run/model.ckpt-1"])
def test_a_run_knows_its_files_from_any_directory(home, model):
    named = in_use.of_model(str(home / model))
    own = ("run/vocab.model", "run/model.ckpt-1.index", "run/starts/0001/log.txt")
    for name in (*NAMED, *own, "elsewhere/soft", "elsewhere/hard", "elsewhere/../dev.jsonl"):
        assert files.is_among(home / name, named), name
    assert not files.is_among(home / "scores.json", named)


@pytest.mark.parametrize(
    "command",
    [
        "train --config=c.yaml --model_dir=new --results=test.jsonl",
        "train --config=c.yaml --model_dir=new --results=c.yaml",
        "summarize --model_dir=run --text=a --output=train.jsonl",
        "evaluate --model_dir=run --results=elsewhere/soft",
        "evaluate --model_dir=run --report=elsewhere/hard",
        "data --config c.yaml --results=c.yaml",
        "data --config=c.yaml --results=vocab.model",
        "preflight --config=c.yaml --tpu_type=v4-8 --results=dev.jsonl",
    ],
)
def test_an_output_that_is_in_use_is_refused(home, command):
    before = snapshot(home)
    result = support.pegasus(*command.split(), cwd=home, **support.NO_ENGINE)
    assert_error(result, "would replace a file that this command or its run uses")
    assert snapshot(home) == before


@pytest.mark.long
def test_an_export_does_not_replace_the_model_that_it_is_made_of(home, tmp_path):
    model = support.exported(support.opened(home / "run"), "huggingface", tmp_path / "model")
    flags = [f"--model_dir=hf:{model}", "--format=ctranslate2", f"--output={model}"]
    assert_error(
        support.pegasus("export", *flags), "holds a file that this command or its run uses"
    )


@pytest.mark.parametrize(
    "command",
    [
        "train --config=c.yaml --model_dir=new --param_overrides=input_field=inpts",
        "evaluate --model_dir=run --eval_sets=a=dev.jsonl#inpts:targets",
        "summarize --model_dir=run --input=dev.jsonl#inpts",
    ],
)
def test_a_mistyped_column_is_reported_before_an_engine_is_imported(home, command):
    result = support.pegasus(*command.split(), cwd=home, **support.NO_ENGINE)
    assert_error(result, 'no column "inpts".*Did you mean "inputs"')


def test_waiting_cannot_help_a_prefix_to_a_best_checkpoint(home):
    flags = ["--model_dir=run/model.ckpt-1", "--wait", "--best"]
    assert_error(support.pegasus("evaluate", *flags, cwd=home, timeout=60), "Set --model_dir=run")


@pytest.mark.parametrize(
    ("command", "status"),
    [
        ("data --config=c.yaml --results=$R >&-", 0),
        ("data --config=c.yaml --results=$R <&- >&- 2>&-", 0),
        ("data --config=c.yaml --results=$R >/dev/full", 1),
        pytest.param(
            "evaluate --model_dir=run --eval_dir=$R.d --results=$R 2>&1 | true",
            0,
            marks=pytest.mark.long,
        ),
    ],
)
def test_a_closed_stream_does_not_stop_the_work(home, tmp_path, command, status):
    script = f"set -o pipefail; {sys.executable} -m pegasus {command}"
    result = run("bash", "-c", script, cwd=home, R=tmp_path / "r.json")
    assert (result.returncode, "Traceback" in result.stderr) == (status, False), result.stderr
    assert "examples" in (tmp_path / "r.json").read_text()


def test_an_escape_in_a_users_text_is_spelled_out():
    result = support.pegasus("params", f"--config={CASES / 'escape_in_key.yaml'}")
    assert_error(result, r"\\x1b\[31mred")
    assert "\x1b" not in result.stderr + support.pegasus("params", "--\x1b[31m").stderr


SLOW_WORK = """
import time
from pegasus import terminal
from pegasus.bin import _program, _streams

def main(_):
    _streams._LONGEST_SILENCE_SECONDS = 0
    with terminal.Progress("example", 4) as progress:
        progress.add(1)
        for context in (terminal.busy("saving step 3"), terminal.activity(progress._status)):
            with context:
                before = _streams._Stream.last_write
                while _streams._Stream.last_write == before:
                    time.sleep(0.01)

_program.Program(lambda: None, main).run_as_process()
"""


def test_long_work_says_how_far_it_is_also_into_a_pipe():
    lines = run(sys.executable, "-c", SLOW_WORK, timeout=60, keeps_status=True).stderr.splitlines()
    assert any(line.startswith("Still saving step 3, after") for line in lines), lines
    assert lines[-1].startswith("example 1/4  ETA ")
