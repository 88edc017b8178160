"""The callback that exports a run's model, into export/FORMAT/STEP."""

import itertools
import logging
import re
from collections.abc import Mapping
from typing import Any

from pegasus import files
from pegasus.checkpoints.run_directory import RunDirectory
from pegasus.evaluation.outputs import stored_scores
from pegasus.export import FORMATS, load_writer
from pegasus.export.destination import Destination, export
from pegasus.training.callbacks import Callback, RunContext
from pegasus.training.callbacks.evaluation import model_at

_log = logging.getLogger(__name__)


class Exporting(Callback):
    """Looks at what is on disk, so a restart makes the export that a kill prevented."""

    def __init__(self, context: RunContext) -> None:
        self._options, self._exports = context.options.exports, RunExports(context.run)
        self._formats = self._options.export_format if context.is_chief else ()

    def on_train_begin(self, context: RunContext) -> None:
        """A model that a format cannot hold is refused now, rather than after the last step."""
        for name in self._formats:
            load_writer(name).check(context.params, context.get_vocabulary())

    def on_evaluate(self, context: RunContext, results: Mapping[str, Mapping[str, Any]]) -> None:
        # Before the model is built, exports of abandoned steps have not been set aside yet.
        if context.state:
            self._export_best(context)

    def on_train_end(self, context: RunContext) -> None:
        self._export_best(context)
        if self._options.export_when == "end" and context.step:
            self._export(context, context.step)

    def _export_best(self, context: RunContext) -> None:
        best = context.run.best() if self._formats and self._options.export_when == "best" else None
        if best and context.run.checkpoints.has(best["step"]):
            self._export(context, best["step"])

    def _export(self, context: RunContext, step: int) -> None:
        exports = self._exports
        if missing := [name for name in self._formats if not exports.at(name, step).is_whole()]:
            trained = model_at(context, step)
            scores = stored_scores(trained)
            for name in dict.fromkeys(missing):
                export(trained, name, exports.at(name, step), scores)
        for name in self._formats if self._options.keep_export_max else ():
            exports.rotate(name, step, self._options.keep_export_max)


class _InARun(Destination):
    def __init__(self, path: files.Path, run: RunDirectory) -> None:
        super().__init__(path, "--model_dir")
        self._run = run

    def check(self) -> None:
        """An export checks when it begins, and again before it is put in place."""
        self._run.check_lock()
        super().check()


class RunExports:
    """The exports in a run's directory."""

    def __init__(self, run: RunDirectory) -> None:
        self._run = run

    def rotate(self, name: str, newest: int, keep: int) -> None:
        others = [other for other in self._steps(name) if other != newest]
        self._delete(name, others[: max(len(others) + 1 - keep, 0)])

    def forget_after(self, step: int) -> None:
        """Sets later exports aside, since a server would take the one with the highest number."""
        with self._run.writing():
            for name in FORMATS:
                for partial in files.named(self._home(name), ".*.partial"):
                    files.remove(partial)
                for later in (other for other in self._steps(name) if other > step):
                    self._set_aside(self._home(name) / str(later))

    def clear(self) -> None:
        for name in FORMATS:
            self._delete(name, self._steps(name))

    def _delete(self, name: str, steps: list[int]) -> None:
        for step in steps:
            with self._run.writing():
                path = self._home(name) / str(step)
                if others := self.at(name, step).foreign_files():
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

    def at(self, name: str, step: int) -> Destination:
        return _InARun(self._home(name) / str(step), self._run)

    def _home(self, name: str) -> files.Path:
        return self._run.path / "export" / name
