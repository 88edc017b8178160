"""TFDS prepares a data set and knows its splits; its files are then read like any others."""

import functools
import importlib.util
import inspect
import logging
import os
import re
from collections.abc import Iterator
from typing import Any

from pegasus import files
from pegasus.backend import tensorflow
from pegasus.data import file_source, index
from pegasus.data.blocks import DataFile, Part, Source
from pegasus.data.fields import Fields
from pegasus.data.formats.tfrecord import TfRecords
from pegasus.data.patterns import TfdsPattern
from pegasus.data.records import BadRecord, rows_of
from pegasus.data.selection import Selection
from pegasus.errors import UserError, suggest

_log = logging.getLogger(__name__)

# TFDS shuffles as it writes, so a few shards mix well, and the rest need no index yet.
_FILES_AT_ONCE = 8
# Their builders leave a line feed after the held-out targets and none after the training ones.
_STRAY_LINE_FEEDS = ("aeslc",)
_ELSEWHERE = "If it is prepared elsewhere, set TFDS_DATA_DIR."


def open_source(pattern: TfdsPattern, wanted: Fields) -> Source:
    builder = _builder(pattern.dataset)
    fields = _text_fields(pattern.dataset, builder.info, wanted)
    _prepare(pattern.dataset, builder)
    splits = builder.info.splits
    split_name = pattern.split.partition("[")[0]
    if split_name not in list(splits):
        raise UserError(
            f'TFDS "{pattern.dataset}" has no split "{split_name}". '
            f"Use one of: {', '.join(splits)}."
        )
    records = TfRecords(fields, pattern.required, builder.name in _STRAY_LINE_FEEDS)
    parts = []
    for shard in splits[pattern.split].file_instructions:
        # A prepared version does not change, and TFDS records the size of its split.
        stamp = f"{builder.info.full_name} {split_name} {splits[split_name].num_bytes} {fields}"
        file = _shard(files.Path(shard.filename), records, stamp)
        if pattern.required:  # Only a scan can tell how many examples pass.
            parts.append(file.whole())
        else:
            parts.append(Part(file, range(shard.skip, shard.skip + shard.take)))
    return Source(parts, _FILES_AT_ONCE).subset(pattern.shard, pattern.take)


def _shard(path: files.Path, records: TfRecords, stamp: str) -> DataFile:
    def make_index() -> index.Index:
        with file_source.reported(path), path.open("rb") as stream:
            skipped = index.Skipped()
            pairs = index.well_formed(str(path), rows_of(stream, records), None, skipped)
            return index.build(pairs, stream.tell, Selection(), skipped, even_blocks=True)

    read = functools.partial(file_source.read_spans, path)
    return DataFile(str(path), records, Selection(), read, make_index, stamp=stamp)


def _builder(name: str) -> Any:
    if tensorflow.is_installed():
        tensorflow.require("TFDS")  # Before TFDS imports it, noisily.
    import tensorflow_datasets as tfds

    try:
        return tfds.builder(name)
    except tfds.core.DatasetNotFoundError:
        nearest = suggest(name, tfds.list_builders(with_community_datasets=False))
        raise UserError(
            f'TFDS has no data set "{name}". {nearest} For one of your own, set TFDS_DATA_DIR.'
        ) from None
    except Exception as error:  # TFDS has no common type for a wrong config or version.
        raise UserError(
            f'TFDS cannot open "{name}": {_first_line(error)} Check its config and version.'
        ) from error


def _text_fields(name: str, info: Any, wanted: Fields) -> tuple[str, ...]:
    columns, keys = list(_text_features(info.features)), tuple(info.supervised_keys or ())
    if len(keys) == 2 and all(key in columns for key in keys):
        is_named = wanted.insists or any(field in columns for field in wanted.names)
        own = wanted.names if is_named else ("", "")
        as_documents = wanted.takes_documents and own[0] and not own[1]
        wanted = Fields(
            (own[0] or keys[0], own[1] or keys[1]), wanted.labelled and not as_documents
        )
    try:
        chosen = wanted.choose(columns)
    except BadRecord as error:
        raise UserError(f'Among the text features of TFDS "{name}", {error}') from None
    wanted.warn_of_others(f'TFDS "{name}"', chosen)
    return chosen


def _text_features(feature: Any, path: str = "") -> Iterator[str]:
    """Yields the names that a tf.Example has them under."""
    import tensorflow_datasets as tfds

    if isinstance(feature, tfds.features.Sequence):
        yield from _text_features(feature.feature, path)
    elif isinstance(feature, tfds.features.FeaturesDict):
        for name, inner in feature.items():
            yield from _text_features(inner, f"{path}/{name}".lstrip("/"))
    elif isinstance(feature, tfds.features.Tensor) and feature.np_dtype in (object, str):
        yield path


def _prepare(name: str, builder: Any) -> None:
    import tensorflow_datasets as tfds

    if not builder.is_prepared():
        if _needs_beam(builder) and not importlib.util.find_spec("apache_beam"):
            raise UserError(
                f'TFDS needs Apache Beam to prepare "{name}". Run `pip install apache-beam` and '
                f"`tfds build {name}`, for a large set on a Beam cluster. {_ELSEWHERE}"
            )
        # Said now as well, because without a network TFDS retries for minutes.
        _log.info('Downloading TFDS "%s" to %s. %s', name, builder.data_dir, _ELSEWHERE)
        try:
            builder.download_and_prepare()
        except Exception as error:  # Each data set's own code decides what is raised.
            manual = builder.MANUAL_DOWNLOAD_INSTRUCTIONS
            fix = f"Try `tfds build {name}`."
            if manual:
                directory = os.path.join(builder.data_dir_root, "downloads/manual")
                fix = f"It needs a download by hand, into {directory}: {' '.join(manual.split())}"
            raise UserError(
                f'TFDS cannot prepare "{name}": {_first_line(error)} {fix} {_ELSEWHERE}'
            ) from error
    if builder.info.file_format not in (None, tfds.core.FileFormat.TFRECORD):
        raise UserError(
            f'TFDS "{name}" is stored as {builder.info.file_format.value}. Prepare it with '
            f"`tfds build {name} --file_format=tfrecord` in another TFDS_DATA_DIR."
        )


def _needs_beam(builder: Any) -> bool:
    """A builder does not declare it, and fails for it only after downloading everything."""
    try:
        return bool(re.search(r"\bbeam\.\w", inspect.getsource(type(builder))))
    except (OSError, TypeError):
        return False


def _first_line(error: Exception) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[0].rstrip(".") + "."
