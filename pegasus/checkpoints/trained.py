"""Opens a model to evaluate it, to summarize with it or to export it."""

import abc
import dataclasses
import logging
from collections.abc import Iterator, Mapping
from typing import Any, Self

import numpy as np

from pegasus import files
from pegasus.backend.checkpoints import AVERAGE
from pegasus.backend.device import Device
from pegasus.checkpoints import store
from pegasus.checkpoints.hub import is_hub_model
from pegasus.checkpoints.hub.model import HubModel
from pegasus.checkpoints.initial import InitialCheckpoint, find_vocabulary, merged_weight
from pegasus.checkpoints.run_directory import RunDirectory, run_of
from pegasus.checkpoints.store import Bundle, DamagedCheckpoint, find_checkpoint, step_in_name
from pegasus.errors import UserError
from pegasus.models.architectures import build_model
from pegasus.models.interface import Model, Weights
from pegasus.models.trainable import LORA_A, NEW_ROWS
from pegasus.params import overrides, resolver, saved
from pegasus.params.schema import CHECKPOINT, INPUT_FORM, Params
from pegasus.text.vocabulary import Vocabulary

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True, eq=False)
class _StoredWeights(Mapping[str, np.ndarray]):
    """Reads a weight whenever it is asked for, and keeps none."""

    checkpoint: store.Checkpoint
    names: list[str]
    suffix: str

    def __getitem__(self, name: str) -> np.ndarray:
        return _weight(self.checkpoint, name, self.suffix)

    def __iter__(self) -> Iterator[str]:
        return iter(self.names)

    def __len__(self) -> int:
        return len(self.names)


class OpenModel(abc.ABC):
    """A model that can summarize: by our search, or as an export that CTranslate2 runs."""

    params: Params
    vocabulary: Vocabulary
    averaged: bool
    place: object  # Where it is stored. For a checkpoint, its prefix.
    step: int

    @abc.abstractmethod
    def with_params(self, params: Params) -> Self:
        """Takes params that differ in nothing that the weights depend on."""

    @abc.abstractmethod
    def checksum(self) -> int: ...

    @property
    def run(self) -> RunDirectory:
        return run_of(self.place)

    def __str__(self) -> str:
        return f"{self.place}{' (averaged weights)' if self.averaged else ''}"


@dataclasses.dataclass(frozen=True)
class TrainedModel(OpenModel):
    params: Params
    vocabulary: Vocabulary
    model: Model
    weights: Weights
    averaged: bool
    place: files.Path | HubModel
    step: int

    @classmethod
    def open(
        cls,
        place: files.Path | HubModel,
        params: Params,
        averaged: bool | None = None,
        device: Device | None = None,
        lazily: bool = False,
    ) -> Self:
        """Reads every weight now, so the checkpoint may be deleted afterwards, unless `lazily`.

        Takes the averaged weights if there are any, unless `averaged` says which. They go to the
        `device`, and without one they are NumPy's arrays.
        """
        bundle = place if isinstance(place, HubModel) else Bundle(place)
        initial, run = InitialCheckpoint(bundle), run_of(place)
        params = resolver.with_run(initial.adopt_architecture(params), initial.saved_params)
        before = run.saved_params() or initial.saved_params
        params = params.fill(
            CHECKPOINT, {name: before[name] for name in INPUT_FORM if name in before}
        )
        params.validate()
        vocabulary = find_vocabulary(params, initial, run)
        assert vocabulary  # There is always one, or an error, where there is a checkpoint.
        initial.check(params, vocabulary, strict=True)
        model = build_model(params, vocabulary.num_ids)
        specs = model.weight_specs()
        _warn_of_other_inputs(params, before)
        frozen = bundle.frozen if isinstance(bundle, Bundle) else set()
        trained = (specs.keys() - frozen) | {
            n for n in bundle.shapes if n.endswith((LORA_A, NEW_ROWS))
        }
        has_average = all(name + AVERAGE in bundle.shapes for name in trained)
        if averaged and not has_average:
            raise UserError(
                f"{bundle} has no averaged weights. Remove --averaged, or train with "
                "weight_averaging_decay above 0."
            )
        suffix = AVERAGE if has_average and averaged is not False else ""
        weights: Weights = _StoredWeights(bundle, list(specs), suffix)
        if device:
            weights = {n: device.put_weight(w, specs[n].model_axis) for n, w in weights.items()}
        elif not lazily:
            weights = dict(weights)
        step = step_in_name(initial.prefix) if initial.prefix else None
        if step is None:
            step = store.integer(bundle, store.STEP)
        return cls(params, vocabulary, model, weights, bool(suffix), place, step)

    def with_params(self, params: Params) -> Self:
        params.validate()
        return dataclasses.replace(
            self, params=params, model=build_model(params, self.vocabulary.num_ids)
        )

    def checksum(self) -> int:
        return int(store.checksum(self.weights.values()))


def with_own_params(location: str, param: str) -> tuple[files.Path | HubModel, Params | None]:
    """Finds the model that a param names. The original's checkpoints have no params."""
    if is_hub_model(location):
        model = HubModel(location)
        return model, model.params
    run = run_of(prefix := find_checkpoint(location, param))
    return prefix, saved_params(run) if run.saved_params() else None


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
    # Otherwise, removing dev_pattern would score rows that were trained on as if held out.
    params = params.replace(dev_share=params.held_out_share)
    # The file that the vocabulary was copied from may be long gone.
    return params.replace(vocab_filename="") if run.vocabulary_file() else params


def _weight(bundle: store.Checkpoint, name: str, suffix: str) -> np.ndarray:
    if name not in bundle.shapes:
        raise UserError(f"{bundle} lacks the weight {name}. Use a whole PEGASUS checkpoint.")
    value = merged_weight(bundle, name, suffix)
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
