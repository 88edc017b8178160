"""Writes one export."""

import logging

from pegasus.checkpoints.trained import TrainedModel
from pegasus.export import formats
from pegasus.export.destination import Destination
from pegasus.hub import generation, published
from pegasus.params.schema import ARCHITECTURE, Params

_log = logging.getLogger(__name__)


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
    names = (*ARCHITECTURE, *published.RECORDED, *generation.PARAMS)
    return {name: getattr(params, name) for name in names}
