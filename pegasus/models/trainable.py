"""Which weights train: all of them, those that `freeze` leaves, or LoRA's (Hu et al., 2021).

LoRA keeps a dense layer's kernel fixed, and adds the product of two thin matrices to it.
The rows of the tokens that a run adds always train, since they start random.
"""

import dataclasses
import difflib
import fnmatch
import itertools
import math
from collections.abc import Collection, Iterable, Mapping
from typing import Self

import numpy as np

from pegasus.backend import ops
from pegasus.backend.ops import Tensor
from pegasus.errors import UserError
from pegasus.models import layers
from pegasus.models.interface import Axis, Model, WeightSpec
from pegasus.params.schema import Params

# The last parts of the names of a dense layer's weights: [in, out], [in, rank] and [rank, out].
KERNEL, LORA_A, LORA_B = "/kernel", "/lora_a", "/lora_b"
# After a frozen matrix's name: what trains in place of its last rows.
NEW_ROWS = "/new_rows"
_ALSO_MEANT = {"embeddings": ("positions", "global_embeddings")}


@dataclasses.dataclass(frozen=True)
class TrainableSet:
    trained: dict[str, WeightSpec]  # With LoRA, none of these is a weight of the model's own.
    frozen: dict[str, WeightSpec]

    @classmethod
    def choose(
        cls,
        specs: dict[str, WeightSpec],
        params: Params,
        new_rows: Mapping[str, tuple[int, ...]] | None = None,
    ) -> Self:
        """`new_rows` has the shape of what added tokens have put at the end of each matrix."""
        named = _matching(params, "freeze", specs)
        trained = {name: spec for name, spec in specs.items() if name not in named}
        if params.lora_rank:
            kernels = [n for n, spec in specs.items() if n.endswith(KERNEL) and len(spec.axes) == 2]
            targets = _matching(params, "lora_targets", kernels) or set(kernels)
            rank, adapted = Axis(params.lora_rank, "lora_rank"), trained.keys() & targets
            trained = {}
            for name in filter(adapted.__contains__, kernels):
                (rows, columns), (a, b) = specs[name].axes, lora_names(name)
                # The product starts as zero, so the first step sees the model as it was.
                trained[a] = WeightSpec((rows, rank), _uniform_init)
                trained[b] = WeightSpec((rank, columns), layers.zeros_init)
        for name, shape in (new_rows or {}).items():
            if name not in trained:
                axes = tuple(Axis(size, "add_tokens") for size in shape)
                trained[name + NEW_ROWS] = WeightSpec(axes, specs[name].initializer)
        if not trained:
            raise UserError(
                "Nothing is left to train. Name less in freeze"
                + ", or more in lora_targets" * bool(params.lora_rank)
                + "."
            )
        return cls(trained, {name: spec for name, spec in specs.items() if name not in trained})

    @property
    def kernels_with_lora(self) -> list[str]:
        return [name for name in self.frozen if lora_names(name)[0] in self.trained]

    @property
    def with_new_rows(self) -> list[str]:
        return [name for name in self.frozen if name + NEW_ROWS in self.trained]


def lora_names(kernel: str) -> tuple[str, str]:
    scope = kernel.removesuffix(KERNEL)
    return scope + LORA_A, scope + LORA_B


def most_new_rows(model: Model, params: Params) -> dict[str, tuple[int, ...]]:
    """Returns the `new_rows` of a run whose checkpoint has none of its added tokens."""
    shapes = {name: spec.shape for name, spec in model.weight_specs().items()}
    return {
        name: (len(params.added_tokens), shape[1])
        for name, shape in shapes.items()
        if params.added_tokens and len(shape) == 2 and shape[0] == model.num_ids
    }


def last_rows(shape: tuple[int, ...]) -> tuple[slice, ...]:
    """Indexes the end of a matrix, where new rows of this shape belong."""
    return tuple(slice(-size, None) for size in shape)


def with_rows(matrix: Tensor, rows: Tensor) -> Tensor:
    """Replaces the last rows, or the last columns if the matrix has a column for each id."""
    if matrix.shape[0] != rows.shape[0]:
        return ops.concatenate([matrix[: -rows.shape[0]], rows], 0)
    return ops.concatenate([matrix[:, : -rows.shape[1]], rows], 1)


def count(specs: Iterable[WeightSpec]) -> int:
    return sum(math.prod(spec.shape) for spec in specs)


def _uniform_init(rng: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
    """Has the range that PEFT's has, so that a rate or a lora_alpha means the same in both."""
    return (2 * rng.random(shape, np.float32) - 1) / math.sqrt(shape[0])


def _matching(params: Params, param: str, names: Collection[str]) -> set[str]:
    """A pattern matches whole parts of a name, so layer_1 does not match layer_10."""
    found: set[str] = set()
    for pattern in getattr(params, param).replace(",", " ").split():
        globs = [f"*/{each.strip('/')}/*" for each in (pattern, *_ALSO_MEANT.get(pattern, ()))]
        own = {name for name in names for glob in globs if fnmatch.fnmatchcase(f"/{name}/", glob)}
        if not own:
            kind = "weight" if param == "freeze" else "dense layer"
            raise UserError(
                f"{param} has {pattern!r:.80}, which matches no {kind}. The nearest names are "
                f"{', '.join(_nearest(pattern, names))}. Correct it, or remove it."
            )
        found |= own
    return found


def _nearest(pattern: str, names: Iterable[str]) -> list[str]:
    known = {
        "/".join(parts[start:end])
        for parts in (name.split("/") for name in names)
        for start, end in itertools.combinations(range(len(parts) + 1), 2)
    }
    return difflib.get_close_matches(pattern[:200], sorted(known), n=4, cutoff=0)
