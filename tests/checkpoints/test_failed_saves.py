"""A save that fails leaves nothing behind."""

import errno
import os
import sys

import pytest

from pegasus import files
from pegasus.checkpoints.store import CheckpointList
from tests import support


@pytest.mark.parametrize("left", [".orbax/commit_success.txt", ".orbax.orbax-checkpoint-tmp/d"])
def test_whichever_part_fails(tmp_path, left):
    def write(prefix):
        (part := files.Path(f"{prefix}{left}")).parent.mkdir()
        part.write_bytes(b"")
        raise OSError(errno.ENOSPC, "No space left on device")

    saved = CheckpointList(files.Path(tmp_path))
    for save in (lambda: saved.add(1, write, keep=0), lambda: saved.add_base(write)):
        with pytest.raises(OSError, match="No space"):
            save()
        assert os.listdir(tmp_path) == ["checkpoint"] and saved.newest() is None


FULL_DISK = """
import resource, sys
import numpy as np, pytest
from pegasus import files
from pegasus.backend.jax import checkpoints
from pegasus.checkpoints.store import CheckpointList

resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, resource.RLIM_INFINITY))
saved = CheckpointList(files.Path(sys.argv[1]))
for step, (count, size) in enumerate([(30, 500_000), (300, 20_000), (400, 300)]):
    tensors = {f"w{n}": np.ones(size if n % 3 else 30, np.float32) for n in range(count)}
    with pytest.raises(OSError, match="File too large"):
        saved.add(step, lambda prefix: checkpoints.write(prefix, tensors), keep=0)
"""


@pytest.mark.long
@support.needs_jax
def test_no_write_of_orbaxs_outlives_the_save(tmp_path):
    result = support.run(sys.executable, "-c", FULL_DISK, tmp_path)
    assert (result.returncode, result.stderr) == (0, "")
    assert os.listdir(tmp_path) == ["checkpoint"]
