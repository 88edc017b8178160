"""Rotary positions (Su et al., 2021), and the scalings that stretch them over a longer context.

Shapes in names: N tokens, D features, H heads, d features of a head.
"""

import json
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Self

import numpy as np

from pegasus.backend import ops
from pegasus.backend.ops import DType, Tensor
from pegasus.errors import UserError

_CONTEXT = "original_max_position_embeddings"
# The settings of each rope_type of transformers' that is computed here.
_SETTINGS = {
    "linear": {"factor"},
    "llama3": {"factor", _CONTEXT, "low_freq_factor", "high_freq_factor"},
    "yarn": {"factor", _CONTEXT, "beta_slow", "beta_fast", "attention_factor", "truncate"},
}


class Frequencies(NamedTuple):
    """The angle by which each pair of a head's features turns from one position to the next."""

    angles: np.ndarray
    gain: float = 1.0  # Multiplies the queries and the keys.

    @classmethod
    def of(cls, head_width: int, theta: float, rope_scaling: str) -> Self:
        """`rope_scaling` is empty, or JSON with the names that transformers has."""
        angles = theta ** -(np.arange(0, head_width, 2) / head_width)
        if not rope_scaling:
            return cls(angles)
        try:
            settings = dict(json.loads(rope_scaling))
            kind, factor = settings.pop("rope_type"), float(settings["factor"])
            if not (settings.keys() <= _SETTINGS[kind] and factor >= 1):
                raise ValueError
            kept = _kept_share(kind, settings, angles, theta)
            gain = settings.get("attention_factor", 1 + 0.1 * math.log(factor) * (kind == "yarn"))
            return cls(angles * (kept + (1 - kept) / factor), float(gain))
        except (ArithmeticError, LookupError, TypeError, ValueError):
            forms = (f"{kind} ({', '.join(sorted(own))})" for kind, own in _SETTINGS.items())
            raise UserError(
                f"rope_scaling={rope_scaling:.200} is not supported. It must be JSON with one of "
                f"these rope_types and its settings: {'; '.join(forms)}."
            ) from None


def _kept_share(kind: str, settings: Mapping[str, Any], angles: np.ndarray, theta: float) -> Any:
    """Pairs that turn often within the original context keep their speed. The others slow down."""
    if kind == "linear":
        return 0.0
    turns = settings[_CONTEXT] * angles / (2 * math.pi)
    if kind == "llama3":
        few, many = settings["low_freq_factor"], settings["high_freq_factor"]
        return np.clip((turns - few) * (1 / (many - few)), 0, 1)
    # YaRN's ramp is straight in the pair's number, and not in its turns (Peng et al., 2023).
    bounds = settings.get("beta_fast", 32), settings.get("beta_slow", 1)
    first, last = (len(angles) * math.log(turns[0] / bound, theta) for bound in bounds)
    if settings.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * len(angles) - 1)
    return 1 - np.clip((np.arange(len(angles)) - first) / (last - first or 1e-3), 0, 1)


class Rotation(NamedTuple):
    """Feature i of a head forms a pair with feature i + d / 2."""

    cosines_Nx1xd: Tensor
    sines_Nx1xd: Tensor  # Those of the first half are negated.

    @classmethod
    def at(cls, positions_N: Tensor, frequencies: Frequencies, dtype: DType) -> Self:
        speeds = np.concatenate([-frequencies.angles, frequencies.angles]).astype(np.float32)
        angles_Nx1xd = ops.cast(positions_N, "float32")[:, None, None] * speeds
        return cls(
            *(ops.cast(f(angles_Nx1xd) * frequencies.gain, dtype) for f in (ops.cos, ops.sin))
        )


def rotated(x_NxD: Tensor, rotation: Rotation) -> Tensor:
    width, depth = x_NxD.shape[1], rotation.sines_Nx1xd.shape[2]

    def turned(x_NxD: Tensor, cosines: Tensor, sines: Tensor) -> Tensor:
        x_NxHxd = ops.reshape(x_NxD, [-1, width // depth, depth])
        halves = x_NxHxd[..., depth // 2 :], x_NxHxd[..., : depth // 2]
        return ops.reshape(x_NxHxd * cosines + ops.concatenate(halves, 2) * sines, [-1, width])

    # The gradient is the opposite turn. The automatic one would pad each half with zeros.
    @ops.custom_gradient
    def turn(x: Tensor, cosines: Tensor, sines: Tensor) -> tuple[Tensor, Callable[..., object]]:
        return turned(x, cosines, sines), lambda dy: (turned(dy, cosines, -sines), None, None)

    return turn(x_NxD, *rotation)
