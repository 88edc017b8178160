"""Opens the source that a pattern names."""

import dataclasses
import logging
from collections.abc import Mapping

from pegasus import files
from pegasus.data import file_source, index, patterns, registered, synthetic, tfds_source
from pegasus.data.blocks import DataFile, Member, Source
from pegasus.data.fields import Fields
from pegasus.data.index import Index
from pegasus.data.selection import Selection
from pegasus.data.spool import Spool
from pegasus.errors import UserError
from pegasus.params.pretrain_params import PretrainParams
from pegasus.params.schema import Params

_log = logging.getLogger(__name__)

# Of fewer examples, a share would be too few to score and too many to lose.
LEAST_TO_HOLD_OUT = 100


def open_source(
    pattern: str, params: Params | None = None, known: Mapping[str, Index] | None = None
) -> Source:
    """Opens examples that have targets, or for pre-training documents too. There must be some."""
    source = _Request(pattern, params or Params(), known or {}, labelled=True).open()
    if not source:
        raise UserError(f'The pattern "{pattern}" has no examples. Name data that has some.')
    return source


def open_inputs(pattern: str, params: Params | None = None) -> Source:
    """Opens texts to be read once, so they may come from a pipe, and need no targets."""
    params = params or Params()
    return for_task(_Request(pattern, params, {}, labelled=False).open(), params)


def dev_pattern(params: Params) -> str:
    """Returns nothing if there is none, and nothing is held out either."""
    if params.dev_pattern or not (params.train_pattern and params.dev_share):
        return params.dev_pattern
    pattern = f"{patterns.HELD_OUT}:{params.train_pattern}"
    can_hold_out = any(map(_is_the_users, patterns.leaves(patterns.parse(params.train_pattern))))
    return pattern if can_hold_out and _Request(pattern, params, {}, labelled=True).open() else ""


def for_task(source: Source, params: Params) -> Source:
    """A model that is told its task is scored on one member of a mixture at a time."""
    if not (source.members and params.add_task_id):
        return source
    if params.task_id >= len(source.members):
        raise UserError(f"The mixture has {len(source.members)} sets. Set task_id below that.")
    return source.members[params.task_id].source


def files_of(*named: str | None) -> list[files.Path]:
    """Returns the files that the patterns name directly."""
    leaves = [leaf for text in named if text for leaf in patterns.leaves(patterns.parse(text))]
    globs = [g for p in leaves if isinstance(p, patterns.FilePattern) for g in (p.glob, p.targets)]
    return [path for glob in globs if glob for path in _match(glob)]


