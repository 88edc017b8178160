import json
import re
import shlex
import shutil
import sys

import pytest

from pegasus.bin import train
from pegasus.data.sources import patterns
from pegasus.params import overrides, resolver
from pegasus.params.config import load
from pegasus.training.options import GROUPS, RunOptions
from tests import support
from tests.support import (
    ROOT,
    evaluations,
    json_lines,
    run,
    run_example,
    run_script,
    saved_steps,
)
from tools import reference

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/**/*.md"))]


@pytest.fixture
def checkout(tmp_path):
    for name in ("data", "params"):
        shutil.copytree(ROOT / name, tmp_path / name)
    return tmp_path


@pytest.mark.long
def test_the_api_example(checkout):
    # As a file with no main guard, which workers must not run again.
    (checkout / "example.py").write_text(support.examples("api.md", "python")[-1])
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
    assert (checkout / "comparison.html").exists()
    assert (checkout / "exports/sample/model.safetensors").exists()
    blocks = re.findall(r"(?s)```sh\n(.*?)```", (ROOT / "docs/export.md").read_text())
    (of_int8,) = [block for block in blocks if "exports/int8" in block]
    assert "exports/int8" in run_script(of_int8, checkout).stdout


def test_the_flag_file(checkout):
    (checkout / "flags").write_text("--config=params/aeslc_small.yaml\n")
    assert "hidden_size=128" in support.pegasus("params", "--flagfile=flags", cwd=checkout).stdout


def test_the_reference_tables_are_current():
    for path, text in reference.pages().items():
        assert path.read_text() == text, "Run `python -m tools.reference`."
        assert text.count("\n| `") > 50


def test_the_flags_of_train_are_keywords_of_create_estimator_as_the_api_page_says():
    keywords = {
        field.name for group in (RunOptions, *GROUPS.values()) for field in group.declared()
    }
    with train.main.flags_defined() as flags:
        others = set(flags) - keywords
    of_params = {"params", "config", "param_overrides", "import_modules", "tfds_train_examples"}
    assert {name for name in others - of_params if "bench" not in name} == {
        "train_steps_overrides",
        "train_infeed_parallelism",
    }


@pytest.mark.long
def test_the_callback_example(checkout):
    page = (ROOT / "docs/extending.md").read_text()
    (code,) = [c for c in re.findall(r"(?s)```python\n(.*?)```", page) if "GoodEnough" in c]
    (checkout / "good_enough.py").write_text(code)
    (command,) = [c for c in commands_in(page) if "runs/enough" in c[2]]
    result = support.pegasus(*command, cwd=checkout)
    assert result.returncode == 0, result.stderr
    scores = [e["results"]["dev"]["rouge1-F"] for e in evaluations(checkout / "runs/enough")]
    assert scores[-1] >= 0.5 > max(scores[:-1], default=0)
    assert "a callback asked for it" in result.stderr


@pytest.mark.long
def test_the_readme_on_your_own_data(checkout):
    blocks = re.findall(r"(?s)```sh\n(.*?)```", (ROOT / "README.md").read_text())
    (command,) = [block for block in blocks if "runs/mine" in block]
    result = support.pegasus(*commands_in(command)[0], cwd=checkout)
    assert result.returncode == 0, result.stderr
    assert saved_steps(checkout / "runs/mine")[-1] > 0


def commands_in(text):
    text = re.sub(r"bazel run //pegasus/bin:(\w+) --", r"pegasus \1", text.replace("\\\n", ""))
    for name, value in re.findall(r"(?m)^([a-z]+)=(\S+)$", text):
        text = text.replace(f"${name}", value)
    lines = re.findall(r"(?m)(?:^|\| )pegasus (\w+ .*)", text)
    return [shlex.split(line, comments=True) for line in lines]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_commands_parse(page):
    """Most of the commands need a download or hardware, so they go no further than their flags."""
    for command in commands_in(page.read_text()):
        result = support.pegasus(*command, "--only_check_args")
        assert result.returncode == 0, (command, result.stderr)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_params_of_commands_are_sound(page, monkeypatch):
    monkeypatch.chdir(ROOT)
    for command in commands_in(page.read_text()):
        given = dict(word[2:].split("=", 1) for word in command if re.match(r"--\w+=", word))
        changes = given.get("param_overrides", "")
        overrides.parse(changes)
        if "import_modules" in given:  # Importing them here would register their names for good.
            continue
        config = load(given.get("config"))
        preset = given.get("params") or config.base or "small"
        params = resolver.requested(preset, overrides.parse(changes), config)
        for pattern in filter(None, (params.train_pattern, params.dev_pattern, given.get("input"))):
            patterns.parse(pattern)
        if command[0] == "train" and "train_init_checkpoint" not in given:
            params.validate()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for name, anchor in re.findall(
        r"\]\(([\w./-]*\.md|[\w./-]*\.png|)#?([\w-]*)\)", page.read_text()
    ):
        if "/tests/" in name or name + anchor == "LICENSE":  # Bazel does not give a test these.
            continue
        target = page.parent / (name or page.name)
        assert target.exists(), name
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text())
            slugs = [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]
            assert anchor in slugs, (name, anchor)
