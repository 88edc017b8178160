"""The callback that logs a run's params, metrics and scores to MLflow."""

import contextlib
import hashlib
import logging
import os
import textwrap
import time
from collections.abc import Iterator, Mapping
from typing import Any

from pegasus import environment, files, redaction
from pegasus.errors import UserError
from pegasus.evaluation import metrics as score_names
from pegasus.params import extensions, overrides, saved
from pegasus.training.callbacks import Callback, RunContext

_log = logging.getLogger(__name__)

# A hash of the run's directory, by which a resume finds its MLflow run again.
_RUN_TAG = "pegasus.run"


@extensions.CALLBACKS.register("mlflow", built_in=True)
class MlflowCallback(Callback):
    """Uses MLflow's own settings, such as MLFLOW_TRACKING_URI and MLFLOW_EXPERIMENT_NAME."""

    def __init__(self) -> None:
        self._mlflow = environment.require_extra("mlflow", "mlflow", "--callbacks=mlflow")
        self._run_id = ""

    def on_train_begin(self, context: RunContext) -> None:
        self._run_id = ""
        try:
            self._client = self._mlflow.MlflowClient()
            run = self._find_or_create_run(context)
            self._run_id = run.info.run_id
            self._client.update_run(self._run_id, "RUNNING")
            self._log_params(context, run.data.params)
        except Exception as error:  # Each kind of store has errors of its own.
            raise UserError(
                f"Cannot start logging to MLflow ({_cause(error)}). Check MLFLOW_TRACKING_URI and "
                "MLFLOW_EXPERIMENT_NAME, or remove --callbacks=mlflow."
            ) from error

    def on_log(self, context: RunContext, metrics: Mapping[str, float]) -> None:
        self._log_metrics(context.step, metrics)

    def on_evaluate(self, context: RunContext, results: Mapping[str, Mapping[str, Any]]) -> None:
        scores = {f"{name}/{k}": r[k] for name, r in results.items() for k in score_names.ALL}
        self._log_metrics(context.step, scores)

    def on_train_end(self, context: RunContext) -> None:
        self._end("FINISHED")

    def on_exception(self, context: RunContext, error: BaseException) -> None:
        self._end("KILLED" if isinstance(error, KeyboardInterrupt) else "FAILED")

    def _find_or_create_run(self, context: RunContext) -> Any:
        client, path = self._client, context.model_dir
        if not (experiment_id := os.environ.get("MLFLOW_EXPERIMENT_ID")):
            name = os.environ.get("MLFLOW_EXPERIMENT_NAME") or "pegasus"
            known = client.get_experiment_by_name(name)
            experiment_id = known.experiment_id if known else client.create_experiment(name)
        path = path if files.is_remote(path) else os.path.realpath(path)
        key = hashlib.sha256(os.fsencode(path)).hexdigest()
        if context.resume:
            query, newest = f"tags.`{_RUN_TAG}` = '{key}'", ["start_time DESC"]
            for run in client.search_runs([experiment_id], query, order_by=newest, max_results=1):
                return run
        tags = {_RUN_TAG: key, "pegasus.model_dir": path}
        return client.create_run(experiment_id, tags=tags, run_name=os.path.basename(path))

    def _log_params(self, context: RunContext, logged: Mapping[str, str]) -> None:
        """MLflow's params cannot change, so one that a resume has changed becomes a tag."""
        values = saved.recorded(context.params) | {"num_shards": context.options.device.num_shards}
        texts = {k: v if isinstance(v, str) else overrides.spell(v) for k, v in values.items()}
        entities = self._mlflow.entities
        self._client.log_batch(
            self._run_id,
            params=[entities.Param(k, text) for k, text in texts.items() if k not in logged],
            tags=[
                entities.RunTag(f"resumed.{context.step}.{k}", text)
                for k, text in texts.items()
                if logged.get(k, text) != text
            ],
        )

    def _log_metrics(self, step: int, values: Mapping[str, float]) -> None:
        now = int(1000 * time.time())
        batch = [self._mlflow.entities.Metric(k, value, now, step) for k, value in values.items()]
        with _failure_tolerated():
            self._client.log_batch(self._run_id, batch)

    def _end(self, status: str) -> None:
        if self._run_id:
            with _failure_tolerated():
                self._client.set_terminated(self._run_id, status)


@contextlib.contextmanager
def _failure_tolerated() -> Iterator[None]:
    """The run's directory has every figure, so an outage of MLflow need not stop training."""
    try:
        yield
    except Exception as error:
        _log.warning("Cannot log to MLflow (%s). Training goes on.", _cause(error))


def _cause(error: Exception) -> str:
    return textwrap.shorten(redaction.redacted(f"{type(error).__name__}: {error}"), 300)
