"""The JAX engine. Other modules take `jax` from here, where it is set up and quiet."""

import contextlib
import os

from pegasus import environment

__all__ = ["jax", "jnp", "keep_programs", "use_platform"]

environment.set_defaults()

with environment.importing("JAX"):
    import jax  # noqa: TID251
    import jax.numpy as jnp  # noqa: TID251

_MOST_CACHE_BYTES = 4 * 2**30
# What the environment or the calling program had chosen, which is left as it is. A TPU in it is no
# choice: importing JAX puts it there on every TPU VM, and only --use_tpu lets libtpu load.
_CALLERS_PLATFORMS = jax.config.jax_platforms


def use_platform(platform: str, cpu_devices: int = 1) -> None:
    """Keeps JAX off every other accelerator. It has no effect once JAX has started."""
    if not _CALLERS_PLATFORMS or "tpu" in _CALLERS_PLATFORMS:
        jax.config.update("jax_platforms", "cpu" if platform == "cpu" else f"{platform},cpu")
    if cpu_devices > 1:
        with contextlib.suppress(RuntimeError):
            jax.config.update("jax_num_cpu_devices", cpu_devices)


def keep_programs() -> None:
    """Turns JAX's persistent cache on, unless the user has set one up."""
    if jax.config.jax_compilation_cache_dir is not None:
        return
    directory = environment.cache_directory() / "jax"
    with contextlib.suppress(OSError):  # A run does not need its home to be writable.
        directory.mkdir(parents=True, exist_ok=True)
    if os.access(directory, os.W_OK):
        jax.config.update("jax_compilation_cache_dir", str(directory))
        if jax.config.jax_compilation_cache_max_size < 0:
            jax.config.update("jax_compilation_cache_max_size", _MOST_CACHE_BYTES)
