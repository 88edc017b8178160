"""The grammar of data patterns, KIND:REST."""

import contextlib
import dataclasses
import json
import math
import re

from pegasus import files
from pegasus.data.formats import MOST_RECORD_BYTES, OTHER_SHAPES
from pegasus.errors import UserError, suggest
from pegasus.params.extensions import DATASETS

# Each kind of file, and how the name of one ends. TFRecord shards carry their numbers last.
FILE_KINDS = {
    "csv": r"\.csv",
    "tsv": r"\.(tsv|tab)",
    "jsonl": r"\.(jsonl|ndjson)",
    "json": r"\.json(-[0-9]+-of-[0-9]+)?",
    "parquet": r"\.(parquet|pq)",
    "arrow": r"\.(arrow|feather)",
    "xlsx": r"\.xls[xm]",
    "tfrecord": r"\.tfrecords?(-[^/]*|\*)?",
    "text": r"\.txt",
}
ZIP = "zip"  # Stands for the kind of the one file in an archive, until that has been opened.
SAVED_STATE = "state.json"  # Lists the Arrow files of a folder that `save_to_disk` wrote.
_ZIPPED = r"(\.(?:gz|gzip|bz2|xz|zst|zstd|zip))?$"
# How the names of line-aligned files end.
_PARTNERS = {".source": ".target", ".src": ".tgt"}
HELD_OUT = "heldout"
_KINDS = (*FILE_KINDS, "parallel", "mix", HELD_OUT, "synthetic", "tfds", "tfds_transformed")
_WEIGHTED = re.compile(r"(.*)@(-?[0-9.]+(?:e-?[0-9]+)?)", re.DOTALL)
_WITH_FIELDS = re.compile(r"(.+)#([^#:]+)(?::([^#:]+))?", re.DOTALL)
SPLITS = ("train", "validation", "test")
# A config and a split may both hold hyphens. The config gets them, unless a version ends it.
_NAME_AND_SPLIT = re.compile(r"([^-/:]+(?:/[^:]+)?(?::[^-]+)?)-(\w[-\w]*)")
# After a usual split, a misspelled option is more likely than a longer name.
_TFDS_OPTION = re.compile(rf"-(shard|take)_[^-]*$|-({'|'.join(SPLITS)})-[a-z]+_[0-9]+$")


@dataclasses.dataclass(frozen=True)
class Transform:
    """How a `tfds_transformed:` name departs from the TFDS data set behind it."""

    splits: dict[str, str] = dataclasses.field(default_factory=dict)
    dataset: str = ""  # Empty: the pattern's own name.
    required: tuple[str, str] | None = None  # A feature and the value that it must have.
    config: str = ""  # Unless the pattern names one.
    fields: tuple[str, str] | None = None


TRANSFORMS = {
    "billsum": Transform({"train": "train[:90%]", "validation": "train[90%:]"}),
    "reddit_tifu": Transform(
        {"train": "train[:80%]", "validation": "train[80%:90%]", "test": "train[90%:]"}
    ),
    "newsroom_abstractive": Transform(dataset="newsroom", required=("density_bin", "abstractive")),
    "common_crawl": Transform(
        {"validation": "validation[:50%]", "test": "validation[50%:]"},
        "c4",
        config="en",
        fields=("text", ""),
    ),
    "wikipedia": Transform(
        {"train": "train[:98%]", "validation": "train[98%:99%]", "test": "train[99%:]"},
        config="20190301.en",
        fields=("text", ""),
    ),
}


@dataclasses.dataclass(frozen=True)
class FilePattern:
    kind: str
    glob: str
    fields: tuple[str, str] | None = None
    targets: str = ""  # Beside text, the glob of the files with its targets.
    table: str = ""  # The key of a JSON file, or the sheet of a workbook.


@dataclasses.dataclass(frozen=True)
class SyntheticPattern:
    split: str


@dataclasses.dataclass(frozen=True)
class TfdsPattern:
    dataset: str
    split: str  # In TFDS's slicing syntax.
    required: tuple[str, str] | None = None
    shard: int = 1
    take: int | None = None
    fields: tuple[str, str] | None = None


@dataclasses.dataclass(frozen=True)
class RegisteredPattern:
    name: str
    rest: str


@dataclasses.dataclass(frozen=True)
class Mixture:
    members: tuple["Pattern", ...]
    weights: tuple[float, ...]  # Empty: by their sizes.


