"""Reads a repository's weights from safetensors, PyTorch or Keras files, sharded or not."""

import collections
import functools
import pathlib
import pickle
import re
import zipfile
from collections.abc import Callable
from typing import IO, Any, NamedTuple

import ml_dtypes  # Also teaches NumPy bfloat16, for safetensors.
import numpy as np

from pegasus import environment
from pegasus.checkpoints.hub import Repository
from pegasus.errors import UserError
from pegasus.models.interface import StoredTensor

SAFETENSORS, ADAPTER_SAFETENSORS = "model.safetensors", "adapter_model.safetensors"
_FILES = (SAFETENSORS, "pytorch_model.bin", "tf_model.h5")
_Reader = Callable[[pathlib.Path], dict[str, StoredTensor]]


def open_weights(repository: Repository) -> dict[str, StoredTensor]:
    """Names lose the "model." that only some of transformers' classes give them."""
    readers = dict(zip(_FILES, (_safetensors, _torch_tensors, _keras_tensors), strict=True))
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


def has_weights(repository: Repository) -> bool:
    return any(_shards(repository, whole) for whole in _FILES)


def open_adapter(repository: Repository) -> dict[str, StoredTensor]:
    if ADAPTER_SAFETENSORS not in repository.names and "adapter_model.bin" in repository.names:
        return _opened(repository, "adapter_model.bin", _torch_tensors)
    return _opened(repository, ADAPTER_SAFETENSORS, _safetensors)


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
    safe_open = environment.require_extra("safetensors", "hub", f"Reading {path.name}").safe_open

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


_OLD_FORM_MARK = 0x1950A86A20F9469CFC6C
_COUNT_BYTES = 8
_STORAGE_TYPES = {
    "FloatStorage": np.float32,
    "DoubleStorage": np.float64,
    "HalfStorage": np.float16,
    "BFloat16Storage": ml_dtypes.bfloat16,
    "LongStorage": np.int64,
    "IntStorage": np.int32,
    "BoolStorage": np.bool_,
}


class _View(NamedTuple):
    storage: str
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class _Unpickler(pickle.Unpickler):
    """Reads what torch.save wrote, and runs nothing of it.

    A pickle can call only what `find_class` gives it: here a dict, and functions that note where a
    tensor lies.
    """

    def __init__(self, file: IO[bytes], path: pathlib.Path) -> None:
        super().__init__(file)
        self._path = path
        self.storages: dict[str, tuple[np.dtype[Any], int]] = {}

    def find_class(self, module: str, name: str) -> Any:
        if module == "torch" and name in _STORAGE_TYPES:
            return name
        known = {
            "collections.OrderedDict": lambda *items: collections.OrderedDict(*items),
            "torch._utils._rebuild_tensor_v2": lambda *arguments: _View(*arguments[:4]),
            "torch._utils._rebuild_parameter": lambda view, *_: view,
        }
        if (full_name := f"{module}.{name}") not in known:
            raise UserError(
                f"{self._path} holds more than weights: it asks for {full_name!r:.80}, which was "
                "not run. If you trust it, save it as safetensors with transformers."
            )
        return known[full_name]

    def persistent_load(self, pid: Any) -> str:
        _, kind, key, _, count, *_ = pid
        self.storages[key] = np.dtype(_STORAGE_TYPES[kind]), count
        return str(key)


def _torch_tensors(path: pathlib.Path) -> dict[str, StoredTensor]:
    with path.open("rb") as file:
        is_zip = file.read(2) == b"PK"
    views, read_storage = (_zip_form if is_zip else _old_form)(path)

    def read(view: _View) -> np.ndarray:
        flat = read_storage(view.storage)
        strides = [stride * flat.itemsize for stride in view.strides]
        # Unlike as_strided, this refuses a view that leaves its storage.
        buffer = flat.view(np.uint8).data
        return np.ndarray(view.shape, flat.dtype, buffer, view.offset * flat.itemsize, strides)

    return {
        name: StoredTensor(tuple(view.shape), functools.partial(read, view))
        for name, view in views.items()
        if isinstance(view, _View)
    }


def _zip_form(path: pathlib.Path) -> tuple[dict[str, Any], Callable[[str], np.ndarray]]:
    with zipfile.ZipFile(path) as archive:
        root = archive.namelist()[0].partition("/")[0]
        with archive.open(f"{root}/data.pkl") as file:
            unpickler = _Unpickler(file, path)
            views = unpickler.load()

    def read_storage(key: str) -> np.ndarray:
        with zipfile.ZipFile(path) as archive:
            return np.frombuffer(archive.read(f"{root}/data/{key}"), unpickler.storages[key][0])

    return views, read_storage


def _old_form(path: pathlib.Path) -> tuple[dict[str, Any], Callable[[str], np.ndarray]]:
    """Reads torch's older format: five pickles, and then each storage after its length."""
    with path.open("rb") as file:
        mark, _version, _platform = (_Unpickler(file, path).load() for _ in range(3))
        if mark != _OLD_FORM_MARK:
            raise ValueError("torch.save did not write it")
        unpickler = _Unpickler(file, path)
        views, order = unpickler.load(), _Unpickler(file, path).load()
        starts, end = {}, file.tell()
    for key in order:
        dtype, count = unpickler.storages[key]
        starts[key] = end + _COUNT_BYTES
        end = starts[key] + count * dtype.itemsize
    if end > path.stat().st_size:
        raise ValueError("it is cut short")
    return views, lambda key: np.fromfile(path, *unpickler.storages[key], offset=starts[key])


# The scopes before the last of these differ between releases.
_KERAS_NAME = re.compile(
    r"(?:.*/)?(?:model\.)?((?:encoder|decoder|shared|lm_head)/.+|final_logits_bias):0"
)
_LEAVES = {"kernel": "weight", "embeddings": "weight", "gamma": "weight", "beta": "bias"}


def _keras_tensors(path: pathlib.Path) -> dict[str, StoredTensor]:
    h5py, found = environment.require_extra("h5py", "hub", f"Reading {path.name}"), {}

    def read(key: str, is_kernel: bool) -> np.ndarray:
        with h5py.File(path) as file:
            value = np.asarray(file[key])
        return value.T if is_kernel else value

    def note(key: str, node: Any) -> None:
        if isinstance(node, h5py.Dataset) and (match := _KERAS_NAME.fullmatch(key)):
            if node.external or node.is_virtual:
                raise ValueError(f"{key} points to another file")
            *scopes, leaf = match[1].replace("_._", ".").split("/")
            is_kernel = leaf == "kernel"
            found[".".join([*scopes, _LEAVES.get(leaf, leaf)])] = StoredTensor(
                node.shape[::-1] if is_kernel else node.shape,
                functools.partial(read, key, is_kernel),
            )

    with h5py.File(path) as file:
        file.visititems(note)
    return found
