"""Opens the `Source` that a pattern names, and decides what is held out of it."""

import contextlib
import dataclasses
import json
import logging
import operator
import re
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence

from pegasus import files, redaction
from pegasus.data.formats import Document, TextPair
from pegasus.data.formats.fields import Fields
from pegasus.data.sources import patterns, synthetic, tfds, unpacking, user_files
from pegasus.data.sources.blocks import DataFile, Member, Source
from pegasus.data.sources.index import Index, RowFilter, Skipped, over_the_limit
from pegasus.data.sources.spool import Spool
from pegasus.errors import UserError
from pegasus.params import extensions
from pegasus.params.schema import Params

_log = logging.getLogger(__name__)

# With fewer examples, a held-out share would be too small to score and too costly to lose.
LEAST_TO_HOLD_OUT = 100


def open_source(
    pattern: str,
    params: Params | None = None,
    known: Mapping[str, Index] | None = None,
    labels: str = "",
) -> Source:
    """Opens examples that have targets, or for pre-training documents too. There must be some."""
    source = _Request(pattern, params or Params(), known or {}, labelled=True, labels=labels).open()
    if not source:
        raise UserError(f'The pattern "{pattern}" has no examples. Name data that has some.')
    return source


def open_quietly(pattern: str, params: Params, known: Mapping[str, Index] | None = None) -> Source:
    """Opens examples, of which there may be none, and does not log what was skipped."""
    return _Request(pattern, params, known or {}, labelled=True, is_quiet=True).open()


def open_for_its_inputs(pattern: str, params: Params) -> Source:
    """Opens a set as an evaluation would. If its targets are lacking, opens its inputs alone."""
    with contextlib.suppress(UserError):
        if source := open_quietly(pattern, params):
            return source
    return _Request(pattern, params, {}, labelled=False, is_quiet=True).open()


def open_inputs(
    pattern: str, params: Params | None = None, kept: Sequence[str] = (), labels: str = ""
) -> Source:
    """Opens texts to be read once, so they may come from a pipe, and need no targets."""
    params = params or Params()
    if kept and not all(map(_has_fields_to_keep, patterns.leaves(patterns.parse(pattern)))):
        raise UserError(f'"{pattern}" has no fields. Remove --keep_fields.')
    source = _Request(pattern, params, {}, labelled=False, kept=kept, labels=labels).open()
    return for_task(source, params).in_natural_order()


def open_references(pattern: str, params: Params, labels: str = "") -> Source:
    """Opens targets that need no inputs. Empty rows stay, so that predictions line up with them."""
    source = _Request(pattern, params, {}, labelled=True, scores=True, labels=labels).open()
    return for_task(source, params).in_natural_order()


def open_column(pattern: str, name: str, encoding: str, labels: str = "") -> Source:
    """Opens lines of text, or one field of a table, as inputs."""
    params = Params(text_encoding=encoding)
    request = _Request(pattern, params, {}, labelled=False, column=name, labels=labels)
    return request.open().in_natural_order()


def held_out_pattern(params: Params) -> str:
    return f"{patterns.HELD_OUT}:{params.train_pattern}"


def open_held_out(params: Params, labels: str = "") -> Source:
    """Returns what training leaves out, which may be nothing."""
    if not (params.train_pattern and params.held_out_share):
        return Source([])
    request = _Request(held_out_pattern(params), params, {}, labelled=True, labels=labels)
    return for_task(request.open(), params)


def spooled(name: str, rows: Iterable[TextPair]) -> Source:
    return Source([Spool().add(name, rows, RowFilter(), Skipped()).whole()])


def for_task(source: Source, params: Params) -> Source:
    """With add_task_id, returns only the data set of the mixture that task_id names."""
    if not (source.members and params.add_task_id):
        return source
    if params.task_id >= len(source.members):
        raise UserError(f"The mixture has {len(source.members)} sets. Set task_id below that.")
    return source.members[params.task_id].source