@dataclasses.dataclass(frozen=True)
class HeldOutPattern:
    whole: "Pattern"


Pattern = (
    FilePattern | RegisteredPattern | SyntheticPattern | TfdsPattern | Mixture | HeldOutPattern
)


def parse(pattern: str) -> Pattern:
    if not pattern:
        raise UserError(
            "No data is named. Set train_pattern, as in --param_overrides=train_pattern=train.csv."
        )
    kind, colon, rest = pattern.partition(":")
    if colon and kind in DATASETS.all():
        return RegisteredPattern(kind, rest)
    if colon and kind == "mix":
        return _parse_mixture(pattern, rest)
    if colon and kind == HELD_OUT:
        return HeldOutPattern(_single(rest, (HELD_OUT,)))
    named = _WITH_FIELDS.fullmatch(pattern)
    # A # may also be in the name of a file or its directory.
    if not named or (_bare_file(pattern) and not _bare_file(named[1])) or _is_a_path(named):
        return _parse_plain(pattern)
    parsed = _parse_plain(named[1])
    if not isinstance(parsed, FilePattern | TfdsPattern) or getattr(parsed, "kind", "") == "text":
        raise UserError(f'"{named[1]}" has no fields. Remove the # and what follows it.')
    return dataclasses.replace(parsed, fields=(named[2], named[3] or ""))


def or_text_file(pattern: str) -> str:
    """Takes an existing file whose name tells no kind, such as test.hypo, for lines of text.

    Our own outputs are JSON lines under such a name, and are known by their first line.
    """
    is_local = pattern and "://" not in pattern and not _ending(pattern)
    path = files.user_path(pattern) if is_local else None
    if not path or not path.exists() or path.is_dir():
        return pattern
    return f"{'jsonl' if _begins_with_an_object(path) else 'text'}:{pattern}"


def _begins_with_an_object(path: files.Path) -> bool:
    if not files.is_stream(path):  # A pipe can be read only once.
        with contextlib.suppress(OSError, ValueError, RecursionError), path.open("rb") as file:
            return isinstance(json.loads(file.readline(MOST_RECORD_BYTES)), dict)
    return False


def leaves(pattern: Pattern) -> list[Pattern]:
    if isinstance(pattern, HeldOutPattern):
        return leaves(pattern.whole)
    return list(pattern.members) if isinstance(pattern, Mixture) else [pattern]


def _is_a_path(named: re.Match[str]) -> bool:
    return "/" in named[2] and not named[1].startswith("tfds") and not _bare_file(named[1])


def _single(pattern: str, outer_kinds: tuple[str, ...]) -> Pattern:
    if (kind := pattern.partition(":")[0]) in outer_kinds:
        raise UserError(f'"{kind}:" cannot stand inside another pattern here. Remove it.')
    return parse(pattern)


def _parse_mixture(pattern: str, rest: str) -> Mixture:
    pieces, members, weights = iter(rest.split("+")), [], []
    for piece in map(str.strip, pieces):
        entry = f"{piece}+{next(pieces, '')}" if piece.startswith("parallel:") else piece
        if weighted := _WEIGHTED.fullmatch(entry):
            entry = weighted[1]
            weights.append(
                float(weighted[2]) if re.fullmatch(r"\d*\.?\d+(e.*)?", weighted[2]) else 0
            )
        members.append(_single(entry, ("mix", HELD_OUT)))
    if len(weights) not in (0, len(members)) or not all(0 < w < math.inf for w in weights):
        raise UserError(
            f'In "{pattern}", give every set a weight above 0 or give none, as in '
            "mix:a.csv@3+b.jsonl@1."
        )
    return Mixture(tuple(members), tuple(weights))


def kind_by_name(name: str) -> str:
    found = (k for k, end in FILE_KINDS.items() if re.search(end + _ZIPPED, name, re.IGNORECASE))
    return next(found, "")


def _with_table(path: str) -> FilePattern | None:
    """Reads PATH@KEY or PATH@SHEET."""
    glob, _, table = path.rpartition("@")
    if table and not kind_by_name(path) and (kind := _ending(glob)) in ("json", "xlsx", ZIP):
        return FilePattern(kind, glob, table=table)
    return None


def _ending(path: str) -> str:
    return kind_by_name(path) or ZIP * path.lower().endswith(".zip")


