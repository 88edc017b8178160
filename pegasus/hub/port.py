"""What it takes to carry one architecture to and from transformers."""

from collections.abc import Mapping
from typing import Any, Protocol

import numpy as np

from pegasus.errors import UserError
from pegasus.hub.stored_tensor import StoredTensor
from pegasus.params.fields import Value
from pegasus.params.schema import Params

Tensors = Mapping[str, StoredTensor]
# transformers' names for ours. The first of each is the one that is written.
ACTIVATIONS = {
    "relu": ("relu",),
    "gelu": ("gelu",),
    "gelu_tanh": ("gelu_new", "gelu_pytorch_tanh", "gelu_fast"),
    "silu": ("silu", "swish"),
}


class Unsupported(UserError):
    """Its message says what the model has, and follows its name."""


class Port(Protocol):
    MODEL_TYPE: str  # transformers'.
    MODEL_NAME: str  # Ours.

    def architecture(self, config: Mapping[str, Any], tensors: Tensors) -> dict[str, Value]:
        """Returns the params that compute what transformers does with these files."""

    def names(self, params: Params) -> dict[str, str]:
        """From our name of each weight to theirs. Their kernels are ours transposed."""

    def imported(
        self, name: str, value: np.ndarray, params: Params, config: Mapping[str, Any]
    ) -> np.ndarray:
        """Makes the changes that are not a name or a transposition."""

    def config(self, params: Params, num_ids: int) -> dict[str, Any]:
        """Has every field, since their defaults are not ours."""

    def exported(self, params: Params, tensors: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        """Takes weights under their `names`, and returns all that the file is to hold."""


def activation_called(theirs: str) -> str:
    for ours, names in ACTIVATIONS.items():
        if theirs in names:
            return ours
    raise Unsupported(f"the activation {theirs!r:.40}")


def differ(tensors: Tensors, name: str, other: str) -> bool:
    """A file may hold a tied weight under both of its names."""
    return name in tensors and not np.array_equal(tensors[name].read(), tensors[other].read())
