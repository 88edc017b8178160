import gc
import logging
import os
import re
import tempfile

import hypothesis
import pytest

from pegasus.environment import usable_cores

# Exact comparisons hold for one CPU and thread count, here and in the programs that tests start.
os.environ["CUDA_VISIBLE_DEVICES"] = ""
if usable_cores() <= 2:  # As those choose for themselves.
    os.environ["TF_NUM_INTRAOP_THREADS"] = "1"
# The workers fill the cores, and PyTorch's threads would spin while they wait for each other.
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["JAX_PLATFORMS"] = "cpu"
# So that precision=auto is float32 on every machine.
os.environ["ONEDNN_MAX_CPU_ISA"] = "AVX512_CORE_VNNI"
# The tests and their workers share compiled programs. With a limit, JAX locks the directory.
_PROGRAMS = tempfile.TemporaryDirectory()
os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", _PROGRAMS.name)
os.environ["JAX_COMPILATION_CACHE_MAX_SIZE"] = str(2**32)
os.environ["PEGASUS_DATA_CACHE"] = "off"
gc.set_threshold(50_000)  # As the programs do, since each collection would walk all the traces.

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[hypothesis.HealthCheck.too_slow],
)
hypothesis.settings.load_profile("seeded")


# The slowest comparisons with the original. They are marked here to leave their file untouched.
_LONG = r"test_reference.py::test_(twenty_steps\[(padded|tuned_)|decodes(_with|_on_jax\[b|\[[15]-))"


def pytest_itemcollected(item):
    if re.search(_LONG, item.nodeid):
        item.add_marker(pytest.mark.long)


# Workers take whole files in this order, so that none starts a slow one as the others end.
_SLOWEST = ("test_distribution", "test_faults", "test_docs", "test_engines", "test_programs")


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: item.path.stem not in _SLOWEST)


@pytest.fixture
def log(caplog):
    caplog.set_level(logging.INFO, "pegasus")
    return caplog
