"""Event files for TensorBoard."""

from collections.abc import Mapping

from pegasus import files
from pegasus.backend import tf


class Boards:
    """Keeps a writer for each subdirectory, since TensorBoard follows only its newest file."""

    def __init__(self, directory: files.Path) -> None:
        self._directory = directory
        self._writers: dict[str, tf.summary.SummaryWriter] = {}
        self._scalar = tf.summary.scalar  # Loads TensorBoard now, and not in a timed interval.

    def write(self, subdirectory: str, step: int, values: Mapping[str, float | str]) -> None:
        """A text is shown as Markdown."""
        if subdirectory not in self._writers:
            path = str(self._directory / subdirectory)
            self._writers[subdirectory] = tf.summary.create_file_writer(path)
        with self._writers[subdirectory].as_default(step):
            for tag, value in values.items():
                (tf.summary.text if isinstance(value, str) else self._scalar)(tag, value)
        self._writers[subdirectory].flush()

    def close(self) -> None:
        while self._writers:
            self._writers.popitem()[1].close()