def check_fields(
    pattern: str, params: Params, labelled: bool = True, kept: Sequence[str] = ()
) -> None:
    """Reports a missing file or column at once, from the first row of the first local file."""
    request = _Request(pattern, params, {}, labelled, kept)
    share = params.held_out_share * (labelled and pattern == params.train_pattern)
    for leaf in patterns.leaves(patterns.parse(pattern)):
        if isinstance(leaf, patterns.FilePattern) and not files.is_remote(leaf.glob):
            request.opener(leaf, share).check_fields()


def has_only_inputs(pattern: str, params: Params) -> bool:
    """Tells from the first row of a local file whether it has inputs, and no column of targets."""

    def has_fields(labelled: bool) -> bool:
        with contextlib.suppress(UserError):
            check_fields(pattern, params, labelled)
            return True
        return False

    return has_fields(labelled=False) and not has_fields(labelled=True)


def files_of(pattern: str, directory: str = "") -> list[files.Path]:
    """Returns the existing files that a pattern names. Relative paths start at `directory`."""
    found = []
    with contextlib.suppress(UserError), contextlib.chdir(directory or "."):
        for glob in _globs(pattern):
            with contextlib.suppress(UserError):
                matches = _match(glob, with_directories=True)
                found += [path if files.is_remote(path) else path.resolve() for path in matches]
    return [file for path in found for file in files.under(path)]


def has_its_files(pattern: str) -> bool:
    """Tells whether a pattern names files, and none of them is missing."""
    with contextlib.suppress(UserError):
        return bool([_match(glob, with_directories=True) for glob in _globs(pattern)])
    return False


def needs_no_download(pattern: str) -> bool:
    leaves = patterns.leaves(patterns.parse(pattern))
    return all(tfds.is_prepared(leaf) for leaf in leaves if isinstance(leaf, patterns.TfdsPattern))


def _globs(pattern: str) -> list[str]:
    globs = []
    for leaf in patterns.leaves(patterns.parse(pattern)):
        if isinstance(leaf, patterns.FilePattern):
            globs += [leaf.glob, leaf.targets]
        elif isinstance(leaf, patterns.RegisteredPattern):
            globs.append(leaf.rest)
    return list(filter(None, globs))


