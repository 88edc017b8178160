"""Opens the `Source` that a pattern names, and decides what is held out of it."""

import dataclasses
import logging
import operator
import re
import weakref
from collections.abc import Iterable, Iterator, Mapping

from pegasus import files
from pegasus.data.formats import Document, Fields, TextPair
from pegasus.data.sources import patterns, synthetic, tfds, user_files
from pegasus.data.sources.blocks import (
    DataFile,
    Index,
    Member,
    RowFilter,
    Skipped,
    Source,
    over_the_limit,
)
from pegasus.data.sources.spool import Spool
from pegasus.errors import UserError
from pegasus.params import extensions
from pegasus.params.schema import Params, PretrainParams

_log = logging.getLogger(__name__)

# With fewer examples, a held-out share would be too small to score and too costly to lose.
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


def held_out_pattern(params: Params) -> str:
    return f"{patterns.HELD_OUT}:{params.train_pattern}"


def open_held_out(params: Params) -> Source:
    """Returns what training leaves out, which may be nothing."""
    if not (params.train_pattern and params.held_out_share):
        return Source([])
    return for_task(_Request(held_out_pattern(params), params, {}, labelled=True).open(), params)


def spooled(name: str, rows: Iterable[TextPair]) -> Source:
    return Source([Spool().add(name, rows, RowFilter(), Skipped()).whole()])


def for_task(source: Source, params: Params) -> Source:
    """With add_task_id, returns only the data set of the mixture that task_id names."""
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
        if not isinstance(parsed, patterns.HeldOutPattern):
            is_split = self.pattern == params.train_pattern and self.labelled
            return self._open(parsed, params.held_out_share * is_split, held_out=False)
        is_trainings = self.pattern == held_out_pattern(params)
        if is_trainings and not params.held_out_share:
            raise UserError(
                f'"{self.pattern}" is empty, since all of it is for training. Train without a '
                "dev_pattern and with dev_share above 0, or name other data."
            )
        # It is opened as training opened it, so that the same rows are skipped.
        return dataclasses.replace(self, labelled=True)._open(parsed.whole, params.dev_share, True)

    def _open(self, parsed: patterns.Pattern, share: float, held_out: bool) -> Source:
        members = patterns.leaves(parsed)
        own = {at: self._files(m, share) for at, m in enumerate(members) if _is_the_users(m)}
        kept, held = (
            [sum(side(file.index).examples for file in some) for some in own.values()]
            for side in (operator.attrgetter("kept"), operator.attrgetter("held_out"))
        )
        # All the members of a mixture hold rows out, or none, so duplicates stay on one side.
        if any(held) and (not all(kept) or sum(kept + held) < LEAST_TO_HOLD_OUT):
            return Source([]) if held_out else self._open(parsed, 0, held_out)
        if held_out:
            each = [
                Source([f.held_out().whole() for f in own.get(at, [])])
                for at in range(len(members))
            ]
        else:
            each = [self._whole(member, own.get(at)) for at, member in enumerate(members)]
        if not isinstance(parsed, patterns.Mixture):
            return each[0]
        if not held_out and not all(each):
            number = list(map(bool, each)).index(False) + 1
            raise UserError(f'Set {number} of "{self.pattern}" has no examples. Remove it.')
        weights = parsed.weights or [max(len(source), 1) for source in each]
        return Source.mixture(list(map(Member, each, weights)))

    def _whole(self, parsed: patterns.Pattern, data_files: list[DataFile] | None) -> Source:
        if isinstance(parsed, patterns.TfdsPattern):
            return tfds.open_source(parsed, self._fields(parsed.fields))
        if isinstance(parsed, patterns.SyntheticPattern):
            return spooled(self.pattern, synthetic.generate(parsed.split))
        assert data_files
        self._report(data_files)
        return Source([file.whole() for file in data_files])

    def _files(self, parsed: patterns.Pattern, share: float) -> list[DataFile]:
        # Inputs to be summarized keep their empty rows, so that the answers line up with them.
        row_filter, params = RowFilter(self.labelled, share), self.params
        if isinstance(parsed, patterns.RegisteredPattern):
            return [_registered_file(parsed.name, parsed.rest, params, row_filter)]
        assert isinstance(parsed, patterns.FilePattern)
        if parsed.kind == "text" and self.labelled and not (parsed.targets or self._pretrains):
            raise UserError(
                f"Plain text has no targets to train on or score against. If a second file has "
                f"them, line for line, name both as parallel:{parsed.glob}+TARGETS. "
                "To pre-train on it, use --params=pegasus_small."
            )
        reading = user_files.ReadOptions(
            parsed.kind,
            self._fields(parsed.fields),
            row_filter,
            params.max_bad_records,
            params.text_encoding,
        )
        opener, paths = user_files.FileOpener(reading, self.known), _match(parsed.glob)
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

    def _report(self, data_files: list[DataFile]) -> None:
        skipped = [file.index.skipped for file in data_files]
        name = data_files[0].name if len(data_files) == 1 else self.pattern
        reasons = [reason for one in skipped for reason in one.reasons][:3]
        bad, most = sum(one.bad for one in skipped), self.params.max_bad_records
        if bad > most:
            raise UserError(
                f"{name} has {bad:,} bad records, such as {reasons[0]} {over_the_limit(most)}"
            )
        if bad:
            _log.warning(
                f"Skipped {bad:,} bad records of {name}, first:\n  " + "\n  ".join(reasons)
            )
        if empty := sum(one.empty for one in skipped):
            _log.warning(f"Skipped {empty:,} rows of {name} whose input or target is empty.")
        if held := sum(file.index.held_out.examples for file in data_files):
            _log.info(f"Holding {held:,} examples of {name} out of training, to be scored.")


def _is_the_users(parsed: patterns.Pattern) -> bool:
    return isinstance(parsed, patterns.FilePattern | patterns.RegisteredPattern)


def _match(glob: str) -> list[files.Path]:
    path = files.user_path(glob)
    if "**" in glob:
        raise UserError(f'"{glob}" uses **. Write one * for each level of directories.')
    with user_files.reported(path):
        # A file whose own name holds brackets needs no escaping.
        matches = [path] if path.exists() else files.matches(path)
        # Spark and others leave _SUCCESS and hidden checksums beside their files.
        matches = [m for m in matches if m == path or m.name[0] not in "._" or path.name[0] in "._"]
        paths = [match for match in matches if not match.is_dir()]
    if matches and not paths:
        example = matches[0] / f"*{matches[0].suffix}"
        raise UserError(f'"{glob}" is a directory. Name its files, as in {example}.')
    if not paths:
        where = "" if files.is_remote(glob) else f" (looked for {path.resolve()})"
        raise UserError(f'No file matches "{glob}"{where}. Check the path.')
    return paths


# Keeping open data sets here spares their held-out examples a second pass.
_open_files: weakref.WeakValueDictionary[str, DataFile] = weakref.WeakValueDictionary()


def _registered_file(name: str, rest: str, params: Params, row_filter: RowFilter) -> DataFile:
    own = {key: value for key, value in params.values().items() if key.startswith(f"{name}.")}
    key = repr((extensions.DATASETS.find(name), rest, own, type(params), row_filter))
    file = _open_files.get(key) or Spool().add(
        f"{name}:{rest}", _registered_rows(name, rest, params), row_filter, Skipped()
    )
    _open_files[key] = file
    return file


def _registered_rows(name: str, rest: str, params: Params) -> Iterator[TextPair]:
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
