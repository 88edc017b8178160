"""What an architecture provides: a `Model` to compute with, and a `Converter` for exports."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Protocol, Self

import numpy as np

from pegasus.backend import ops
from pegasus.backend.ops import DType, Spec, Tensor
from pegasus.errors import UserError
from pegasus.models.dropout import Dropout
from pegasus.params.fields import Value
from pegasus.params.schema import Params

Weights = Mapping[str, Tensor]
Initializer = Callable[[np.random.Generator, tuple[int, ...]], np.ndarray]


class Rows(NamedTuple):
    """One side of a micro-batch: int32 tensors [rows, width] that hold several examples a row.

    An example's input and target lie in the same row and share a segment number. If it has
    several targets, they all do, and the positions start again with each.
    """

    ids: Tensor
    segments: Tensor  # From 1, unique in the micro-batch; 0 is padding.
    positions: Tensor  # From 0 in each example.


def target_numbers(targets: Rows) -> Tensor:
    """Numbers the targets of each row from 1. Padding has 0."""
    is_real = ops.cast(targets.segments > 0, "int32")
    is_first = ops.where(targets.positions > 0, 0, is_real)
    return (ops.exclusive_cumsum(is_first) + is_first) * is_real


class Cache(NamedTuple):
    """Keys and values for the decoder to attend to, which the M beams of an input share."""

    projections: list[Tensor]  # Each layer's keys, then its values: [inputs, heads, slots, d].
    visible: Tensor  # bool [inputs, M or 1, slots]


class Axis(NamedTuple):
    """One dimension of a weight, and the param that a user changes to resize it."""

    size: int
    param: str


class ModelAxis(Axis):
    """An axis that --model_shards splits: the heads, the feed-forward width or the vocabulary."""


class WeightSpec(NamedTuple):
    axes: tuple[Axis, ...]
    initializer: Initializer

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(axis.size for axis in self.axes)

    @property
    def model_axis(self) -> int | None:
        return next((at for at, axis in enumerate(self.axes) if isinstance(axis, ModelAxis)), None)


class Model(Protocol):
    """An architecture, as pure functions. Activations are [rows * width, features]."""

    @property
    def num_ids(self) -> int: ...

    def for_training(self, dtype: DType, remat: bool) -> Self:
        """Returns the model with matrix products in `dtype`, and its layers perhaps recomputed.

        Decoding in 16 bits uses it too. Weights, states and logits stay float32.
        """

    def weight_specs(self) -> dict[str, WeightSpec]:
        """Describes each weight under its name in a checkpoint."""

    def encode(self, weights: Weights, inputs: Rows, dropout: Dropout) -> Tensor:
        """Returns the memory that the decoder attends to."""

    def decode(
        self, weights: Weights, memory: Tensor, inputs: Rows, targets: Rows, dropout: Dropout
    ) -> Tensor:
        """Returns, for each target slot, the state that predicts its id from the earlier ones."""

    def project_memory(self, weights: Weights, memory: Tensor, inputs: Rows) -> list[Tensor]:
        """Returns the `Cache.projections` of the memory of inputs that lie one to a row."""

    def decode_next(
        self,
        weights: Weights,
        memory: Cache,
        past: Cache,
        previous_ids_BxM: Tensor,
        position: Tensor,
    ) -> tuple[Tensor, list[Tensor]]:
        """Does what `decode` does for one position of each beam.

        Returns the states, and the past's projections with beam m's in slot position * M + m.
        """

    def logits(self, weights: Weights, states: Tensor) -> Tensor:
        """Projects decoder states onto the vocabulary."""

    def logits_weights(self) -> list[str]:
        """Names the weights that `logits` reads."""

    def forward_flops(self, input_lengths: np.ndarray, target_lengths: np.ndarray) -> float:
        """Counts the matrix products of one pass over examples of these lengths, unpadded."""


def weight_signature(model: Model) -> dict[str, Spec]:
    return {name: Spec(spec.shape) for name, spec in model.weight_specs().items()}


class StoredTensor(NamedTuple):
    """A weight in a file, in PyTorch's layout. It is read only when it is needed."""

    shape: tuple[int, ...]
    read: Callable[[], np.ndarray]


Tensors = Mapping[str, StoredTensor]
ReadWeight = Callable[[str], np.ndarray]
SHARED_TABLES = (
    "shared.weight",
    "encoder.embed_tokens.weight",
    "decoder.embed_tokens.weight",
    "lm_head.weight",
)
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

    # Each model_type of transformers' that it reads, with the values that a config may leave out.
    DEFAULTS: dict[str, dict[str, Any]]
    MODULE_PREFIX: str  # What their class with a head puts before the `names`, but the head's.
    # Their names of the embedding, of any copies of it, and last of the head.
    TABLES: tuple[str, ...]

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
        """Returns this architecture's keywords for the spec's `from_config`, or refuses it."""

    def fill_ctranslate2(self, spec: Any, params: Params, weight: ReadWeight) -> None:
        """Sets all but the embeddings, norms and dense layers, which every architecture shares."""


def our_activation(theirs: str) -> str:
    for ours, names in ACTIVATIONS.items():
        if theirs in names:
            return ours
    raise Unsupported(f"the activation {theirs!r:.40}")


def tensors_differ(tensors: Tensors, name: str, other: str) -> bool:
    """Tells whether a weight that might be tied to another is stored with other values."""
    if tensors.get(name, tensors[other]) is tensors[other]:
        return False
    return not np.array_equal(tensors[name].read(), tensors[other].read())
