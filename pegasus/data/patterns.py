"""The grammar of data patterns, KIND:REST."""

import dataclasses
import re

from pegasus.errors import UserError, suggest
from pegasus.params.extensions import DATASETS

# Each kind of file, and how the name of one ends. TFRecord shards carry their numbers last.
FILE_KINDS = {
    "jsonl": r"\.(jsonl|ndjson)",
    "tfrecord": r"\.tfrecords?(-[^/]*|\*)?",
    "text": r"\.txt",
}
SPLITS = ("train", "validation", "test")


@dataclasses.dataclass(frozen=True)
class Transform:
    """How a `tfds_transformed:` name departs from the TFDS data set behind it."""

    splits: dict[str, str] = dataclasses.field(default_factory=dict)
    dataset: str = ""  # Empty: the pattern's own name.
    required: tuple[str, str] | None = None  # A feature and the value that it must have.
    labelled: bool = True


TRANSFORMS = {
    "billsum": Transform({"train": "train[:90%]", "validation": "train[90%:]"}),
    "reddit_tifu": Transform(
        {"train": "train[:80%]", "validation": "train[80%:90%]", "test": "train[90%:]"}
    ),
    "newsroom_abstractive": Transform(dataset="newsroom", required=("density_bin", "abstractive")),
    "common_crawl": Transform(labelled=False),
    "wikipedia": Transform(labelled=False),
}


@dataclasses.dataclass(frozen=True)
class FilePattern:
    kind: str
    glob: str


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


@dataclasses.dataclass(frozen=True)
class RegisteredPattern:
    name: str
    rest: str


Pattern = FilePattern | RegisteredPattern | SyntheticPattern | TfdsPattern


def parse(pattern: str) -> Pattern:
    if not pattern:
        raise UserError(
            "No data is named. Set train_pattern, as in "
            "--param_overrides=train_pattern=jsonl:train.jsonl."
        )
    kind, colon, rest = pattern.partition(":")
    kinds = [*FILE_KINDS, "synthetic", "tfds", "tfds_transformed", *DATASETS.all()]
    if colon and kind in DATASETS.all():
        return RegisteredPattern(kind, rest)
    if not colon or rest.startswith("//"):
        for kind, ending in FILE_KINDS.items():
            if re.search(ending + r"(\.gz)?$", pattern, re.IGNORECASE):
                return FilePattern(kind, pattern)
        example = f"{'tfrecord' if 'tfrecord' in pattern else 'jsonl'}:{pattern}"
        raise UserError(f'The pattern "{pattern}" has no kind. Put one in front, as in {example}.')
    if kind in FILE_KINDS:
        return FilePattern(kind, rest)
    if kind == "synthetic":
        return SyntheticPattern(_split(pattern, rest))
    if kind in kinds or kind in TRANSFORMS:
        return _parse_tfds(pattern, kind, rest)
    raise UserError(
        f'The pattern "{pattern}" has the unknown kind "{kind}" (known: {", ".join(kinds)}). '
        + f"{suggest(kind, kinds)} For one of your own, pass --import_modules."
    )


def _parse_tfds(pattern: str, kind: str, rest: str) -> TfdsPattern:
    name, *parts = rest.split("-")
    if not name or not parts:
        example = f"{kind}:{name.partition(',')[0] or 'NAME'}-train"
        raise UserError(f'The pattern "{pattern}" needs NAME-SPLIT, as in {example}.')
    split = _split(pattern, parts[0])
    options: dict[str, int] = {}
    for part in parts[1:]:
        option = re.fullmatch(r"(shard|take)_0*([1-9][0-9]*)", part)
        if not option:
            raise UserError(
                f'The pattern "{pattern}" has the option "{part}". '
                "Use shard_N or take_N, with N at least 1."
            )
        if option[1] in options:
            raise UserError(f'The pattern "{pattern}" has {option[1]}_N twice. Keep one.')
        options[option[1]] = int(option[2])

    transform = Transform()
    if kind != "tfds":
        base = re.split("[/:]", name)[0]
        transform = _transform(pattern, base)
        name = (transform.dataset or base) + name.removeprefix(base)
    return TfdsPattern(
        name,
        transform.splits.get(split, split),
        transform.required,
        shard=options.get("shard", 1),
        take=options.get("take"),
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
    if not TRANSFORMS[name].labelled:
        raise UserError(
            f'The pattern "{pattern}" is unlabelled text, and this version cannot pre-train. '
            "Set train_pattern to data with inputs and targets."
        )
    return TRANSFORMS[name]
