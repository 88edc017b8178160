"""What each reader of weights returns."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np


class StoredTensor(NamedTuple):
    """In PyTorch's layout. Nothing is read until it is asked for."""

    shape: tuple[int, ...]
    read: Callable[[], np.ndarray]
