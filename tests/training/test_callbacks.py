import json

import numpy as np
import pytest

from pegasus.errors import UserError
from pegasus.params import extensions, registry
from pegasus.training.callbacks import Callback
from tests import support
from tests.support import DEV, TINY, reference_params, saved_steps


@pytest.fixture(autouse=True)
def empty_registry(monkeypatch):
    monkeypatch.setattr(extensions.CALLBACKS, "_registered", {})


def params(**values):
    return reference_params(
        **TINY, train_pattern=DEV, dev_pattern=DEV, eval_max_predictions=2, **values
    )


def test_a_callback_sees_every_event_in_order(tmp_path):
    events = []

    @registry.register_callback("spy")
    class Spy(Callback):
        every_steps = 3

        def on_train_begin(self, context):
            events.append(("begin", context.step, context.last_step, context.model_dir))

        def on_step_end(self, context):
            events.append(("step", context.step))

        def on_log(self, context, metrics):
            events.append(("log", context.step, metrics["loss"]))

        def on_evaluate(self, context, results):
            events.append(("evaluate", context.step, results["dev"]["loss"]))

        def on_train_end(self, context):
            exported = (tmp_path / "export/huggingface/4/model.safetensors").exists()
            events.append(("end", saved_steps(tmp_path), exported))

    options = {"callbacks": "spy", "eval_every_steps": 4, "export_format": "huggingface"}
    support.train(tmp_path, params(train_steps=4), None, save_summary_steps=4, **options)
    (logged,), (scored,) = support.metrics(tmp_path), support.evaluations(tmp_path)
    assert events == [
        ("begin", 0, 4, str(tmp_path)),
        ("step", 1),
        ("step", 3),
        ("log", 4, logged["loss"]),
        ("evaluate", 4, scored["results"]["dev"]["loss"]),
        ("step", 4),
        ("end", [0, 4], True),
    ]
    events.clear()
    support.train(tmp_path, params(train_steps=4), None, **options)
    assert events == [("begin", 4, 4, str(tmp_path)), ("end", [0, 4], True)]


@pytest.mark.long
def test_a_callback_stops_a_run_which_is_saved_scored_and_can_go_on(tmp_path):
    @registry.register_callback("stop")
    class Stop(Callback):
        def __init__(self, *, at=100):
            self.every_steps = at

        def on_step_end(self, context):
            if context.step == self.every_steps:
                context.request_stop()

    run, results = tmp_path / "run", tmp_path / "results.json"
    support.train(run, params(**{"stop.at": 3}), 6, callbacks=["stop"], results=results)
    assert saved_steps(run) == [0, 3]
    assert [line["step"] for line in support.metrics(run)] == [1, 2, 3]
    assert json.loads(results.read_text())["dev"]["step"] == 3
    assert json.loads((run / "run.json").read_text())["last_step"] == 3

    # A callback's params may change on a resume, and the weights do not depend on them.
    support.train(run, params(**{"stop.at": 50}), 6, callbacks=["stop"])
    support.train(tmp_path / "plain", params(), 6)
    resumed, plain = (support.tensors(d / "model.ckpt-6") for d in (run, tmp_path / "plain"))
    np.testing.assert_equal(resumed, plain)


@pytest.mark.long
def test_a_callback_that_fails_is_named_and_loses_no_step(tmp_path, log):
    seen = []

    @registry.register_callback("broken")
    class Broken(Callback):
        every_steps = 2

        def on_step_end(self, context):
            if context.step == 2:
                raise KeyError("webhook")

        def on_exception(self, context, error):
            seen.append(str(error))
            raise OSError("again")

    message = r'The callback "broken" failed at .*test_callbacks.py, line \d+: KeyError'
    with pytest.raises(UserError, match=message) as raised:
        support.train(tmp_path, params(), 6, callbacks=["broken"])
    assert saved_steps(tmp_path) == [0, 2]
    assert seen == [str(raised.value)]
    assert "OSError: again" in log.text


def test_a_stop_before_the_first_step_writes_nothing(tmp_path):
    @registry.register_callback("never")
    class Never(Callback):
        def on_train_begin(self, context):
            context.request_stop()

    options = {"results": tmp_path / "results.json", "export_format": "huggingface"}
    support.train(tmp_path / "run", params(), 6, callbacks=["never"], **options)
    assert not list(tmp_path.iterdir())


def test_mistakes(tmp_path):
    registry.register_callback("nothing")(lambda *, size=1: None)
    registry.register_callback("often")(type("Often", (Callback,), {"every_steps": 0.5}))
    for name, message in {
        "mlfow": 'no callback "mlfow". Did you mean "mlflow"',
        "nothing": "gave None. Return a Callback",
        "often": "every_steps.*whole number",
    }.items():
        with pytest.raises(UserError, match=message):
            support.make_estimator(tmp_path, params(), callbacks=[name])
    with pytest.raises(UserError, match=r"nothing.size would do nothing. Pass --callbacks=nothing"):
        support.make_estimator(tmp_path, params(**{"nothing.size": 2}))
    with pytest.raises(TypeError, match="callback"):
        support.make_estimator(tmp_path, params(), callback="often")
