"""TFDS prepares a data set and knows its splits; its files are then read like any others."""

import logging
from typing import Any

from pegasus import files
from pegasus.data.blocks import DataFile, Part, Source
from pegasus.data.patterns import TfdsPattern
from pegasus.data.tfrecord import TfRecords
from pegasus.errors import UserError, suggest

_log = logging.getLogger(__name__)

# TFDS shuffles as it writes, so a few shards mix well, and the rest need no index yet.
_FILES_AT_ONCE = 8
# Their builders leave a line feed after the held-out targets and none after the training ones.
_STRAY_LINE_FEEDS = ("aeslc",)


def open_source(pattern: TfdsPattern) -> Source:
    builder = _builder(pattern.dataset)
    fields = _text_fields(pattern.dataset, builder.info)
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
        file = DataFile.at(files.Path(shard.filename), records)
        # A prepared version does not change, and TFDS records the size of its split.
        file.stamp = f"{builder.info.full_name} {split_name} {splits[split_name].num_bytes}"
        if pattern.required:  # Only a scan can tell how many examples pass.
            parts.append(Part(file, range(file.index.examples)))
        else:
            parts.append(Part(file, range(shard.skip, shard.skip + shard.take)))
    return Source(parts, _FILES_AT_ONCE).subset(pattern.shard, pattern.take)


def _builder(name: str) -> Any:
    import pegasus.backend  # noqa: F401  Before TFDS imports TensorFlow, noisily.

    # isort: split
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


def _text_fields(name: str, info: Any) -> tuple[str, ...]:
    keys = tuple(info.supervised_keys or ())
    if len(keys) != 2 or not all(_is_text(info.features, key) for key in keys):
        raise UserError(
            f'TFDS "{name}" does not pair an input text with a target text (its supervised keys '
            f"are {info.supervised_keys}). Write the two fields to a jsonl: file."
        )
    return keys


def _is_text(features: Any, key: object) -> bool:
    import tensorflow_datasets as tfds

    if not isinstance(key, str) or not isinstance(features[key], tfds.features.Tensor):
        return False
    return bool(features[key].shape == () and features[key].np_dtype in (object, str))


def _prepare(name: str, builder: Any) -> None:
    import tensorflow_datasets as tfds

    if not builder.is_prepared():
        # Said now as well, because without a network TFDS retries for minutes.
        elsewhere = "If it is prepared elsewhere, set TFDS_DATA_DIR."
        _log.info('Downloading TFDS "%s" to %s. %s', name, builder.data_dir, elsewhere)
        try:
            builder.download_and_prepare()
        except Exception as error:  # Each data set's own code decides what is raised.
            manual = builder.MANUAL_DOWNLOAD_INSTRUCTIONS
            fix = " ".join(manual.split()) if manual else f"Try `tfds build {name}`."
            raise UserError(
                f'TFDS cannot prepare "{name}": {_first_line(error)} {fix} {elsewhere}'
            ) from error
    if builder.info.file_format not in (None, tfds.core.FileFormat.TFRECORD):
        raise UserError(
            f'TFDS "{name}" is stored as {builder.info.file_format.value}. Prepare it with '
            f"`tfds build {name} --file_format=tfrecord` in another TFDS_DATA_DIR."
        )


def _first_line(error: Exception) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[0].rstrip(".") + "."
