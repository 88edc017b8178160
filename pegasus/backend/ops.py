"""The tensor functions that models, losses, optimizers and the search are written against.

Each engine has a module with these names, and `ops.NAME` is that of the engine that is tracing or
running the caller. Outside any engine's work it is TensorFlow's. Tensors also have Python's
operators, slicing, `ndim`, `dtype` and `shape`.

As in NumPy, with a dtype given by name:
    arange, argmax, asarray, broadcast_to, clip, concatenate, cos, einsum, exp, expm1, full,
    isfinite, log, max, maximum, mean, min, minimum, ones_like, pad, reshape, sin, sort, sqrt,
    square, stack, sum, tanh, all, bitwise_xor, take, tile, transpose, where, zeros, zeros_like
As in every framework, along the last axis where that matters:
    cast, gelu, log_softmax, logsumexp, relu, rsqrt, sigmoid, softmax, top_k

The others are described in tensorflow/ops.py.
"""

import contextlib
import contextvars
import importlib
from collections.abc import Iterator
from typing import Any, NamedTuple, TypeAlias

Tensor: TypeAlias = Any  # A tf.Tensor or a jax.Array.
DType: TypeAlias = Any  # A name such as "float32", or what `as_dtype` makes of one.

_ENGINE = contextvars.ContextVar("engine", default="tensorflow")


class Spec(NamedTuple):
    """Describes an argument of a function that is to be compiled."""

    shape: tuple[int | None, ...]  # None is a size that varies from call to call.
    dtype: str = "float32"


@contextlib.contextmanager
def using(engine: str) -> Iterator[None]:
    """Makes `ops` forward to this engine, in the calling thread. It also works as a decorator."""
    token = _ENGINE.set(engine)
    try:
        yield
    finally:
        _ENGINE.reset(token)


def __getattr__(name: str) -> Any:
    if name.startswith("_"):  # Tools that inspect modules must not import an engine.
        raise AttributeError(name)
    return getattr(importlib.import_module(f"pegasus.backend.{_ENGINE.get()}.ops"), name)
