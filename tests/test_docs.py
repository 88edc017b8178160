import re
import shutil
import sys

import pytest

from tests.support import PEGASUS, ROOT, run, saved_steps


@pytest.fixture
def checkout(tmp_path):
    for name in ("data", "params"):
        shutil.copytree(ROOT / name, tmp_path / name)
    return tmp_path


def first_example(page, language):
    return re.search(rf"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)[1]


def test_the_api_example(checkout):
    # As a file with no main guard, which workers must not run again.
    (checkout / "example.py").write_text(first_example("api.md", "python"))
    result = run(sys.executable, "example.py", cwd=checkout)
    assert (result.returncode, result.stderr) == (0, "")
    assert saved_steps(checkout / "runs/notices") == [0, 5, 10]


def test_the_data_example(checkout):
    result = run(*PEGASUS, *first_example("data.md", "sh").split()[1:], cwd=checkout)
    assert result.returncode == 0, result.stderr
    assert saved_steps(checkout / "runs/sample") == [0, 3]


def test_the_flag_file(checkout):
    flags = ["--flagfile=params/aeslc_small.flags", "--model_dir=run", "--use_tpu"]
    # That refusal comes after the flags, params and pattern have been accepted.
    assert "cannot train on a TPU" in run(*PEGASUS, "train", *flags, cwd=checkout).stderr


def test_every_flag_is_documented():
    flags = re.findall(r"(?m)^  --(?:\[no\])?(\w+):", run(*PEGASUS, "train", "--help").stdout)
    documented = re.findall(r"(?m)^\| `--(\w+)`", (ROOT / "docs/training.md").read_text())
    assert sorted(flags) == sorted(documented)
