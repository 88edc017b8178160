"""Reads what torch.save wrote, in its zip form or the older one, and runs nothing of it.

A pickle can only call what `find_class` gives it. Here that is a dict, and functions that take
note of where a tensor lies.
"""

import collections
import functools
import pathlib
import pickle
import zipfile
from collections.abc import Callable
from typing import IO, Any, NamedTuple

import ml_dtypes
import numpy as np

from pegasus.errors import UserError
from pegasus.hub.stored_tensor import StoredTensor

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


def tensors(path: pathlib.Path) -> dict[str, StoredTensor]:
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
    """Five pickles, and then each storage after its count."""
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
