import shutil
import sys

import pytest

from tests.support import ROOT, run, saved_steps

pytestmark = pytest.mark.slow


def succeed(*command, **options):
    result = run(*command, PYTHONPATH="", timeout=1800, **options)
    assert result.returncode == 0, result.stderr


@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="needs a git checkout")
def test_pip_gives_a_command_that_trains_anywhere(tmp_path):
    """Of the committed tree, with the dependencies that pyproject.toml alone resolves to."""
    clone, programs = tmp_path / "clone", tmp_path / "venv/bin"
    succeed("git", "clone", ROOT, clone)
    succeed(sys.executable, "-m", "venv", programs.parent)
    for steps, source in enumerate([".", f"git+file://{ROOT}"], 1):
        succeed(programs / "pip", "install", source, cwd=clone)
        flags = ["--params=demo", f"--train_steps_overrides={steps}", "--model_dir=run"]
        succeed(programs / "pegasus", "train", *flags, cwd=tmp_path)
        succeed(programs / "pegasus", "evaluate", "--model_dir=run", cwd=tmp_path)
        succeed(programs / "pip", "uninstall", "--yes", "pegasus-trainer")
    shutil.rmtree(programs.parent)
    assert saved_steps(tmp_path / "run") == [0, 1, 2]
