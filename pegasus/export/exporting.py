"""Writes one export."""

import logging

from pegasus.checkpoints.trained import TrainedModel
from pegasus.decoding.search import Settings
from pegasus.export import formats
from pegasus.export.destination import Destination
from pegasus.params.schema import ARCHITECTURE, INPUT_FORM, Params

_log = logging.getLogger(__name__)

_LENGTHS = ("max_input_len", "max_target_len", "bucket_decode_len", "task_id")


def export(trained: TrainedModel, name: str, destination: Destination) -> None:
    writer = formats.writer(name)
    writer.check(trained.params, trained.vocabulary)
    record = {
        "format": name,
        "step": trained.step,
        "weights": "averaged" if trained.averaged else "live",
        "params": _of_its_use(trained.params),
    }
    with destination.replacing(record) as directory:
        writer.write(trained, directory, name)
    _log.info("Exported %s to %s, as %s.", trained, destination.path, name)


def _of_its_use(params: Params) -> dict[str, object]:
    """An export is made to be handed on, so it says nothing of the data or of this machine."""
    names = (*ARCHITECTURE, *INPUT_FORM, *_LENGTHS, *Settings.__dataclass_fields__)
    return {name: getattr(params, name) for name in names}
