"""Data sets that users register."""

import re
import weakref
from collections.abc import Iterator

from pegasus.data import index
from pegasus.data.blocks import DataFile
from pegasus.data.records import Document, TextPair
from pegasus.data.selection import Selection
from pegasus.data.spool import Spool
from pegasus.errors import UserError
from pegasus.params import extensions
from pegasus.params.pretrain_params import PretrainParams
from pegasus.params.schema import Params

# So that the held-out examples need no second pass while the others are open.
_open_files: weakref.WeakValueDictionary[str, DataFile] = weakref.WeakValueDictionary()


def data_file(name: str, rest: str, params: Params, selection: Selection) -> DataFile:
    own = {key: value for key, value in params.values().items() if key.startswith(f"{name}.")}
    key = repr((extensions.DATASETS.find(name), rest, own, type(params), selection))
    file = _open_files.get(key) or Spool().add(
        f"{name}:{rest}", _rows(name, rest, params), selection, index.Skipped()
    )
    _open_files[key] = file
    return file


def _rows(name: str, rest: str, params: Params) -> Iterator[TextPair]:
    generate, what = extensions.DATASETS.find(name).given(params.values()), f'The data set "{name}"'
    with extensions.blamed(what):
        for number, pair in enumerate(generate(rest), 1):
            if isinstance(params, PretrainParams) and _is_text(pair):
                yield Document(pair)
                continue
            if not isinstance(pair, tuple | list) or [_is_text(t) for t in pair] != [True] * 2:
                raise UserError(
                    f"{what} gave {pair!r:.80} as example {number}. Yield (input, target) strings."
                )
            yield TextPair(*pair)


def _is_text(value: object) -> bool:
    return isinstance(value, str) and not re.search("[\ud800-\udfff]", value)
