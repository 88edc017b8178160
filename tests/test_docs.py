import json
import re
import shlex
import shutil
import sys

import pytest

from tests.support import PEGASUS, ROOT, first_example, json_lines, run, run_example, saved_steps

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.fixture
def checkout(tmp_path):
    for name in ("data", "params"):
        shutil.copytree(ROOT / name, tmp_path / name)
    return tmp_path


def test_the_api_example(checkout):
    # As a file with no main guard, which workers must not run again.
    (checkout / "example.py").write_text(first_example("api.md", "python"))
    result = run(sys.executable, "example.py", cwd=checkout)
    assert (result.returncode, result.stderr) == (0, "")
    assert saved_steps(checkout / "runs/notices") == [0, 5, 10]


@pytest.mark.long
def test_the_examples_of_data_summarizing_and_evaluation(checkout):
    shutil.copy(ROOT / "README.md", checkout)
    for page in ("data.md", "summarizing.md", "evaluation.md", "export.md"):
        run_example(page, checkout)
    assert saved_steps(checkout / "runs/sample") == [0, 3]
    assert len(json_lines(checkout / "summaries.jsonl")) == 8
    assert list(json.loads((checkout / "scores.json").read_text())) == ["train", "mine"]
    assert (checkout / "exports/sample/model.safetensors").exists()


def test_the_flag_file(checkout):
    (checkout / "flags").write_text("--config=params/aeslc_small.yaml\n")
    assert "hidden_size=128" in run(*PEGASUS, "params", "--flagfile=flags", cwd=checkout).stdout


def test_every_flag_is_documented_and_no_other():
    pages = {
        "train": ["training", "export"],
        "export": ["export", "summarizing"],
        "preflight": ["memory"],
        "data": ["data"],
        "vocab": ["pretraining"],
        "summarize": ["summarizing"],
        "evaluate": ["summarizing", "evaluation"],
        "continuous_eval": ["summarizing", "evaluation"],
    }
    all_flags, all_documented = set(), set()
    for verb, own in pages.items():
        flags = set(re.findall(r"(?m)^  --(?:\[no\])?(\w+):", run(*PEGASUS, verb, "--help").stdout))
        text = "".join(
            (ROOT / f"docs/{page}.md").read_text() for page in [*own, "accelerators", "params"]
        )
        documented = set(re.findall(r"(?m)^\| `--(\w+)`", text))
        assert flags <= documented, verb
        all_flags |= flags
        all_documented |= documented
    assert all_flags == all_documented


@pytest.mark.long
def test_the_readme_on_your_own_data(checkout):
    blocks = re.findall(r"(?s)```sh\n(.*?)```", (ROOT / "README.md").read_text())
    (command,) = [block for block in blocks if "runs/mine" in block]
    result = run(*PEGASUS, *commands_in(command)[0], cwd=checkout)
    assert result.returncode == 0, result.stderr
    assert saved_steps(checkout / "runs/mine")[-1] > 0


def commands_in(text):
    lines = re.findall(r"(?m)(?:^|\| )pegasus (\w+ .*)", text.replace("\\\n", ""))
    return [shlex.split(line, comments=True) for line in lines]


@pytest.mark.long
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_commands_parse_and_links_lead_somewhere(page):
    """Most of the commands need a download or hardware, so they go no further than their flags."""
    text = page.read_text()
    for command in commands_in(text):
        result = run(*PEGASUS, *command, "--only_check_args")
        assert result.returncode == 0, (command, result.stderr)
    for name, anchor in re.findall(r"\]\(([\w./-]*\.md)?#([\w-]+)\)", text):
        headings = re.findall(r"(?m)^#+ (.*)", (page.parent / (name or page.name)).read_text())
        assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]
    for name in re.findall(r"\]\(([\w-]+\.md|docs/[\w-]+\.md)\)", text):
        assert (page.parent / name).exists()
