"""Where a run's vocabulary and weights come from: its own checkpoint, another's, or nowhere."""

import collections
import contextlib
import dataclasses
import functools
import logging
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self

from pegasus import files
from pegasus.checkpoints import bundles
from pegasus.checkpoints.bundles import Bundle, DamagedCheckpoint
from pegasus.checkpoints.checkpoint_list import find_checkpoint
from pegasus.checkpoints.run_directory import RunDirectory
from pegasus.errors import UserError
from pegasus.models.interface import WeightSpec
from pegasus.params.schema import Params
from pegasus.text.vocabulary import Vocabulary

_log = logging.getLogger(__name__)

_LAYER = re.compile(r"(encoder|decoder)/layer_(\d+)/")
_NOT_A_WEIGHT = re.compile(
    rf"(/(Adafactor|Adam)(_1)?|{bundles.AVERAGE})$|^(loss_scale/|Adam/|{bundles.PROGRESS})"
)


@dataclasses.dataclass(frozen=True)
class Origin:
    run: RunDirectory
    bundle: Bundle | None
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
        prefix = init_checkpoint and find_checkpoint(init_checkpoint, "--train_init_checkpoint")
        return cls(run, Bundle(prefix) if prefix else None, resumes=False, replaces=True)

    @functools.cached_property
    def facts(self) -> dict[str, Any]:
        """The run.json of the run that made the checkpoint."""
        # One beside a checkpoint of the original's says how it was resumed, not made.
        ours = self.bundle and bundles.EXAMPLES_SEEN in self.bundle.shapes
        return self._home().facts() if ours else {}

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
        if not (self.bundle and self.resumes):
            return
        checkpoints, prefix, step = (
            self.run.checkpoints,
            self.bundle.prefix,
            self.counter(bundles.STEP),
        )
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
        if self.bundle and not self.resumes and (not paths or self._saved_params()):
            homes.append(self._home())
        paths += [home.vocabulary_file for home in homes if home.vocabulary_file.exists()]
        if not paths:
            if self.bundle:
                raise UserError(
                    f"{self.bundle.prefix} has no vocab.model beside it. Set vocab_filename to "
                    "the SentencePiece model that it was trained with."
                )
            return None
        first, *others = (Vocabulary.load(path, params.encoder_type) for path in paths)
        for path, other in zip(paths[1:], others, strict=True):
            if other.pieces() != first.pieces():
                fix = f"Set vocab_filename={path}, or" if params.vocab_filename else "Remove it, or"
                raise UserError(
                    f"{paths[0]} is a different vocabulary from {path}. {fix} choose "
                    "another --model_dir."
                )
        return first

    def check(self, params: Params, specs: Mapping[str, WeightSpec]) -> None:
        """Refuses a checkpoint that these params cannot use, naming the params to change."""
        if not self.bundle:
            return
        shapes, saved = self.bundle.shapes, self._saved_params()
        if self.resumes and saved.get("model_name", params.model_name) != params.model_name:
            raise UserError(
                f"{self.bundle.prefix} is another model. Set model_name={saved['model_name']}. "
                "Or choose another --model_dir."
            )
        if not specs.keys() & shapes.keys():
            raise UserError(
                f"{self.bundle.prefix} holds none of the model's weights (it has "
                f"{', '.join(sorted(shapes)[:3])}, ...). Use a PEGASUS checkpoint."
            )
        changes = {}
        for name in sorted(specs.keys() & shapes.keys()):
            if len(shapes[name]) != len(specs[name].axes):
                raise UserError(
                    f"{self.bundle.prefix} has {name} in the shape {shapes[name]}, not "
                    f"{specs[name].shape}. Use a PEGASUS checkpoint."
                )
            for axis, size in zip(specs[name].axes, shapes[name], strict=True):
                if size != axis.size:
                    changes[axis.param] = (axis.size, size)
        wanted = {"num_heads": saved.get("num_heads", params.num_heads)}
        if self.resumes:
            wanted |= _layer_counts(shapes)
        for name, value in wanted.items():
            if value != getattr(params, name):
                changes[name] = (getattr(params, name), value)
        if changes:
            fixes = ", ".join(_fix(param, *sizes) for param, sizes in changes.items())
            heads = "" if saved else " Check num_heads too, which it does not record."
            elsewhere = " Or choose another --model_dir." if self.resumes else ""
            raise UserError(
                f"{self.bundle.prefix} is another model. Set {fixes}.{heads}{elsewhere}"
            )

    def require(self, names: Iterable[str]) -> None:
        """Refuses to resume from a checkpoint that lacks part of the state."""
        if self.bundle and self.resumes:
            missing = sorted({*names, bundles.STEP} - self.bundle.shapes.keys())
            if missing:
                raise UserError(
                    f"{self.bundle.prefix} cannot be resumed, as it lacks {missing[0]}. Pass it "
                    "as --train_init_checkpoint, with a new --model_dir."
                )

    def report(self, params: Params, weights: Iterable[str]) -> None:
        """Says what is taken from the checkpoint and what is not."""
        if not self.bundle:
            return
        saved = self._saved_params()
        if not saved:
            _log.info("Taking num_heads=%d on trust: it was not recorded.", params.num_heads)
        if self.resumes:
            _log.info("Resuming from %s, with its optimizer state.", self.bundle.prefix)
            return
        wanted = set(weights)
        offered = {name for name in self.bundle.shapes if not _NOT_A_WEIGHT.search(name)}
        offered -= {bundles.STEP, bundles.EXAMPLES_SEEN}
        counts = len(wanted & offered), len(wanted)
        _log.info("Warm start: loaded %d of %d weights from %s.", *counts, self.bundle.prefix)
        if wanted - offered:
            _log.warning("Not in the checkpoint, so left random: %s.", _by_layer(wanted - offered))
        if offered - wanted:
            _log.warning("Not in the model, so not loaded: %s.", _by_layer(offered - wanted))

    def _saved_params(self) -> dict[str, Any]:
        return dict(self.facts.get("params", {}))

    def _home(self) -> RunDirectory:
        return RunDirectory(self.bundle.prefix.parent) if self.bundle else self.run


def _verified(run: RunDirectory, prefix: files.Path) -> Bundle:
    with contextlib.suppress(DamagedCheckpoint):
        return Bundle(prefix).verified()
    # TensorFlow's errors do not tell damage from a file that cannot be read just now.
    for file in run.checkpoints.files_of(prefix.name):
        with files.reported(f"read {file}", "Check its permissions."), file.open("rb") as stream:
            stream.read(1)
    return Bundle(prefix).verified()


def _layer_counts(names: Iterable[str]) -> dict[str, int]:
    layers = {match.groups() for match in map(_LAYER.match, names) if match}
    return collections.Counter(f"num_{stack}_layers" for stack, _ in sorted(layers))


def _fix(param: str, given: int, wanted: int) -> str:
    if param == "vocab_filename":
        return f"vocab_filename to its own vocabulary of {wanted:,} ids (not {given:,})"
    return f"{param}={wanted} (not {given})"


def _by_layer(names: Iterable[str]) -> str:
    groups = collections.defaultdict(list)
    for name in sorted(names):
        layer = _LAYER.match(name)
        groups[layer[0] if layer else name].append(name)
    return ", ".join(
        members[0] if len(members) == 1 else f"{len(members)} weights of {group.rstrip('/')}"
        for group, members in groups.items()
    )
