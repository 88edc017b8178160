"""The first values of weights."""

import math

import numpy as np

from pegasus.models.interface import Initializer


def normal(deviation: float) -> Initializer:
    return lambda rng, shape: rng.standard_normal(shape, np.float32) * deviation


def glorot(rng: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
    return (2 * rng.random(shape, np.float32) - 1) * math.sqrt(6 / sum(shape))


def ones(_: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
    return np.ones(shape, np.float32)


def zeros(_: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
    return np.zeros(shape, np.float32)