@dataclasses.dataclass(frozen=True)
class _Request:
    pattern: str
    params: Params
    known: Mapping[str, Index]
    labelled: bool
    kept: Sequence[str] = ()
    scores: bool = False
    column: str = ""
    labels: str = ""
    is_quiet: bool = False

    def open(self) -> Source:
        parsed, params = patterns.parse(self.pattern), self.params
        if not isinstance(parsed, patterns.HeldOutPattern):
            is_split = self.pattern == params.train_pattern and self.labelled and not self.scores
            return self._open(parsed, params.held_out_share * is_split, held_out=False)
        is_trainings = self.pattern == held_out_pattern(params)
        if is_trainings and not params.held_out_share:
            raise UserError(
                f'"{self.pattern}" is empty, since all of it is for training. Train without a '
                "dev_pattern and with dev_share above 0, or name other data."
            )
        # It is opened as training opened it, so that the same rows are skipped.
        as_trained = dataclasses.replace(self, labelled=True, scores=False)
        return as_trained._open(parsed.whole, params.dev_share, True)

    def _open(self, parsed: patterns.Pattern, share: float, held_out: bool) -> Source:
        members = patterns.leaves(parsed)
        own = {at: self._files(m, share) for at, m in enumerate(members) if is_the_users(m)}
        if share and self.params.dev_group_field and not all(map(_has_fields, members)):
            raise UserError(
                f'dev_group_field needs files with fields, and "{self.pattern}" names other data. '
                "Remove it."
            )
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
            refuses_lists = self.params.target_lists == "auto"
            return tfds.open_source(parsed, self._fields(parsed.fields, 0), refuses_lists)
        if isinstance(parsed, patterns.SyntheticPattern):
            return spooled(self.pattern, synthetic.generate(parsed.split))
        assert data_files
        self._report(data_files)
        return Source([file.whole() for file in data_files])

    def _files(self, parsed: patterns.Pattern, share: float) -> list[DataFile]:
        if isinstance(parsed, patterns.RegisteredPattern):
            row_filter = self._row_filter(share)
            return [_registered_file(parsed.name, parsed.rest, self.params, row_filter)]
        assert isinstance(parsed, patterns.FilePattern)
        return self.opener(parsed, share).open()

    def opener(self, parsed: patterns.FilePattern, share: float) -> user_files.FileOpener:
        paths, kind = _files_of_kind(parsed.glob, parsed.kind)
        if kind == "text" and self.labelled and not (parsed.targets or self._pretrains):
            raise UserError(
                f"Plain text has no targets to train on or score against. If a second file has "
                f"them, line for line, name both as parallel:{parsed.glob}+TARGETS. "
                "To pre-train on it, use --params=pegasus_small."
            )
        if parsed.table and kind not in ("json", "xlsx"):
            raise UserError(f"{paths[0]} has no keys or sheets. Remove @{parsed.table}.")
        reading = user_files.ReadOptions(
            kind,
            self._fields(parsed.fields, share),
            self._row_filter(share),
            self.params.max_bad_records,
            self.params.text_encoding,
            parsed.table,
        )
        sides = [paths]
        if parsed.targets and self.labelled:
            sides.append(partners := _match(parsed.targets))
            if len(partners) != len(paths):
                raise UserError(
                    f'"{parsed.glob}" matches {len(paths)} files and "{parsed.targets}" '
                    f"{len(partners)}. Give each source its target."
                )
        each = list(zip(*sides, strict=True))
        return user_files.FileOpener(parsed.glob, each, reading, self.known)

    def _row_filter(self, share: float) -> RowFilter:
        # Inputs to be summarized keep their empty rows, so that the answers line up with them.
        return RowFilter(self.labelled and not self.scores, share)

    @property
    def _pretrains(self) -> bool:
        return self.labelled and self.params.pretrains

    def _fields(self, own: tuple[str, str] | None, share: float) -> Fields:
        params = self.params
        if self.column:
            fix = f"Name the column, as in {self.pattern.partition('#')[0]}#NAME."
            return Fields(own or (self.column, ""), labelled=False, fix=fix, labels=self.labels)
        has_references = self.labelled and not (own and own[1])
        trains = self.pattern in (params.train_pattern, held_out_pattern(params))
        is_dev = self.pattern == params.dev_pattern
        is_training_file = trains and not params.train_pattern.startswith("mix:")
        if self.labelled:
            may_differ = params.field_fallback and (trains or is_dev)
        else:  # A file to be summarized need not be laid out like the one that the run trained on.
            may_differ = not params.assigned & {"input_field", "input_template"}
        insists = bool(own) or is_training_file or not may_differ
        # Often only the test set has several references, and the dev set has the usual target.
        may_lack_references = trains or (is_dev and bool(params.test_pattern or may_differ))
        return Fields(
            own or (params.input_field, params.target_field),
            self.labelled,
            insists=insists,
            takes_documents=self._pretrains,
            template="" if own else params.input_template,
            group=params.dev_group_field if share else "",
            takes_first_target=params.target_lists == "references",
            references=params.reference_names if has_references else (),
            needs_references=not may_lack_references,
            trains=trains,
            may_lack_inputs=self.scores,
            kept=tuple(self.kept),
            labels=self.labels,
            rejected=params.rejected_field if self.labelled and not self.scores else "",
            candidates=params.candidate_names if trains and self.labelled else (),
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
        lists = sum(file.index.lists_of_targets for file in data_files)
        if lists and self.params.target_lists == "auto":
            raise UserError(
                f"In {lists:,} rows of {name} the target is a list. If its texts are the sentences "
                "of one summary, set target_lists=sentences. If each is a summary of its own, set "
                "target_lists=references."
            )
        if self.is_quiet:
            return
        if bad:
            _log.warning(f"Skipped {bad:,} bad records of {name}.")
            _log.warning("The first:\n  " + "\n  ".join(reasons), extra=redaction.QUOTES_DATA)
        if empty := sum(one.empty for one in skipped):
            _log.warning(f"Skipped {empty:,} rows of {name} whose input or target is empty.")
        if held := sum(file.index.held_out.examples for file in data_files):
            _log.info(f"Holding {held:,} examples of {name} out of training, to be scored.")


def is_the_users(parsed: patterns.Pattern) -> bool:
    return isinstance(parsed, patterns.FilePattern | patterns.RegisteredPattern)


def _has_fields(parsed: patterns.Pattern) -> bool:
    return isinstance(parsed, patterns.FilePattern) and parsed.kind != "text"


def _has_fields_to_keep(parsed: patterns.Pattern) -> bool:
    return _has_fields(parsed) or isinstance(parsed, patterns.TfdsPattern)


def _files_of_kind(glob: str, kind: str) -> tuple[list[files.Path], str]:
    """Returns the files and their kind, which for a zip archive is that of the file in it."""
    with user_files.reported(path := files.user_path(glob)):
        if kind == "arrow" and (path / patterns.SAVED_STATE).exists():
            return _saved_files(path), kind
        paths = _match(glob)
        if kind == patterns.ZIP:
            inner = unpacking.name_in_zip(paths[0])
            if not (kind := patterns.kind_by_name(inner)):
                raise UserError(
                    f'{paths[0]} holds "{inner}", which has no known ending. Put a kind in front, '
                    f"as in jsonl:{glob}."
                )
    return paths, kind


def _saved_files(directory: files.Path) -> list[files.Path]:
    """The folder may also hold `datasets`' caches, which are Arrow files too."""
    state = directory / patterns.SAVED_STATE
    with contextlib.suppress(ValueError, LookupError, TypeError):
        if listed := json.loads(state.read_bytes())["_data_files"]:
            return [directory / entry["filename"] for entry in listed]
    raise UserError(f"{state} lists no data files. Save the data set again with save_to_disk.")


def _match(glob: str, with_directories: bool = False) -> list[files.Path]:
    path = files.user_path(glob)
    if "**" in glob:
        raise UserError(f'"{glob}" uses **. Write one * for each level of directories.')
    with user_files.reported(path):
        # A file whose own name holds brackets needs no escaping.
        matches = [path] if path.exists() else files.matches(path)
        # Spark and others leave _SUCCESS and hidden checksums beside their files.
        matches = [m for m in matches if m == path or m.name[0] not in "._" or path.name[0] in "._"]
        paths = [match for match in matches if with_directories or not match.is_dir()]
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
    key = repr((extensions.DATASETS.find(name), rest, own, params.pretrains, row_filter))
    file = _open_files.get(key) or Spool().add(
        f"{name}:{rest}", _registered_rows(name, rest, params), row_filter, Skipped()
    )
    _open_files[key] = file
    return file


def _registered_rows(name: str, rest: str, params: Params) -> Iterator[TextPair]:
    generate, what = extensions.DATASETS.find(name).given(params.values()), f'The data set "{name}"'
    with extensions.blamed(what):
        for number, pair in enumerate(generate(rest), 1):
            if params.pretrains and _is_text(pair):
                yield Document(pair)
                continue
            if not isinstance(pair, tuple | list) or [_is_text(t) for t in pair] != [True] * 2:
                raise UserError(
                    f"{what} gave {pair!r:.80} as example {number}. Yield (input, target) strings."
                )
            yield TextPair(*pair)


def _is_text(value: object) -> bool:
    return isinstance(value, str) and not re.search("[\ud800-\udfff]", value)
