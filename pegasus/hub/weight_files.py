"""Finds a repository's weights, in whichever format and however many files."""

import functools
import pathlib
from collections.abc import Callable

import ml_dtypes  # noqa: F401  Teaches NumPy bfloat16.
import numpy as np

from pegasus import extras
from pegasus.errors import UserError
from pegasus.hub import keras_file, torch_file
from pegasus.hub.repository import Repository
from pegasus.hub.stored_tensor import StoredTensor

SAFETENSORS = "model.safetensors"
_Reader = Callable[[pathlib.Path], dict[str, StoredTensor]]


def open_weights(repository: Repository) -> dict[str, StoredTensor]:
    """Names lose the "model." that only some of transformers' classes give them."""
    readers: dict[str, _Reader] = {
        SAFETENSORS: _safetensors,
        "pytorch_model.bin": torch_file.tensors,
        "tf_model.h5": keras_file.tensors,
    }
    for whole, reader in readers.items():
        if shards := _shards(repository, whole):
            return {
                name.removeprefix("model."): tensor
                for shard in shards
                for name, tensor in _opened(repository, shard, reader).items()
            }
    raise UserError(
        f"{repository.location} has no weights: none of {', '.join(readers)}, nor an index of "
        "their shards. Name a directory that save_pretrained wrote."
    )


def _shards(repository: Repository, whole: str) -> list[str]:
    if whole in repository.names:
        return [whole]
    with repository.reading(index := f"{whole}.index.json"):
        return sorted(set(repository.json(index).get("weight_map", {}).values()))


def _opened(repository: Repository, shard: str, reader: _Reader) -> dict[str, StoredTensor]:
    def read(tensor: StoredTensor) -> np.ndarray:
        with repository.reading(shard):
            value = tensor.read()
            if value.dtype.kind in "iub":
                raise UserError(f"{repository.location} is quantized. Name the unquantized model.")
            return value.astype(np.float32, copy=False)

    with repository.reading(shard):
        found = reader(repository.fetch(shard)).items()
        return {name: t._replace(read=functools.partial(read, t)) for name, t in found}


def _safetensors(path: pathlib.Path) -> dict[str, StoredTensor]:
    safe_open = extras.require("safetensors", "hub", f"Reading {path.name}").safe_open

    def read(name: str) -> np.ndarray:
        # Anew each time, or the mapped file would count as memory beside its copy.
        with safe_open(path, "numpy") as file:
            return np.asarray(file.get_tensor(name))

    with safe_open(path, "numpy") as file:
        shapes = {name: file.get_slice(name).get_shape() for name in file.keys()}  # noqa: SIM118
    return {
        name: StoredTensor(tuple(shape), functools.partial(read, name))
        for name, shape in shapes.items()
    }
