"""The export formats, and the library that each needs. Importing this imports none of them."""

import importlib
from typing import TYPE_CHECKING, NamedTuple, Protocol, cast

from pegasus import environment, quiet_tensorflow
from pegasus.errors import UserError, suggest

if TYPE_CHECKING:
    import pathlib

    from pegasus.checkpoints.trained import TrainedModel
    from pegasus.params.schema import Params
    from pegasus.text.vocabulary import Vocabulary


class Writer(Protocol):
    """What the module of each format provides."""

    def check(self, params: "Params", vocabulary: "Vocabulary") -> None:
        """Refuses a model that the format cannot hold."""

    def write(self, trained: "TrainedModel", directory: "pathlib.Path", name: str) -> None:
        """Fills an empty local directory. `name` is the format's."""


class _Format(NamedTuple):
    module: str
    library: str
    extra: str


_CTRANSLATE2 = _Format("ctranslate2", "ctranslate2", "ctranslate2")
_FORMATS = {
    "huggingface": _Format("huggingface", "safetensors", "hub"),
    "peft": _Format("peft", "safetensors", "hub"),
    "saved_model": _Format("saved_model", "tensorflow_text", "saved-model"),
    "ctranslate2": _CTRANSLATE2,
    "ctranslate2_int8": _CTRANSLATE2,
}
FORMATS = tuple(_FORMATS)


def check_format(name: str) -> None:
    if name not in FORMATS:
        raise UserError(f'There is no export format "{name}". {suggest(name, FORMATS)}')


def load_writer(name: str) -> Writer:
    module, library, extra = _FORMATS[name]
    if module == "saved_model":
        quiet_tensorflow.load(f"The format {name}")
    environment.require_extra(library, extra, f"The format {name}")
    return cast(Writer, importlib.import_module(f"{__package__}.{module}"))
