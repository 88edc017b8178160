import dataclasses
import math

import numpy as np
import pytest

from pegasus.backend import tf
from pegasus.errors import UserError
from pegasus.models.interface import Axis, WeightSpec
from pegasus.optim.schedule import Schedule
from pegasus.training.step import Step
from tests import support
from tests.support import DEV, TINY, metrics, reference_params

SHAPES = {"scalar": (), "vector": (3,), "matrix": (3, 4), "cube": (2, 3, 4)}


@dataclasses.dataclass
class OnlyWeights:
    def weight_specs(self):
        return {k: WeightSpec(tuple(Axis(n, "") for n in s), None) for k, s in SHAPES.items()}


def random_values(rng, scale=1.0):
    return {k: tf.constant(scale * rng.normal(size=s), tf.float32) for k, s in SHAPES.items()}


def updated(weights, gradients_of_steps, rate, **values):
    step = Step(OnlyWeights(), reference_params(**values), 1)
    state = {name: tf.zeros(shape) for name, shape in step.state_shapes().items()} | weights
    for number, gradients in enumerate(gradients_of_steps):
        state, norm = step.update(state, tf.ones(2), gradients, tf.constant(number), rate)
        np.testing.assert_allclose(norm, tf.linalg.global_norm([*gradients.values()]), 1e-6)
    assert {name: tuple(value.shape) for name, value in state.items()} == step.state_shapes()
    return state


def test_adamw_with_clipping_is_kerass():
    rng = np.random.default_rng(0)
    first, steps = random_values(rng), [random_values(rng, 0.05 * n) for n in range(1, 13)]
    ruined = steps[0] | {"scalar": tf.constant(math.nan)}  # Skipped, as if it had never been.
    values = {"adam_beta1": 0.8, "adam_beta2": 0.9, "weight_decay": 0.1, "max_gradient_norm": 2.0}
    ours = updated(first, [ruined, *steps], 0.01, optimizer_name="adamw", **values)

    variables = [tf.keras.Variable(value.numpy(), name=name) for name, value in first.items()]
    keras = tf.keras.optimizers.AdamW(0.01, 0.1, 0.8, 0.9, 1e-8, global_clipnorm=2.0)
    keras.exclude_from_weight_decay(variables[:2])
    for gradients in steps:
        keras.apply(list(gradients.values()), variables)
    for variable in variables:
        np.testing.assert_allclose(ours[variable.name], variable.numpy(), atol=1e-5)


def test_adafactor_takes_any_rank_and_decays_matrices():
    rng = np.random.default_rng(1)
    first, steps = random_values(rng), [random_values(rng)]
    plain, decayed = (updated(first, steps, 0.1, weight_decay=decay) for decay in (0.0, 0.5))
    for name, value in first.items():
        assert (np.sign(value - plain[name]) == np.sign(steps[0][name])).all()
        shrunk = 0.05 * value * (len(SHAPES[name]) > 1)
        np.testing.assert_allclose(plain[name] - decayed[name], shrunk, atol=1e-6)


@pytest.mark.parametrize(
    ("name", "shares"),
    [
        ("constant", [0.5, 1, 1, 1, 1, 1]),
        ("linear", [0.5, 1, 1, 0.75, 0.5, 0.25]),
        ("cosine", [0.5, 1, 1, 0.853553, 0.5, 0.146447]),
    ],
)
def test_schedules(name, shares):
    schedule = Schedule(reference_params(learning_rate_schedule=name), warmup_steps=2, last_step=6)
    assert [100 * schedule(step) for step in range(6)] == pytest.approx(shares, abs=1e-6)


@pytest.mark.long
def test_an_adamw_run_resumes_exactly_and_can_be_made_longer(tmp_path, log):
    values = {"optimizer_name": "adamw", "learning_rate": 1e-3, "learning_rate_schedule": "linear"}
    values |= {"train_pattern": DEV, "num_epochs": 2.0, "warmup_ratio": 0.25, "max_target_len": 64}
    params = reference_params(**TINY, **values)
    whole, parts = tmp_path / "whole", tmp_path / "parts"
    support.train(whole, params, None, save_summary_steps=1)
    for steps in (3, None):
        support.train(parts, params, steps, save_summary_steps=1)
    np.testing.assert_equal(*(support.tensors(d / "model.ckpt-8") for d in (whole, parts)))
    assert "WARNING" not in log.text

    params.train_steps = 42  # Which would warm up for 10 steps, were it a new run.
    support.train(parts, params, 9, save_summary_steps=1)
    assert metrics(parts)[-1]["learning_rate"] == pytest.approx(1e-3 * (1 - 6 / 40))
    assert "now spans 42 steps, which moves the learning rate from 0 to 0.00085" in log.text
    params.optimizer_name = "adafactor"
    with pytest.raises(UserError, match="Set optimizer_name=adamw, or pass the run"):
        support.train(parts, params, None, overwrite_params=True)
    support.train(tmp_path / "warm", params, 1, train_init_checkpoint=parts)
    assert "not loaded" not in log.text


def test_adams_params_without_adam():
    with pytest.raises(UserError, match="Set optimizer_name=adamw"):
        reference_params(adam_beta2=0.98).validate()