@dataclasses.dataclass(frozen=True)
class _Request:
    pattern: str
    params: Params
    known: Mapping[str, Index]
    labelled: bool

    def open(self) -> Source:
        parsed, params = patterns.parse(self.pattern), self.params
        if isinstance(parsed, patterns.HeldOutPattern):
            # As training opened it, so that the same rows are skipped.
            training = dataclasses.replace(self, labelled=True)
            return training._open(parsed.whole, params.dev_share, held_out=True)
        is_split = self.pattern == params.train_pattern and self.labelled and not params.dev_pattern
        return self._open(parsed, params.dev_share * is_split, held_out=False)

    def _open(self, parsed: patterns.Pattern, share: float, held_out: bool) -> Source:
        if isinstance(parsed, patterns.Mixture):
            opened = [self._open(member, share, held_out) for member in parsed.members]
            if not held_out and not all(opened):
                number = list(map(bool, opened)).index(False) + 1
                raise UserError(f'Set {number} of "{self.pattern}" has no examples. Remove it.')
            weights = parsed.weights or [max(len(source), 1) for source in opened]
            return Source.mixture(list(map(Member, opened, weights)))
        if held_out and not _is_the_users(parsed):
            return Source([])
        if isinstance(parsed, patterns.TfdsPattern):
            return tfds_source.open_source(parsed, self._fields(parsed.fields))
        data_files = self._files(parsed, share * _is_the_users(parsed))
        kept = sum(file.index.kept.examples for file in data_files)
        held = sum(file.index.held_out.examples for file in data_files)
        if held and (not kept or kept + held < LEAST_TO_HOLD_OUT):
            return Source([]) if held_out else self._open(parsed, 0, held_out)
        if held_out:
            return Source([file.held_out().whole() for file in data_files])
        self._report(data_files, held)
        return Source([file.whole() for file in data_files])

    def _files(self, parsed: patterns.Pattern, share: float) -> list[DataFile]:
        # Inputs to be summarized keep their empty rows, so that the answers line up with them.
        selection, params = Selection(self.labelled, share), self.params
        if isinstance(parsed, patterns.SyntheticPattern):
            pairs = synthetic.generate(parsed.split)
            return [Spool().add(self.pattern, pairs, selection, index.Skipped())]
        if isinstance(parsed, patterns.RegisteredPattern):
            pairs = registered.rows(parsed.name, parsed.rest, params)
            return [Spool().add(f"{parsed.name}:{parsed.rest}", pairs, selection, index.Skipped())]
        assert isinstance(parsed, patterns.FilePattern)
        if parsed.kind == "text" and self.labelled and not (parsed.targets or self._pretrains):
            raise UserError(
                f"Plain text has no targets to train on or score against. If a second file has "
                f"them, line for line, name both as parallel:{parsed.glob}+TARGETS. "
                "To pre-train on it, use --params=pegasus_small."
            )
        reading = file_source.Reading(
            parsed.kind,
            self._fields(parsed.fields),
            selection,
            params.max_bad_records,
            params.text_encoding,
        )
        opener, paths = file_source.Opener(reading, self.known), _match(parsed.glob)
        if not (parsed.targets and self.labelled):
            return list(map(opener.open, paths))
        if len(partners := _match(parsed.targets)) != len(paths):
            raise UserError(
                f'"{parsed.glob}" matches {len(paths)} files and "{parsed.targets}" '
                f"{len(partners)}. Give each source its target."
            )
        return list(map(opener.open, paths, partners))

    @property
    def _pretrains(self) -> bool:
        return self.labelled and isinstance(self.params, PretrainParams)

    def _fields(self, own: tuple[str, str] | None) -> Fields:
        if own:
            return Fields(own, self.labelled, True, self._pretrains)
        # The params' names are those of the training file, and other data may have its own.
        insists = self.pattern == self.params.train_pattern and not self.pattern.startswith("mix:")
        return Fields(
            (self.params.input_field, self.params.target_field),
            self.labelled,
            insists,
            self._pretrains,
        )

    def _report(self, data_files: list[DataFile], held: int) -> None:
        skipped = [file.index.skipped for file in data_files]
        name = data_files[0].name if len(data_files) == 1 else self.pattern
        reasons = [reason for one in skipped for reason in one.reasons][:3]
        bad, most = sum(one.bad for one in skipped), self.params.max_bad_records
        if bad > most:
            raise UserError(
                f"{name} has {bad:,} bad records, such as {reasons[0]} {index.over_the_limit(most)}"
            )
        if bad:
            _log.warning(
                f"Skipped {bad:,} bad records of {name}, first:\n  " + "\n  ".join(reasons)
            )
        if empty := sum(one.empty for one in skipped):
            _log.warning(f"Skipped {empty:,} rows of {name} whose input or target is empty.")
        if held:
            _log.info(f"Holding {held:,} examples of {name} out, since there is no dev_pattern.")


def _is_the_users(parsed: patterns.Pattern) -> bool:
    return isinstance(parsed, patterns.FilePattern | patterns.RegisteredPattern)


def _match(glob: str) -> list[files.Path]:
    path = files.user_path(glob)
    if "**" in glob:
        raise UserError(f'"{glob}" uses **. Write one * for each level of directories.')
    with file_source.reported(path):
        # A file whose own name holds brackets needs no escaping.
        matches = [path] if path.exists() else files.matches(path)
        paths = [match for match in matches if not match.is_dir()]
    if matches and not paths:
        raise UserError(f'"{glob}" is a directory. Name its files, as in {matches[0]}/*.')
    if not paths:
        where = "" if "://" in glob else f" (looked for {path.resolve()})"
        raise UserError(f'No file matches "{glob}"{where}. Check the path.')
    return paths
