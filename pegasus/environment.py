"""The process's surroundings: its cores, its cache, and what the engines read at import."""

import os
import pathlib


def set_defaults() -> None:
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    # TensorFlow leaves oneDNN off on some CPUs where it is much faster.
    os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")
    # Once loaded, libtpu takes the chips and asks the metadata host. --use_tpu has set this to 1.
    os.environ.setdefault("TPU_LOAD_LIBRARY", "0")
    # Shuffling reads small pieces of many files, and each would otherwise fetch 64 MB from gs://.
    os.environ.setdefault("GCS_READ_CACHE_BLOCK_SIZE_MB", "1")


def set_verbosity(verbosity: int) -> None:
    """Sets TensorFlow's log level from absl's scale, on which 0 is information and 1 debugging."""
    os.environ["TF_CPP_MIN_LOG_LEVEL"] = str(min(max(-verbosity, 0), 3))
    if verbosity > 1:
        os.environ["TF_CPP_MAX_VLOG_LEVEL"] = str(verbosity - 1)


def usable_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def cache_directory() -> pathlib.Path:
    cache = pathlib.Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
    return cache.absolute() / "pegasus-trainer"
