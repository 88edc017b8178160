"""The JAX engine. Its modules take `jax` from `library`."""

from pegasus import extras
from pegasus.errors import UserError


def is_installed() -> bool:
    return all(map(extras.is_installed, ("jax", "orbax")))


def require(purpose: str) -> None:
    if not is_installed():
        raise UserError(
            f"{purpose} needs JAX and Orbax, which are not both installed. In a clone of "
            "pegasus-trainer, run `pip install '.[jax]'`, or '.[jax-cuda]' for a GPU or "
            "'.[jax-tpu]' for a TPU."
        )
