"""The exports that a run makes, each in export/FORMAT/STEP."""

import itertools
import logging
import re
from collections.abc import Callable

from pegasus import files
from pegasus.checkpoints.run_directory import RunDirectory
from pegasus.checkpoints.trained import TrainedModel
from pegasus.export import formats
from pegasus.export.destination import Destination
from pegasus.export.exporting import export
from pegasus.params.schema import Params
from pegasus.text.vocabulary import Vocabulary
from pegasus.training.options import ExportOptions

_log = logging.getLogger(__name__)


class Exports:
    """Goes by what is on disk, so a restart makes the export that a kill prevented."""

    def __init__(self, run: RunDirectory, options: ExportOptions, is_chief: bool) -> None:
        self._run, self._options = run, options
        self._writers = {name: formats.writer(name) for name in options.export_format if is_chief}

    def check(self, params: Params, vocabulary: Vocabulary) -> None:
        """Before the first step, rather than after the last."""
        for writer in self._writers.values():
            writer.check(params, vocabulary)

    def of_the_best(self, open_model: Callable[[files.Path], TrainedModel]) -> None:
        best = self._run.best() if self._writers and self._options.export_when == "best" else None
        if best and self._run.checkpoints.has(best["step"]):
            self._make(best["step"], open_model)

    def of_the_end(self, step: int, open_model: Callable[[files.Path], TrainedModel]) -> None:
        if self._options.export_when != "best":
            self._make(step, open_model)

    def forget_after(self, step: int) -> None:
        """Those steps are about to be taken again, and a server goes by the highest number."""
        with self._run.writing():
            for name in formats.NAMES:
                for partial in files.named(self._home(name), ".*.partial"):
                    files.remove(partial)
                for later in (other for other in self._steps(name) if other > step):
                    self._set_aside(self._home(name) / str(later))

    def clear(self) -> None:
        for name in formats.NAMES:
            self._delete(name, self._steps(name))

    def _make(self, step: int, open_model: Callable[[files.Path], TrainedModel]) -> None:
        missing = [name for name in self._writers if not self._at(name, step).is_whole()]
        if missing:
            trained = open_model(self._run.checkpoints.at(step))
            for name in missing:
                export(trained, name, self._at(name, step))
        if keep := self._options.keep_export_max:
            for name in self._writers:
                others = [other for other in self._steps(name) if other != step]
                self._delete(name, others[: max(len(others) + 1 - keep, 0)])

    def _delete(self, name: str, steps: list[int]) -> None:
        with self._run.writing():
            for step in steps:
                path = self._home(name) / str(step)
                if others := self._at(name, step).foreign_files():
                    _log.warning("Keeping %s, since it holds %s.", path, others[0])
                elif files.is_remote(path):
                    files.remove(path)
                else:  # Hidden first, so that no server finds a part of it.
                    files.remove(path.rename(path.with_name(f".{step}.partial")))

    def _set_aside(self, path: files.Path) -> None:
        names = (f"{path.name}{'.abandoned' * count}" for count in itertools.count(1))
        path.rename(next(new for new in map(path.with_name, names) if not new.exists()))

    def _steps(self, name: str) -> list[int]:
        names = (path.name.rstrip("/") for path in files.named(self._home(name), "*"))
        return sorted(int(found) for found in names if re.fullmatch("0|[1-9][0-9]*", found))

    def _at(self, name: str, step: int) -> Destination:
        return Destination(self._home(name) / str(step), "--model_dir")

    def _home(self, name: str) -> files.Path:
        return self._run.path / "export" / name
