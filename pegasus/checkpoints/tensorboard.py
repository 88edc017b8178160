"""Event files for TensorBoard."""

import io
import itertools
import os
import socket
import time
from collections.abc import Mapping

# These parts of TensorBoard import no TensorFlow. Its own writers do, wherever that is installed.
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.plugins.scalar.summary_v2 import scalar_pb
from tensorboard.plugins.text.summary_v2 import text_pb
from tensorboard.summary.writer.record_writer import RecordWriter

from pegasus import files

_NUMBERS = itertools.count()


class TensorBoardWriter:
    """Writes one event file for each subdirectory, since TensorBoard follows only the newest."""

    def __init__(self, directory: files.Path) -> None:
        self._directory = directory
        self._files: dict[str, files.Path] = {}

    def write(self, subdirectory: str, step: int, values: Mapping[str, float | str]) -> None:
        """Writes scalars, and texts that TensorBoard shows as Markdown."""
        now, events = time.time(), []
        if subdirectory not in self._files:
            name = f"{int(now)}.{socket.gethostname()}.{os.getpid()}.{next(_NUMBERS)}"
            (self._directory / subdirectory).mkdir(parents=True, exist_ok=True)
            self._files[subdirectory] = (
                self._directory / subdirectory / f"events.out.tfevents.{name}"
            )
            events.append(Event(wall_time=now, file_version="brain.Event:2"))
        for tag, value in values.items():
            summary = (text_pb if isinstance(value, str) else scalar_pb)(tag, value)
            events.append(Event(wall_time=now, step=step, summary=summary))
        records = io.BytesIO()
        for event in events:
            RecordWriter(records).write(event.SerializeToString())
        files.append(self._files[subdirectory], records.getvalue())

    def close(self) -> None:
        """Makes later values go to new files."""
        self._files.clear()
