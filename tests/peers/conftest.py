import json
import os
import subprocess

import pytest

from tests.support import ROOT

PYTHON = os.environ.get("PEER_PYTHON", str(ROOT / ".venv-peer/bin/python"))


@pytest.fixture(scope="session")
def peer():
    """Calls a function of in_transformers.py, in a process that does not have this package."""
    if not os.path.exists(PYTHON):
        pytest.skip("there is no environment with transformers; `make test-peers` makes one")
    command = [PYTHON, "-I", ROOT / "tests/peers/in_transformers.py"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as it:

        def call(name, **arguments):
            print(json.dumps([name, arguments], default=str), file=it.stdin, flush=True)
            return json.loads(it.stdout.readline())

        yield call
