"""TFDS prepares a data set and knows its splits; its files are then read like any others."""

import contextlib
import dataclasses
import functools
import importlib.metadata
import importlib.util
import inspect
import logging
import re
import shlex
import tempfile
from collections.abc import Iterator
from typing import Any

from pegasus import environment, files, quiet_tensorflow
from pegasus.data.formats import BadRecord, rows_of
from pegasus.data.formats.fields import Fields
from pegasus.data.formats.selection import Selection
from pegasus.data.formats.tfrecord import TfRecords
from pegasus.data.sources import user_files
from pegasus.data.sources.blocks import DataFile, Part, Source
from pegasus.data.sources.index import Index, RowFilter, Skipped, build_index, well_formed
from pegasus.data.sources.patterns import TfdsPattern
from pegasus.errors import Failure, UserError, suggest

_log = logging.getLogger(__name__)

# TFDS shuffles as it writes, so a few shards mix well, and the rest need no index yet.
_FILES_AT_ONCE = 8
# Their builders leave a line feed after the held-out targets and none after the training ones.
_STRAY_LINE_FEEDS = ("aeslc",)
_ELSEWHERE = "If it is prepared elsewhere, set TFDS_DATA_DIR."
# GitHub's archive no longer has the checksum that TFDS pins, so these are checked instead.
_AESLC_SIZES = {"train": 14_436, "validation": 1_960, "test": 1_906}
_AESLC_ARCHIVE = "AESLC-master.zip"
# What these import besides Beam, but only after downloading everything.
_WITH_BEAM = {"c4": ("langdetect", "tldextract"), "wikipedia": ("mwparserfromhell", "mwxml")}
# The one that TFDS pins. Its big_patent and c4 cannot load their NLTK data with a current one.
_OLD_NLTK = "3.8.1"


def is_prepared(pattern: TfdsPattern) -> bool:
    return bool(_builder(pattern.dataset).is_prepared())


def open_source(pattern: TfdsPattern, wanted: Fields, refuses_lists: bool = False) -> Source:
    builder = _builder(pattern.dataset)
    split_name, config = pattern.split.partition("[")[0], pattern.dataset.partition("/")[2]
    if f"{config}-{split_name}" in builder.builder_configs:  # Or we would download another one.
        raise UserError(
            f'"{config}-{split_name}" is a config, and the pattern needs a split after it, as in '
            f"{pattern.dataset}-{split_name}-train."
        )
    selection = _text_fields(pattern.dataset, builder.info, wanted)
    is_a_list = dict(_text_features(builder.info.features))
    if refuses_lists and any(map(is_a_list.get, [selection.target or "", *selection.references])):
        raise UserError(
            f'The target of TFDS "{pattern.dataset}" is a list. If its texts are the sentences of '
            "one summary, set target_lists=sentences. If each is a summary of its own, set "
            "target_lists=references."
        )
    _prepare(pattern.dataset, builder)
    splits = builder.info.splits
    if split_name not in list(splits):
        raise UserError(
            f'TFDS "{pattern.dataset}" has no split "{split_name}". '
            f"Use one of: {', '.join(splits)}."
        )
    records = TfRecords(selection, pattern.required, builder.name in _STRAY_LINE_FEEDS)
    parts, fields = [], f"{selection.names}{selection.template}{'0' * selection.takes_first_target}"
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
    def make_index() -> Index:
        with user_files.reported(path), path.open("rb") as stream:
            skipped = Skipped()
            pairs = well_formed(str(path), rows_of(stream, records), None, skipped)
            return build_index(pairs, stream.tell, RowFilter(), skipped, even_blocks=True)

    read = functools.partial(user_files.read_spans, path)
    return DataFile(str(path), records, RowFilter(), read, make_index, stamp=stamp)


def _builder(name: str) -> Any:
    environment.set_defaults()  # For TensorFlow, which TFDS imports only if it has to.
    tfds: Any = None
    with contextlib.suppress(ImportError):
        tfds = importlib.import_module("tensorflow_datasets")
    if not hasattr(tfds, "core"):  # It logs a failure to import, and goes on without its contents.
        quiet_tensorflow.load("TFDS")
        raise UserError("TFDS cannot be imported. Run `pip install tensorflow-datasets`.")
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