def _bare_file(path: str) -> FilePattern | None:
    if kind := kind_by_name(path):
        return FilePattern(kind, path)
    for ending, partner in _PARTNERS.items():
        if found := re.search(re.escape(ending) + _ZIPPED, path):
            return FilePattern(
                "text", path, targets=path[: found.start()] + partner + (found[1] or "")
            )
    return FilePattern(ZIP, path) if _ending(path) else _with_table(path)


def _is_a_saved_dataset(location: str) -> bool:
    path = files.user_path(location)
    with files.reported(f"read {location}", "Check the path."):
        if (path / "dataset_dict.json").exists():
            splits = [part for part in files.named(path, "*") if (part / SAVED_STATE).exists()]
            raise UserError(
                f"{location} holds several splits ({', '.join(part.name for part in splits)}). "
                f"Name one, as in {path / 'train'}."
            )
        return bool((path / SAVED_STATE).exists())


def _parse_plain(pattern: str) -> Pattern:
    kind, colon, rest = pattern.partition(":")
    if not colon or rest.startswith("//") or not (kind.isalpha() or kind in (*_KINDS, *TRANSFORMS)):
        if bare := _bare_file(pattern):
            return bare
        if re.search(r"(?i)\.(xls|ods|numbers)$", pattern):
            raise UserError(f'"{pattern}" is a workbook of another kind. Save it as .xlsx or CSV.')
        if _is_a_saved_dataset(pattern):
            return FilePattern("arrow", pattern)
        example = f"{'tfrecord' if 'tfrecord' in pattern else 'jsonl'}:{pattern}"
        raise UserError(
            f'The pattern "{pattern}" has no kind. Put one in front, as in {example} '
            f"(known: {', '.join(FILE_KINDS)}). {OTHER_SHAPES}"
        )
    if kind in FILE_KINDS:
        return dataclasses.replace(_with_table(rest) or FilePattern(kind, rest), kind=kind)
    if kind == "parallel":
        if len(globs := rest.split("+")) != 2 or not all(globs):
            raise UserError(f'"{pattern}" needs two files, as in parallel:articles.txt+titles.txt.')
        return FilePattern("text", globs[0], targets=globs[1])
    if kind == "synthetic":
        return SyntheticPattern(_split(pattern, rest))
    if kind in ("tfds", "tfds_transformed", *TRANSFORMS):
        return _parse_tfds(pattern, kind, rest)
    kinds = [*_KINDS, *DATASETS.all()]
    raise UserError(
        f'The pattern "{pattern}" has the unknown kind "{kind}" (known: {", ".join(kinds)}). '
        f"{suggest(kind, kinds)} For one of your own, pass --import_modules."
    )


def _parse_tfds(pattern: str, kind: str, rest: str) -> TfdsPattern:
    options: dict[str, int] = {}
    while _TFDS_OPTION.search(rest):
        rest, _, part = rest.rpartition("-")
        option = re.fullmatch(r"(shard|take)_0*([1-9][0-9]*)", part)
        if not option:
            raise UserError(
                f'The pattern "{pattern}" has the option "{part}". '
                "Use shard_N or take_N, with N at least 1."
            )
        if option[1] in options:
            raise UserError(f'The pattern "{pattern}" has {option[1]}_N twice. Keep one.')
        options[option[1]] = int(option[2])
    if not (found := _NAME_AND_SPLIT.fullmatch(rest)):
        example = f"{kind}:{re.split('[-,]', rest)[0] or 'NAME'}-train"
        raise UserError(f'The pattern "{pattern}" needs NAME-SPLIT, as in {example}.')

    name, split, transform = found[1], found[2], Transform()
    if kind != "tfds":
        base = re.split("[/:]", name)[0]
        transform = _transform(pattern, base)
        config = f"/{transform.config}" if transform.config and "/" not in name else ""
        name = (transform.dataset or base) + config + name.removeprefix(base)
    return TfdsPattern(
        name,
        transform.splits.get(split, split),
        transform.required,
        shard=options.get("shard", 1),
        take=options.get("take"),
        fields=transform.fields,
    )


def _split(pattern: str, split: str) -> str:
    if split not in SPLITS:
        raise UserError(
            f'The pattern "{pattern}" has the split "{split}". Use train, validation or test.'
        )
    return split


def _transform(pattern: str, name: str) -> Transform:
    if name not in TRANSFORMS:
        raise UserError(
            f'The pattern "{pattern}" names no transformed data set (known: '
            f"{', '.join(TRANSFORMS)}). For any other, begin it with tfds:."
        )
    return TRANSFORMS[name]
