"""Opens a checkpoint for use rather than for training."""

import dataclasses
import logging
from typing import Any, Self

import numpy as np

from pegasus import files
from pegasus.backend.device import Device
from pegasus.checkpoints import bundles
from pegasus.checkpoints.bundles import Bundle, DamagedCheckpoint
from pegasus.checkpoints.checkpoint_list import step_in_name
from pegasus.checkpoints.origin import Origin
from pegasus.checkpoints.run_directory import RunDirectory
from pegasus.errors import UserError
from pegasus.hub.published import PublishedModel
from pegasus.models.interface import Model, Weights
from pegasus.models.selection import build_model
from pegasus.params import overrides, saved
from pegasus.params.schema import INPUT_FORM, Params
from pegasus.text.vocabulary import Vocabulary

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class TrainedModel:
    params: Params
    vocabulary: Vocabulary
    model: Model
    weights: Weights
    averaged: bool
    place: files.Path | PublishedModel  # A bundle's prefix.
    step: int

    @classmethod
    def open(
        cls,
        place: files.Path | PublishedModel,
        params: Params,
        averaged: bool | None = None,
        device: Device | None = None,
    ) -> Self:
        """Reads every weight now, so the checkpoint may be deleted afterwards.

        Takes the averaged weights if there are any, unless `averaged` says which. They go to the
        `device`, and without one they are NumPy's arrays.
        """
        bundle = place if isinstance(place, PublishedModel) else Bundle(place)
        origin = Origin(home_of(place), bundle, resumes=True)
        params = origin.settle(params)
        params.validate()
        vocabulary = origin.vocabulary(params)
        assert vocabulary  # There is always one, or an error, where there is a checkpoint.
        model = build_model(params, vocabulary.num_ids)
        specs = model.weight_specs()
        origin.check(params, specs)
        _warn_of_other_inputs(params, origin.run.saved_params() or origin.saved_params)
        has_average = all(name + bundles.AVERAGE in bundle.shapes for name in specs)
        if averaged and not has_average:
            raise UserError(
                f"{bundle} has no averaged weights. Remove --averaged, or train with "
                "weight_averaging_decay above 0."
            )
        suffix = bundles.AVERAGE if has_average and averaged is not False else ""
        put = device.put if device else np.asarray
        weights = {name: put(_weight(bundle, name + suffix)) for name in specs}
        step = step_in_name(origin.prefix) if origin.prefix else None
        if step is None:
            step = origin.counter(bundles.STEP)
        return cls(params, vocabulary, model, weights, bool(suffix), place, step)

    @property
    def run(self) -> RunDirectory:
        return home_of(self.place)

    def __str__(self) -> str:
        return f"{self.place}{' (averaged weights)' if self.averaged else ''}"


def home_of(place: files.Path | PublishedModel) -> RunDirectory:
    return (
        RunDirectory.nowhere() if isinstance(place, PublishedModel) else RunDirectory(place.parent)
    )


def saved_params(run: RunDirectory) -> Params:
    values = run.saved_params()
    if values is None:
        raise UserError(
            f"{run.path} has no run.json to take params from. Pass the --params and "
            "--param_overrides that it was trained with."
        )
    try:
        params = saved.restored(values)
    except UserError as error:
        raise UserError(f"{run.path / 'run.json'}: {error}") from None
    # Or removing dev_pattern would have trained-on rows scored as held out.
    params.dev_share = params.held_out_share
    if run.vocabulary_file.exists():
        params.vocab_filename = ""  # The file that it was copied from may be long gone.
    return params


def _weight(bundle: bundles.Checkpoint, name: str) -> np.ndarray:
    if name not in bundle.shapes:
        raise UserError(f"{bundle} lacks the weight {name}. Use a whole PEGASUS checkpoint.")
    value = bundle.read(name).astype(np.float32, copy=False)
    if not np.isfinite(value).all():
        raise DamagedCheckpoint(
            f"The checkpoint {bundle} is damaged: {name} is not finite. Use an earlier one."
        )
    return value


def _warn_of_other_inputs(params: Params, before: dict[str, Any]) -> None:
    for name in INPUT_FORM:
        value = getattr(params, name)
        if before.get(name, value) != value:
            spelled = map(overrides.spell, (before[name], value))
            _log.warning("The model was trained with %s=%s, not %s.", name, *spelled)