def _text_fields(name: str, info: Any, wanted: Fields) -> Selection:
    columns, keys = list(dict(_text_features(info.features))), tuple(info.supervised_keys or ())
    if len(keys) == 2 and all(key in columns for key in keys):
        is_named = wanted.insists or any(field in columns for field in wanted.names)
        own = wanted.names if is_named else ("", "")
        as_documents = wanted.takes_documents and (own[0] or wanted.template) and not own[1]
        wanted = dataclasses.replace(
            wanted,
            names=(own[0] or keys[0], own[1] or keys[1]),
            labelled=wanted.labelled and not as_documents,
            takes_documents=False,
        )
    try:
        chosen = wanted.choose(columns)
    except BadRecord as error:
        raise UserError(f'Among the text features of TFDS "{name}", {error}') from None
    wanted.log_substitutes(f'TFDS "{name}"', chosen)
    return chosen


def _text_features(feature: Any, path: str = "") -> Iterator[tuple[str, bool]]:
    """Yields the names that a tf.Example has them under, and whether each holds a list."""
    import tensorflow_datasets as tfds

    if isinstance(feature, tfds.features.Sequence):
        yield from ((name, True) for name, _ in _text_features(feature.feature, path))
    elif isinstance(feature, tfds.features.FeaturesDict):
        for name, inner in feature.items():
            yield from _text_features(inner, f"{path}/{name}".lstrip("/"))
    elif isinstance(feature, tfds.features.Tensor) and feature.np_dtype in (object, str):
        yield path, bool(feature.shape)


def _prepare(name: str, builder: Any) -> None:
    import tensorflow_datasets as tfds

    if not builder.is_prepared():
        quiet_tensorflow.load(f'Preparing TFDS "{name}"')
        _check_preparable(name, builder)
        # Said now as well, because without a network TFDS retries for minutes.
        _log.info('Downloading TFDS "%s" to %s. %s', name, builder.data_dir, _ELSEWHERE)
        try:
            (_download_aeslc if builder.name == "aeslc" else _download)(builder)
        except Exception as error:  # Each data set's own code decides what is raised.
            raise (Failure if _is_the_networks(error) else UserError)(
                f'TFDS cannot prepare "{name}": {_cause_and_fix(builder, error)} {_ELSEWHERE}'
            ) from error
    if builder.info.file_format not in (None, tfds.core.FileFormat.TFRECORD):
        raise UserError(
            f'TFDS "{name}" is stored as {builder.info.file_format.value}, not as TFRecord. Set '
            "TFDS_DATA_DIR to another directory, and a public set is prepared there anew. Write "
            'one of your own again with file_format="tfrecord".'
        )


def _check_preparable(name: str, builder: Any) -> None:
    if builder.data_path.exists():  # TFDS would prepare nothing, and report no error.
        raise UserError(
            f'TFDS cannot prepare "{name}": {builder.data_dir} exists but has no '
            f"dataset_info.json. Move that directory away and run again. {_ELSEWHERE}"
        )
    if builder.name == "wikipedia":
        newest = builder.BUILDER_CONFIGS[0]
        if builder.builder_config.date < newest.date:
            raise UserError(
                f'TFDS cannot prepare "{name}": that dump is no longer published. Name the '
                f"newest that TFDS knows, as in wikipedia/{newest.name}. {_ELSEWHERE}"
            )
    if _needs_beam(builder) and (commands := _beam_setup(builder.name)):
        # Not `tfds build`, which needs yet more packages only to start.
        raise UserError(
            f'TFDS prepares "{name}" with Apache Beam, and is not set up for it. Run '
            f"`{' && '.join(commands)}` and then this command again. "
            f"A set as large as c4 also needs a Beam cluster. {_ELSEWHERE}"
        )


