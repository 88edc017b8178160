"""The process's surroundings: its cores, its cache, and which optional libraries it has."""

import contextlib
import importlib
import importlib.util
import os
import pathlib
import re
import signal
from collections.abc import Iterator
from typing import Any

from pegasus.errors import UserError, in_brief

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
# Batch systems send these before a job's time is up. Unless they are handled, they end it too.
WARNING_SIGNALS = (signal.SIGUSR1, signal.SIGUSR2, signal.SIGXCPU)

JAX_ADVICE = (
    "In a clone of pegasus-trainer, run `pip install '.[jax]'`, or '.[jax-cuda]' for a GPU or "
    "'.[jax-tpu]' for a TPU."
)
CUDA_ADVICE = (
    "In a clone of pegasus-trainer, run `pip install '.[jax-cuda]'`, or '.[jax-cuda12]' if "
    "nvidia-smi shows a driver before 580."
)

_CPU_INFO = pathlib.Path("/proc/cpuinfo")
_WITHOUT_BFLOAT16 = re.compile(r"SSE41|AVX|AVX2\w*|AVX512_CORE(_VNNI)?", re.IGNORECASE)

_uses_libtpu = False


def set_defaults() -> None:
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    # TensorFlow leaves oneDNN off on some CPUs where it is much faster.
    os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")
    if not _uses_libtpu:  # Once loaded, libtpu takes the chips and asks the metadata host.
        os.environ.setdefault("TPU_LOAD_LIBRARY", "0")
    # Shuffling reads small pieces of many files, and each would otherwise fetch 64 MB from gs://.
    os.environ.setdefault("GCS_READ_CACHE_BLOCK_SIZE_MB", "1")
    # A GPU's shards wait in pinned memory to be saved, of which XLA would allow only 64 GB.
    memory_gb = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") >> 30
    os.environ.setdefault("XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB", str(max(memory_gb, 64)))


def allow_libtpu() -> None:
    """Removes TPU_LOAD_LIBRARY=0. Setting it to 1 would skip the lock on a chip that is in use."""
    global _uses_libtpu
    _uses_libtpu = True
    if os.environ.get("TPU_LOAD_LIBRARY") == "0":
        del os.environ["TPU_LOAD_LIBRARY"]


def set_verbosity(verbosity: int) -> None:
    """Sets TensorFlow's log level from absl's scale, on which 0 is information and 1 debugging."""
    os.environ["TF_CPP_MIN_LOG_LEVEL"] = str(min(max(-verbosity, 0), 3))
    if verbosity > 1:
        os.environ["TF_CPP_MAX_VLOG_LEVEL"] = str(verbosity - 1)


def usable_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def onednn_has_bfloat16() -> bool:
    """Tells whether the CPU has bfloat16 instructions, and oneDNN has not been kept from them."""
    if _WITHOUT_BFLOAT16.fullmatch(os.environ.get("ONEDNN_MAX_CPU_ISA", "")):
        return False
    return _CPU_INFO.exists() and "avx512_bf16" in _CPU_INFO.read_text().split()


def cache_directory() -> pathlib.Path:
    cache = pathlib.Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
    return cache.absolute() / "pegasus-trainer"


def is_installed(module: str) -> bool:
    """Looks for a module without importing it."""
    try:
        return importlib.util.find_spec(module) is not None
    except ImportError:
        return False


def require_extra(module: str, extra: str, purpose: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UserError(
            f"{purpose} needs {module.partition('.')[0]} ({error}). Install the extra, in a "
            f"clone of pegasus-trainer: pip install '.[{extra}]'"
        ) from None


@contextlib.contextmanager
def importing(library: str) -> Iterator[None]:
    """Reports a library that is installed and fails at import, as beside too new a NumPy."""
    try:
        yield
    except Exception as error:
        raise UserError(
            f"{library} cannot be imported ({in_brief(error)}). Its version may not suit another "
            "package's, such as NumPy's. In a clone of pegasus-trainer, run `pip install .` with "
            "your extras again, or `pip install -r requirements.txt` for versions that are tested."
        ) from error


def has_jax() -> bool:
    return all(map(is_installed, ("jax", "orbax")))


def require_jax(purpose: str) -> None:
    if not has_jax():
        raise UserError(
            f"{purpose} needs JAX and Orbax, which are not both installed. {JAX_ADVICE}"
        )


def has_tensorflow() -> bool:
    return is_installed("tensorflow")
