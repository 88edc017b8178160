"""What an architecture provides to be converted to and from other libraries."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Protocol

import numpy as np

from pegasus.errors import UserError
from pegasus.params.fields import Value
from pegasus.params.schema import Params


class StoredTensor(NamedTuple):
    """A weight in a file, in PyTorch's layout. It is read only when it is needed."""

    shape: tuple[int, ...]
    read: Callable[[], np.ndarray]


Tensors = Mapping[str, StoredTensor]
ReadWeight = Callable[[str], np.ndarray]
# transformers' names for ours. The first of each is the one that is written.
ACTIVATIONS = {
    "relu": ("relu",),
    "gelu": ("gelu",),
    "gelu_tanh": ("gelu_new", "gelu_pytorch_tanh", "gelu_fast"),
    "silu": ("silu", "swish"),
}


class Unsupported(UserError):
    """A model has something that we lack. The message completes "The model has ..."."""


class Converter(Protocol):
    """The convert.py in an architecture's folder."""

    MODEL_TYPE: str  # transformers'.
    MODEL_NAME: str  # Ours.

    def architecture(self, config: Mapping[str, Any], tensors: Tensors) -> dict[str, Value]:
        """Returns the params that compute what transformers does with these files."""

    def names(self, params: Params) -> dict[str, str]:
        """Maps our name of each weight to theirs. Their kernels are ours transposed."""

    def imported(
        self, name: str, value: np.ndarray, params: Params, config: Mapping[str, Any]
    ) -> np.ndarray:
        """Returns our value of a weight that has been renamed and transposed already."""

    def config(self, params: Params, num_ids: int) -> dict[str, Any]:
        """Returns config.json. It sets every field, since their defaults differ from ours."""

    def exported(self, params: Params, tensors: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        """Takes weights under their `names`, and returns all that the file is to hold."""

    def ctranslate2_options(self, params: Params) -> dict[str, Any]:
        """Returns this architecture's keywords for CTranslate2's `TransformerSpec.from_config`."""

    def fill_ctranslate2(self, spec: Any, params: Params, weight: ReadWeight) -> None:
        """Sets all but the embeddings, norms and dense layers, which every architecture shares."""


def our_activation(theirs: str) -> str:
    for ours, names in ACTIVATIONS.items():
        if theirs in names:
            return ours
    raise Unsupported(f"the activation {theirs!r:.40}")


def tensors_differ(tensors: Tensors, name: str, other: str) -> bool:
    """Tells whether a weight that might be tied to another is stored with other values."""
    return name in tensors and not np.array_equal(tensors[name].read(), tensors[other].read())
