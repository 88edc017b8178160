"""The manual's cells in a real Jupyter kernel, with real pandas and `datasets`."""

import json
import shutil
import sys

import pytest

from tests import support
from tests.support import ROOT, saved_steps

LIBRARIES = ROOT / ".venv-notebook"
pytestmark = [
    pytest.mark.peers,
    pytest.mark.skipif(not LIBRARIES.exists(), reason="`make test-peers` installs Jupyter"),
]

# Takes cells with the output at which to interrupt each, and prints what a notebook would show.
CLIENT = """
import json, sys
from jupyter_client.manager import start_new_kernel

manager, client = start_new_kernel()
try:
    for code, interrupt_at in json.load(sys.stdin):
        shown = {"text": "", "html": "", "error": ""}

        def add(message):
            global interrupt_at
            content = message["content"]
            shown["text"] += content.get("text", "")
            shown["html"] += content.get("data", {}).get("text/html", "")
            if "ename" in content:
                shown["error"] = f"{content['ename']}: {content['evalue']}"
            if interrupt_at and interrupt_at in shown["text"]:
                interrupt_at = manager.interrupt_kernel()

        client.execute_interactive(code, output_hook=add, timeout=600, stop_on_error=False)
        print("shown", json.dumps(shown))
finally:
    manager.shutdown_kernel(now=True)
"""
LONG_RUN = """
import datasets
from pegasus.params import registry

@registry.register_schedule("half")
def half(step, warmup_steps, last_step):
    return 0.5

pegasus.train(
    params="demo", model_dir="runs/long", train=datasets.Dataset.from_pandas(frame).shuffle(0),
    param_overrides="train_steps=100000,learning_rate_schedule=half",
    save_checkpoints_steps=100000, iterations_per_loop=1,
)
"""
TYPES = """
rows = pandas.DataFrame({"text": ["a b", "c", "d"], "summary": ["a", None, "e"], 7: pandas.NaT})
for each in rows, rows.convert_dtypes(), datasets.Dataset.from_pandas(rows[["text", "summary"]]):
    scores = pegasus.score(pandas.Series(["a", "x", "y"], [5, 3, 1]), each)
    assert (scores["examples"], scores["rouge1-F"]) == (2, 0.5)
"""


def test_the_manual_and_an_interrupt(tmp_path):
    shutil.copytree(ROOT / "data", tmp_path / "data")
    first, search, _ = support.examples("api.md", "python")
    cells = [(first, ""), (first, ""), (search, ""), *[(LONG_RUN, "step/s")] * 2, (TYPES, "")]
    places = {"IPYTHONDIR": tmp_path, "JUPYTER_DATA_DIR": tmp_path}
    result = support.run(
        *(sys.executable, "-c", CLIENT),
        cwd=tmp_path,
        stdin=json.dumps(cells),
        PYTHONPATH=f"{LIBRARIES}:{ROOT}",
        **places,
    )
    lines = [line[6:] for line in result.stdout.splitlines() if line.startswith("shown ")]
    assert len(lines) == len(cells), result.stderr
    once, again, compared, stopped, resumed, types = shown = list(map(json.loads, lines))
    errors = [cell["error"].strip(": ") for cell in shown]
    assert errors == ["", "", "", "KeyboardInterrupt", "KeyboardInterrupt", ""]
    assert len([line for line in first.splitlines() if line]) <= 5
    assert "100%" in once["text"]
    assert "nothing to do" in again["text"]
    assert "ROUGE-1" in (tmp_path / "exports/first/README.md").read_text()
    assert "learning_rate=0.0003" in compared["html"]
    _, step, later = saved_steps(tmp_path / "runs/long")
    assert f"model.ckpt-{step}" in stopped["text"]
    assert f"Training from step {step}" in resumed["text"]
    assert later > step
    assert "Skipped 1 rows" in types["text"]
