"""The callback that logs a run's params, metrics and scores to MLflow."""

import contextlib
import functools
import hashlib
import logging
import os
import queue
import textwrap
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from pegasus import environment, files, redaction
from pegasus.errors import Outage, UserError
from pegasus.evaluation import metrics as score_names
from pegasus.params import extensions, overrides, saved
from pegasus.training.callbacks import Callback, RunContext

_log = logging.getLogger(__name__)

# A hash of the run's directory, by which a resume finds its MLflow run again.
_RUN_TAG = "pegasus.run"
# By its own defaults, MLflow's client tries a server that is down for four minutes.
_AT_THE_START = {"MLFLOW_HTTP_REQUEST_MAX_RETRIES": "2", "MLFLOW_HTTP_REQUEST_TIMEOUT": "15"}
_RETRY_SECONDS = 2.0
_LAST_WAIT_SECONDS = 10.0  # For each answer, once training has ended.


@extensions.CALLBACKS.add("mlflow")
class MlflowCallback(Callback):
    """Uses MLflow's own settings, such as MLFLOW_TRACKING_URI and MLFLOW_EXPERIMENT_NAME."""

    def __init__(self) -> None:
        self._mlflow = environment.require_extra("mlflow", "mlflow", "--callbacks=mlflow")
        self._sender: _Sender | None = None

    def on_train_begin(self, context: RunContext) -> None:
        try:
            with _by_default(_AT_THE_START):
                self._client = self._mlflow.MlflowClient()
                run = self._find_or_create_run(context)
                self._run_id, self._sender = run.info.run_id, _Sender()
                self._client.update_run(self._run_id, "RUNNING")
                self._log_params(context, run.data.params)
                self._catch_up(context)
        except Exception as error:  # Each kind of store has errors of its own.
            raise (Outage if _is_outage(error) else UserError)(
                f"Cannot start logging to MLflow ({_cause(error)}). Check MLFLOW_TRACKING_URI and "
                "MLFLOW_EXPERIMENT_NAME, or remove --callbacks=mlflow."
            ) from error

    def on_log(self, context: RunContext, metrics: Mapping[str, float]) -> None:
        self._log_metrics(context.step, metrics)

    def on_evaluate(self, context: RunContext, results: Mapping[str, Mapping[str, Any]]) -> None:
        self._log_metrics(context.step, _scores(results))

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

    def _catch_up(self, context: RunContext) -> None:
        """Sends the figures of earlier starts that an outage or a kill has kept from MLflow."""
        if not context.resume:
            return

        @functools.cache
        def logged_steps(name: str) -> set[int]:
            return {metric.step for metric in self._client.get_metric_history(self._run_id, name)}

        figures = [(line.pop("step"), line) for line in context.run.metrics.read()]
        for line in context.run.evaluations.read():
            figures.append((line["step"], _scores(line.get("results", {}))))
        for step, values in figures:
            if values and step <= context.step and step not in logged_steps(min(values)):
                self._log_metrics(step, values)

    def _log_metrics(self, step: int, values: Mapping[str, float]) -> None:
        now = int(1000 * time.time())
        batch = [self._mlflow.entities.Metric(k, value, now, step) for k, value in values.items()]
        assert self._sender
        self._sender.send(functools.partial(self._client.log_batch, self._run_id, batch))

    def _end(self, status: str) -> None:
        sender, self._sender = self._sender, None
        if sender:
            sender.send(functools.partial(self._client.set_terminated, self._run_id, status))
            sender.close()


def _scores(results: Mapping[str, Mapping[str, Any]]) -> dict[str, float]:
    return {
        f"{name}/{k}": r[k]
        for name, r in results.items()
        for k in score_names.directions()
        if k in r
    }


class _Sender:
    """Makes calls in order on a thread of its own, so that training never waits for MLflow.

    Calls wait out an outage. The run's directory has every figure, so no failure stops training.
    """

    def __init__(self) -> None:
        self._calls: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._answers, self._is_failing, self._abandoned = 0, False, threading.Event()
        # A daemon, so that a request that hangs does not keep the process alive.
        self._thread = threading.Thread(target=self._work, name="pegasus-mlflow", daemon=True)
        self._thread.start()

    def send(self, call: Callable[[], object]) -> None:
        self._calls.put(call)

    def close(self) -> None:
        """Waits for the calls that are left, for as long as MLflow keeps answering."""
        self._calls.put(None)
        answers = -1
        while self._thread.is_alive() and answers != self._answers:
            answers = self._answers
            self._thread.join(_LAST_WAIT_SECONDS)
        if self._thread.is_alive():
            self._abandoned.set()
            _log.warning(
                "MLflow does not answer, so it lacks this run's last figures and its status. The "
                "same command sends them, even if no step is left."
            )

    def _work(self) -> None:
        while (call := self._calls.get()) and not self._abandoned.is_set():
            while not self._is_answered(call):
                if self._abandoned.wait(_RETRY_SECONDS):
                    return
            self._answers += 1

    def _is_answered(self, call: Callable[[], object]) -> bool:
        """A refusal is an answer too, since repeating the call would hold up all the others."""
        try:
            call()
        except Exception as error:
            if not (self._is_failing or self._abandoned.is_set()):
                _log.warning("Cannot log to MLflow (%s). Training goes on.", _cause(error))
            self._is_failing = True
            return not _is_outage(error)
        self._is_failing = False
        return True


def _is_outage(error: Exception) -> bool:
    """MLflow's errors have an HTTP status, which is 500 if no answer came."""
    status: int = getattr(error, "get_http_status_code", lambda: 0)()
    return status == 429 or status >= 500


@contextlib.contextmanager
def _by_default(variables: Mapping[str, str]) -> Iterator[None]:
    """Sets the environment variables that the user has not, for the length of the block."""
    unset = {name: value for name, value in variables.items() if name not in os.environ}
    os.environ.update(unset)
    try:
        yield
    finally:
        for name in unset:
            del os.environ[name]


def _cause(error: Exception) -> str:
    return textwrap.shorten(redaction.redacted(f"{type(error).__name__}: {error}"), 300)
