"""Where a run's vocabulary and weights come from: its own checkpoint, another's, or nowhere."""

import contextlib
import dataclasses
import functools
import itertools
import logging
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self

from pegasus import files
from pegasus.checkpoints import bundles, fit
from pegasus.checkpoints.bundles import Bundle, DamagedCheckpoint
from pegasus.checkpoints.checkpoint_list import find_checkpoint
from pegasus.checkpoints.run_directory import RunDirectory
from pegasus.errors import UserError
from pegasus.hub.location import is_published
from pegasus.hub.published import PublishedModel
from pegasus.models.interface import WeightSpec
from pegasus.params import saved
from pegasus.params.schema import Params
from pegasus.text.vocabulary import Vocabulary

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Origin:
    run: RunDirectory
    bundle: Bundle | PublishedModel | None
    resumes: bool
    damaged: Sequence[files.Path] = ()  # Checkpoints of the run that are newer than `bundle`.
    replaces: bool = False  # Whatever the run's directory holds.

    @classmethod
    def find(cls, run: RunDirectory, init_checkpoint: str = "") -> Self:
        """The newest good checkpoint in the run's own directory comes before the initial one."""
        run.facts()  # Refuses a directory that must not be written to.
        errors = {}
        for prefix in run.checkpoints.newest_first():
            try:
                bundle = _verified(run, prefix)
            except DamagedCheckpoint as error:
                errors[prefix] = error
                continue
            for damaged in errors:
                _log.warning("%s is damaged or missing. Going on from %s.", damaged, prefix)
            return cls(run, bundle, resumes=True, damaged=list(errors))
        for prefix, damage in errors.items():
            if run.checkpoints.files_of(prefix.name):
                raise damage
            _log.warning("%s is missing, and there is no other. Starting again.", prefix)
        return dataclasses.replace(cls.afresh(run, init_checkpoint), replaces=False)

    @classmethod
    def afresh(cls, run: RunDirectory, init_checkpoint: str = "") -> Self:
        return cls(run, _open_initial(init_checkpoint), resumes=False, replaces=True)

    @property
    def prefix(self) -> files.Path | None:
        """Of a checkpoint that is a bundle."""
        return self.bundle.prefix if isinstance(self.bundle, Bundle) else None

    @functools.cached_property
    def facts(self) -> dict[str, Any]:
        """The run.json of the run that made the checkpoint."""
        if isinstance(self.bundle, PublishedModel):
            return self.bundle.facts
        # One beside a checkpoint of the original's says how it was resumed, not made.
        ours = self.bundle and bundles.EXAMPLES_SEEN in self.bundle.shapes
        return self._home().facts() if ours else {}

    def settle(self, params: Params) -> Params:
        """A published model decides the architecture, for every run that descends from it."""
        if "published" not in self.facts:
            return params
        return saved.adopted(params, self.saved_params, str(self.bundle))

    def total(self, name: str, default: float = 0) -> float:
        """Reads a sum of work done, which only a resumed run takes over."""
        if self.bundle and self.resumes and name in self.bundle.shapes:
            return float(self.bundle.read(name))
        return default

    def counter(self, name: str, default: int = 0) -> int:
        return int(self.total(name, default))

    def tidy(self, vocabulary: Vocabulary) -> None:
        """Puts out of the way what this start does not go on from."""
        if self.replaces and self.run.facts():
            self.run.clear(vocabulary)
            _log.info("Cleared the earlier run from %s.", self.run.path)
        checkpoints, prefix, step = self.run.checkpoints, self.prefix, self.counter(bundles.STEP)
        if not (prefix and self.resumes):
            return
        with self.run.writing():
            if self.damaged:
                checkpoints.set_aside(self.damaged, prefix, "damaged")
            # Or they would pass for this start's, and push its own out of the rotation.
            later = [other for other in checkpoints.steps() if other > step]
            if later := [other for other in later if checkpoints.at(other) != prefix]:
                checkpoints.set_aside(map(checkpoints.at, later), prefix, "abandoned")
                _log.warning(
                    "Going back from step %d. Later files are now *.abandoned.", max(later)
                )

    def vocabulary(self, params: Params) -> Vocabulary | None:
        """Returns None only for a fresh run, which is free to train one."""
        paths = [files.user_path(params.vocab_filename)] if params.vocab_filename else []
        homes = [] if self.replaces else [self.run]
        # Beside a checkpoint that is not ours, the file may be another model's.
        if self.prefix and not self.resumes and (not paths or self.saved_params):
            homes.append(self._home())
        paths += [home.vocabulary_file for home in homes if home.vocabulary_file.exists()]
        found = {str(path): Vocabulary.load(path, params) for path in paths}
        if isinstance(self.bundle, PublishedModel) and (own := self.bundle.vocabulary(params)):
            found[str(self.bundle)] = own
        if not found and self.bundle:
            file = "vocab.model" if self.prefix else "spiece.model or tokenizer.json"
            raise UserError(
                f"{self.bundle} has no {file} beside it. Set vocab_filename to the SentencePiece "
                "model that it was trained with."
            )
        for (first, vocabulary), (other, its) in itertools.pairwise(found.items()):
            if vocabulary.pieces() != its.pieces():
                fix = "Remove vocab_filename" if params.vocab_filename else "Remove it"
                raise UserError(
                    f"{first} is a different vocabulary from {other}. {fix}, or choose another "
                    "--model_dir."
                )
        return next(iter(found.values()), None)

    def check(self, params: Params, specs: Mapping[str, WeightSpec]) -> None:
        """Refuses a checkpoint that these params cannot use."""
        if self.bundle:
            fit.check(self.bundle, self.saved_params, params, specs, whole=self.resumes)

    def require(self, names: Iterable[str]) -> None:
        """Refuses to resume from a checkpoint that lacks part of the state."""
        if self.bundle and self.resumes:
            missing = sorted({*names, bundles.STEP} - self.bundle.shapes.keys())
            if missing:
                raise UserError(
                    f"{self.bundle} cannot be resumed, as it lacks {missing[0]}. Pass it "
                    "as --train_init_checkpoint, with a new --model_dir."
                )

    def report(self, params: Params, weights: Iterable[str]) -> None:
        """Says what is taken from the checkpoint and what is not."""
        if not self.bundle:
            return
        if not self.saved_params:
            _log.info("Taking num_heads=%d on trust: it was not recorded.", params.num_heads)
        if self.resumes:
            _log.info("Resuming from %s, with its optimizer state.", self.bundle)
            return
        wanted, offered = set(weights), fit.weights_of(self.bundle)
        counts = len(wanted & offered), len(wanted)
        _log.info("Warm start: loaded %d of %d weights from %s.", *counts, self.bundle)
        if wanted - offered:
            _log.warning(
                "Not in the checkpoint, so left random: %s.", fit.by_layer(wanted - offered)
            )
        if offered - wanted:
            _log.warning("Not in the model, so not loaded: %s.", fit.by_layer(offered - wanted))

    @property
    def saved_params(self) -> dict[str, Any]:
        return dict(self.facts.get("params", {}))

    def _home(self) -> RunDirectory:
        return RunDirectory(self.prefix.parent) if self.prefix else self.run


def _open_initial(location: str) -> Bundle | PublishedModel | None:
    if is_published(location):
        return PublishedModel(location)
    return Bundle(find_checkpoint(location, "--train_init_checkpoint")) if location else None


def _verified(run: RunDirectory, prefix: files.Path) -> Bundle:
    with contextlib.suppress(DamagedCheckpoint):
        return Bundle(prefix).verified()
    # The engines' errors do not tell damage from a file that cannot be read just now.
    for file in itertools.chain(*map(files.under, run.checkpoints.files_of(prefix.name))):
        with files.reported(f"read {file}", "Check its permissions."), file.open("rb") as stream:
            stream.read(1)
    return Bundle(prefix).verified()
