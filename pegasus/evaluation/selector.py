"""Which checkpoint a user means, and with which params."""

import dataclasses
import logging
import time
from typing import TypeAlias

from pegasus import files, terminal
from pegasus.backend.device import Device
from pegasus.checkpoints import ctranslate2
from pegasus.checkpoints.hub import PREFIX, is_hub_model
from pegasus.checkpoints.hub.model import EXPORT_RECORD, HubModel
from pegasus.checkpoints.run_directory import RunDirectory, run_of
from pegasus.checkpoints.store import find_checkpoint, step_in_name
from pegasus.checkpoints.trained import OpenModel, TrainedModel, saved_params
from pegasus.errors import NotThereYet, UserError
from pegasus.evaluation import ranking
from pegasus.params import overrides, resolver
from pegasus.params.resolver import Config
from pegasus.params.schema import Params

_log = logging.getLogger(__name__)

POLL_SECONDS = 10
Place: TypeAlias = files.Path | HubModel | ctranslate2.CTranslate2Export  # A path is a prefix.


@dataclasses.dataclass(frozen=True)
class CheckpointSelector:
    """Finds and opens the checkpoint that the flags name. Each field is the flag of its name."""

    model_dir: str
    params: str | None = None
    param_overrides: object = None
    best: bool = False
    averaged: bool | None = None
    text_metrics_pattern: str | None = None
    eval_dir: str | None = None
    config: Config = dataclasses.field(default_factory=Config)

    @property
    def is_of_a_run(self) -> bool:
        """If not, the model never changes, and scores have no place beside it."""
        if is_hub_model(self.model_dir):
            return False
        path = files.user_path(self.model_dir)
        return not (path / EXPORT_RECORD).exists() or bool(RunDirectory(path).facts())

    def find(self) -> Place:
        if not self.is_of_a_run:
            if self.best:
                raise UserError(f"{self.model_dir} has only one set of weights. Remove --best.")
            if not is_hub_model(self.model_dir) and ctranslate2.is_export(self.model_dir):
                return ctranslate2.CTranslate2Export(self.model_dir)
            model = HubModel(PREFIX + self.model_dir.removeprefix(PREFIX))
            if not (self.params or self.config.base):
                model.log_unused_decoding()
            return model
        newest = find_checkpoint(self.model_dir, "--model_dir")
        if not self.best:
            return newest
        run = RunDirectory(files.user_path(self.model_dir))
        if not run.path.is_dir():
            raise UserError(f"--best chooses within a directory. Set --model_dir={newest.parent}.")
        kept = None if self.text_metrics_pattern else run.best_checkpoint()
        scored = max((line["step"] for line in run.evaluations.read()), default=0)
        if kept and 0 < scored < (step_in_name(newest) or 0):
            _log.warning(
                "This is the best up to step %d. Later steps have not been scored.", scored
            )
        return kept or self._best_by_text_metrics(run)

    def say_if_another_is_best(self, place: object) -> None:
        """Names the run's best checkpoint, unless that is the one at `place`."""
        if self.best or not isinstance(place, files.Path):
            return
        run = RunDirectory(place.parent)
        try:
            step = best["step"] if (best := run.best()) else self._best_beside(run, place)
        except UserError:
            return  # The run has no best, which this command does not need.
        if step is not None and step != step_in_name(place) and run.checkpoints.has(step):
            _log.warning(
                "This is %s, but step %d scored best. To use that, pass --model_dir=%s --best.",
                *(place.name, step, run.path),
            )

    def wait(self) -> None:
        """Returns once there is the checkpoint, which with `best` means one with scores."""
        said = False
        while True:
            try:
                self.find()
                return
            except NotThereYet as error:
                if not said:
                    _log.info("Waiting for a checkpoint. %s", error)
                said = True
                with terminal.idle():
                    time.sleep(POLL_SECONDS)

    def params_at(self, place: Place) -> Params:
        """Returns the named preset, or else the run's own params, with the changes on top."""
        base = self.params or self.config.base
        own = base or (
            saved_params(run_of(place)) if isinstance(place, files.Path) else place.params
        )
        return resolver.requested(
            own, overrides.parse(self.param_overrides), self.config
        ).for_evaluation()

    def open(self, place: Place, device: Device | None = None) -> OpenModel:
        if isinstance(place, ctranslate2.CTranslate2Export):
            return place.open(self.params_at(place), self.averaged)
        return TrainedModel.open(place, self.params_at(place), self.averaged, device)

    def output_directory(self, model_dir: files.Path) -> files.Path:
        return files.user_path(self.eval_dir) if self.eval_dir else model_dir

    def _rank(self, run: RunDirectory) -> ranking.Ranking:
        directory = self.output_directory(run.path)
        return ranking.rank(run.checkpoints, directory, self.text_metrics_pattern)

    def _best_beside(self, run: RunDirectory, prefix: files.Path) -> int | None:
        """Returns None unless the checkpoint was ranked too, since it may be better still."""
        ranked = self._rank(run).steps
        return ranked[0] if step_in_name(prefix) in ranked else None

    def _best_by_text_metrics(self, run: RunDirectory) -> files.Path:
        (best, *_), best_of_all, left_out = self._rank(run)
        if left_out:
            _log.warning("Steps %s were scored under other settings, and are not ranked.", left_out)
        if best != best_of_all:
            _log.warning(
                "Step %d scored best but was deleted, so step %d it is.", best_of_all, best
            )
        return run.checkpoints.at(best)
