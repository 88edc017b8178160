"""The model that `pegasus.load` and `pegasus.train` return."""

import contextlib
import os
from collections.abc import Sequence

from pegasus import files, terminal
from pegasus.api import evaluation, memory
from pegasus.api.request import Location, Selection, listed
from pegasus.api.results import Results
from pegasus.checkpoints import store
from pegasus.errors import UserError
from pegasus.evaluation import sets
from pegasus.evaluation.outputs import stored_scores
from pegasus.export import check_format, destination, load_writer
from pegasus.inference.summarizer import Summarizer


class Model(Summarizer):
    def __init__(self, selection: Selection) -> None:
        super().__init__(selection.trained, selection.device)
        selection.selector.say_if_another_is_best(selection.place)
        self.selection, self._saved_at = selection, _saved_at(selection.place)

    def __repr__(self) -> str:
        return f"<pegasus model {self.selection.trained}>"

    def evaluate(
        self,
        data: memory.Data = "dev",
        *,
        metrics: Sequence[str] = (),
        group_by: str = "",
        full: bool = False,
        enable_logging: bool = True,
        results: Location | None = None,
        report: Location | None = None,
        per_example: Location | None = None,
    ) -> Results:
        """Scores `data`, or the run's own "dev", "test" or "train" set, as `evaluate` does."""
        self.check_unchanged()
        with memory.as_pattern("data", data) as pattern, terminal.log_shown():
            (scored,) = evaluation.evaluate(
                self.selection,
                [pattern if pattern in sets.OWN else f"data={pattern}"],
                listed(metrics),
                group_by=group_by,
                full=full,
                enable_logging=enable_logging,
                results=results,
                report=report,
                per_example=per_example,
            )
            return Results.of_evaluation(scored)

    def export(self, format: str, output: Location) -> None:
        self.check_unchanged()
        with terminal.log_shown():
            export(self.selection, format, output)

    def check_unchanged(self) -> None:
        """Otherwise these weights would be given the scores and records of others."""
        if _saved_at(self.selection.place) != self._saved_at:
            raise UserError(
                f"{self.selection.place} has been replaced or deleted since this model was "
                "loaded. Load the run again."
            )


def export(model: Selection, name: str, output: Location) -> None:
    check_format(name)
    if not output:
        raise UserError("--output is empty. Name a directory.")
    path = files.user_path(os.fspath(output))
    destination.Destination(path, "--output").check()
    load_writer(name)
    trained = model.trained
    model.selector.say_if_another_is_best(trained.place)
    taken = model.request.files_in_use(trained.params)
    place = destination.Destination(path, "--output", taken)
    destination.export(trained, name, place, stored_scores(trained))


def _saved_at(place: object) -> float | None:
    if isinstance(place, files.Path):
        with contextlib.suppress(UserError), files.reported(f"read {place}", ""):
            file = store.commit_file(place)
            # epath would round a local file's time to seconds.
            return file.stat().mtime if files.is_remote(file) else os.path.getmtime(file)
    return None