def _beam_setup(name: str) -> list[str]:
    """Returns the commands that have yet to be run."""
    modules = ("apache_beam", *_WITH_BEAM.get(name, ()))
    missing = [each.replace("_", "-") for each in modules if not importlib.util.find_spec(each)]
    nltk = importlib.metadata.distribution("nltk")
    if name in ("big_patent", "c4") and nltk.version != _OLD_NLTK:
        missing.append(f"nltk=={_OLD_NLTK}")
    commands = [f"pip install {' '.join(missing)}"] if missing else []
    data = files.Path(str(nltk.locate_file("nltk/nltk_data")))  # The builder looks nowhere else.
    if name == "big_patent" and not (data / "corpora/words/en").exists():
        commands.append(f"python -m nltk.downloader -d {shlex.quote(str(data))} words")
    return commands


def _download(builder: Any, download_dir: str | None = None) -> None:
    import tensorflow_datasets as tfds

    # Where Google's bucket is out of reach, asking it for a copy only delays the download.
    config = tfds.download.DownloadConfig(try_download_gcs=False)
    builder.download_and_prepare(
        download_dir=download_dir, download_config=config, file_format="tfrecord"
    )


def _download_aeslc(builder: Any) -> None:
    """Checks the sizes before TFDS gives the set its final name, so a wrong one never has it."""
    generate, by_hand = builder._download_and_prepare, _manual_dir(builder) / _AESLC_ARCHIVE

    def generate_and_check(dl_manager: Any, download_config: Any) -> None:
        # Clearing the builder's is not enough: managers share every checksum that one has seen.
        dl_manager._url_infos = {}
        if by_hand.exists():  # TFDS knows the name of this file only from the checksum.
            dl_manager.download_and_extract = lambda _: dl_manager.extract(by_hand)
        generate(dl_manager=dl_manager, download_config=download_config)
        sizes = {split: builder.info.splits[split].num_examples for split in _AESLC_SIZES}
        if sizes != _AESLC_SIZES:
            found, wanted = (
                ", ".join(f"{count:,} {split}" for split, count in counts.items())
                for counts in (sizes, _AESLC_SIZES)
            )
            raise ValueError(f"Its archive has {found} examples, and the corpus has {wanted}.")

    builder._download_and_prepare = generate_and_check
    # With no checksum, TFDS would take a bad archive from its own cache for ever.
    with tempfile.TemporaryDirectory(prefix="aeslc-") as download_dir:
        _download(builder, download_dir)


def _cause_and_fix(builder: Any, error: Exception) -> str:
    import tensorflow_datasets as tfds

    cause, manual_dir = _first_line(error), _manual_dir(builder)
    if isinstance(error, ImportError):
        return f"{cause} Install the package that has this module, and run again."
    if isinstance(error, tfds.download.download_manager.NonMatchingChecksumError):
        return (
            f"{cause.removesuffix(':.')}. The file is damaged, or has changed at its source. "
            "Delete it and run again. If that fails too, a later TFDS may know the new file: "
            "`pip install --upgrade tensorflow-datasets`."
        )
    if builder.name == "aeslc":
        by_hand = manual_dir / _AESLC_ARCHIVE
        if by_hand.exists():
            return f"{cause} Replace {by_hand}, or delete it to have it downloaded."
        return (
            f"{cause} Nothing was kept, so run again to download it anew. If that fails too, "
            f"save a complete archive of github.com/ryanzhumich/AESLC as {by_hand}."
        )
    if manual := builder.MANUAL_DOWNLOAD_INSTRUCTIONS:
        return f"{cause} It needs a download by hand, into {manual_dir}: {' '.join(manual.split())}"
    return f"{cause} If the network or the disk was at fault, run again."


def _is_the_networks(error: Exception) -> bool:
    requests = importlib.import_module("requests").exceptions
    lost = requests.ConnectionError | requests.Timeout | requests.ChunkedEncodingError
    is_down = re.search(r"HTTP code: (429|5\d\d)", str(error))
    return isinstance(error, lost) or bool(is_down) or files.may_pass(error)


def _manual_dir(builder: Any) -> files.Path:
    return files.Path(builder.data_dir_root) / "downloads/manual"


def _needs_beam(builder: Any) -> bool:
    """Searches the builder's source, since it would fail for Beam only after its download."""
    try:
        return bool(re.search(r"\bbeam\.\w", inspect.getsource(type(builder))))
    except (OSError, TypeError):
        return False


def _first_line(error: Exception) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[0].rstrip(".") + "."
