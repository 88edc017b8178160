"""Local files: what counts as absent, and who may read what we write."""

import errno
import glob
import os
import stat

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pegasus import files
from pegasus.checkpoints.run_directory import RunDirectory
from pegasus.checkpoints.store import find_checkpoint
from pegasus.errors import NotThereYet, Outage, UserError


@pytest.mark.parametrize(
    ("number", "kind"), [(errno.EACCES, UserError), (errno.ESTALE, Outage), (errno.EIO, Outage)]
)
def test_a_directory_that_fails_is_not_an_empty_one(tmp_path, monkeypatch, number, kind):
    """The system's answer is replaced, since no permission stops root."""
    for name in ("open", "closed"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "a.csv").touch()

    def failing(function):
        def call(path, *arguments, **options):
            if f"{tmp_path}/closed" in str(path):
                raise OSError(number, os.strerror(number))
            return function(path, *arguments, **options)

        return call

    for name in ("stat", "lstat", "listdir", "scandir"):
        monkeypatch.setattr(os, name, failing(getattr(os, name)))
    home = files.Path(tmp_path)
    run = RunDirectory(home / "closed")
    questions = [run.path.exists, run.path.is_dir, run.path.is_file, run.facts, run.best]
    questions += [run.metrics.read, run.checkpoints.newest, run.checkpoints.steps]
    questions += [lambda: files.matches(home / "*/a.csv"), lambda: files.matches(home / "*/*")]
    for question in [*questions, lambda: find_checkpoint(str(run.path), "--model_dir")]:
        with pytest.raises(kind, match=os.strerror(number)) as caught:
            question()
        assert not isinstance(caught.value, NotThereYet)


def test_what_cannot_be_there_is_absent(tmp_path):
    (tmp_path / "file").touch()
    (tmp_path / "loop").symlink_to("loop")
    for name in ("missing", "file/inside", "loop", "x" * 300, "a\0b"):
        path = files.Path(tmp_path) / name
        assert not (path.exists() or path.is_dir() or path.is_file() or files.named(path, "*"))


@pytest.fixture(scope="module")
def tree(tmp_path_factory):
    root = tmp_path_factory.mktemp("tree")
    for name in ("a/a", "a/.b", "a/b~", "ab/b/a", ".a/b", "b", "[a]/a"):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()
    (root / "a/b").symlink_to("nowhere")
    return root


PARTS = ["*", "a*", ".*", "?", "[ab]", "[[]a]", "a", "b", ".a"]


@given(parts=st.lists(st.sampled_from(PARTS), min_size=1, max_size=3))
def test_patterns_match_as_pythons_do(tree, parts):
    pattern = os.path.join(tree, *parts)
    assert sorted(map(str, files.matches(files.Path(pattern)))) == sorted(glob.glob(pattern))


def test_a_wildcard_does_not_enter_a_disks_lost_and_found(tmp_path):
    for name in ("data", "lost+found"):
        (tmp_path / name).mkdir(mode=0o700)
        (tmp_path / name / "a.csv").touch()
    home = files.Path(tmp_path)
    assert files.matches(home / "*/a.csv") == [home / "data/a.csv"]


def test_a_private_file_is_so_whatever_it_replaces(tmp_path):
    path = files.Path(tmp_path / "text")
    for old in (path, path.with_name(f".text.{os.getpid()}.partial")):
        old.write_bytes(b"old")
        os.chmod(old, 0o644)
    files.write_atomically(path, b"new", private=True)
    files.append(path.with_name("log"), b"new", private=True)
    assert {stat.S_IMODE(file.stat().st_mode) for file in tmp_path.iterdir()} == {0o600}
