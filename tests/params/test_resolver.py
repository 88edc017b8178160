import json
import shutil
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pegasus.backend import engines
from pegasus.backend.options import DeviceOptions
from pegasus.data import infeed
from pegasus.errors import UserError
from pegasus.params import extensions, overrides, public_params, registry, resolver
from pegasus.params.resolver import Config
from tests import support
from tests.support import DEV, ROOT


@pytest.fixture
def own_presets(monkeypatch):
    monkeypatch.setattr(extensions.PRESETS, "_registered", {})
    registry.register("mine")(lambda text: registry.get_params("small")(text))


def test_resolved_params_are_frozen_and_a_programs_are_copied():
    params = registry.get_params("small")()
    frozen, params.seed = params.parser, 3
    assert (frozen.seed, params.seed, params.origins["seed"]) == (0, 3, "program")
    with pytest.raises(UserError, match="frozen"):
        frozen.seed = 1


def test_each_value_knows_its_origin():
    config = Config(values=[{"dropout": "0.2", "train_steps": "7"}], eval={"seed": "4"})
    params = resolver.requested("fine_tune", {"max_target_len": "9"}, config)
    params = resolver.with_published(params, {"model_name": "bart", "hidden_size": 64}, "It")
    expected = {
        "beam_size": "preset fine_tune",
        "dropout": "config",
        "eval.seed": "config",
        "num_epochs": "config, by train_steps",
        "max_target_len": "overrides",
        "max_decode_len": "overrides, by max_target_len",
        "hidden_size": "checkpoint",
        "learning_rate": "checkpoint",
        "precision": "device",
        "top_k": None,
    }
    origins = resolver.on_device(params, "GPU", True).origins
    assert {name: origins.get(name) for name in expected} == expected


SETTINGS = st.dictionaries(
    st.sampled_from(["batch_size", "eval.batch_size", "max_target_len", "max_decode_len"]),
    st.sampled_from(["3", "8", "64"]),
)
LENGTH = st.sampled_from([{}, {"train_steps": "5"}, {"num_epochs": "2"}, {"use_bfloat16": "1"}])


def test_a_users_preset_gets_what_a_built_in_one_does(own_presets):
    @given(SETTINGS, LENGTH, SETTINGS, LENGTH)
    def check(values, length, texts, other_length):
        config, texts = Config(values=[values | length]), texts | other_length
        theirs, ours = (resolver.requested(name, texts, config) for name in ("mine", "small"))
        assert theirs == ours
        assert all(str(ours[name]) == texts[name] for name in texts.keys() - other_length.keys())

    check()


def test_a_users_preset_may_read_names_of_its_own_and_change_what_it_was_given(own_presets):
    @registry.register("sized")
    def sized(text):
        given = overrides.parse(text)
        width = {"hidden_size": 64 * int(given.pop("size"))}
        params = public_params.transformer_params(width, overrides.join(given))
        params.train_pattern += "-take_5"
        return params

    config = Config(values=[{"train_pattern": "tfds:xsum-train"}])
    params = resolver.requested("sized", {"size": "2"}, config)
    assert (params.hidden_size, params.train_pattern) == (128, "tfds:xsum-train-take_5")


def test_an_input_says_how_data_is_read_and_nothing_else():
    params, own = support.reference_params(), support.reference_params()
    own.input_field, own.max_input_len, own.learning_rate = "body", 7, 0.5
    merged = infeed.get_input_fn(own.parser, DEV, "train").applied_to(params)
    assert (merged.input_field, merged.max_input_len, merged.learning_rate) == ("body", 7, 0.01)


@pytest.mark.parametrize("name", ["optimizer_name", "objective", "learning_rate_schedule"])
def test_an_unknown_component_is_refused(tmp_path, name):
    with pytest.raises(UserError, match=r'There is no \w+ "adam". Did you mean'):
        support.make_estimator(tmp_path, support.reference_params(**{name: "adam"}))


@support.needs_jax
def test_auto_goes_by_the_model_in_use(monkeypatch):
    monkeypatch.setattr(extensions.MODELS, "_registered", {})
    monkeypatch.setattr(engines, "_suits_jax", lambda options: True)
    registry.register_model("old")(lambda params, num_ids: None)

    def engine(name):
        params = support.reference_params(model_name=name)
        return engines.choose_engine(DeviceOptions(), params=params).engine

    assert [engine("t5"), engine("old")] == ["jax", "tensorflow"]


NEW_FILES = {
    "optim/momentum.py": """
from pegasus.optim import Optimizer

@extensions.OPTIMIZERS.add("momentum")
@dataclasses.dataclass(frozen=True)
class Momentum(Optimizer):
    slots = ("/Momentum",)
    momentum: float = param(0.9, "Decay of the velocity.", below=1)

    def slot_shapes(self, weights):
        return {name + "/Momentum": shape for name, shape in weights.items()}

    def update(self, state, gradients, step, learning_rate, scale=1.0):
        new = {}
        for name, gradient in gradients.items():
            velocity = self.momentum * state[name + "/Momentum"] + scale * gradient
            new |= {name: state[name] - learning_rate * velocity, name + "/Momentum": velocity}
        return new
""",
    "objectives/by_target.py": """
from pegasus.backend import ops
from pegasus.objectives import Objective, Sums

@extensions.OBJECTIVES.add("by_target")
@dataclasses.dataclass(frozen=True)
class ByTarget(Objective):
    figures = ("target_length",)

    def sums(self, forward, params):
        firsts = (forward.targets.positions == 0) & (forward.targets.segments > 0)
        targets = ops.sum(ops.cast(firsts, "float32"))
        return Sums(-ops.sum(forward.log_probs()), targets, [forward.token_count])
""",
    "evaluation/metrics/vowels.py": """
from pegasus.evaluation.metrics import Metric, Scores

@extensions.METRICS.add("vowels")
@dataclasses.dataclass
class Vowels(Metric):
    directions = {"vowels": "max"}
    vowels: str = param("aeiou", "The letters to count.")

    def score(self, examples, settings):
        for example in examples:
            yield Scores({"vowels": sum(map(example.prediction.count, self.vowels))})
""",
}
HEAD = """import dataclasses
from pegasus.params import extensions
from pegasus.params.fields import param
"""


@pytest.mark.long
def test_an_optimizer_an_objective_and_a_metric_are_one_file_each(tmp_path):
    shutil.copytree(ROOT / "pegasus", tmp_path / "pegasus")
    for name, text in NEW_FILES.items():
        (tmp_path / "pegasus" / name).write_text(HEAD + text)
    values = {
        "optimizer_name": "momentum",
        "momentum": 0.5,
        "objective": "by_target",
        "vowels": "e",
    }
    values |= {"train_steps": 2, "dev_pattern": DEV, "eval_max_predictions": 4}
    commands = [
        [
            "train",
            *support.train_flags("run", **values),
            "--eval_every_steps=1",
            "--best_metric=vowels",
        ],
        ["train", *support.train_flags("warm", train_steps=1), "--train_init_checkpoint=run"],
        [
            "evaluate",
            "--model_dir=run",
            "--metrics=vowels",
            "--report=r.html",
            "--per_example=e.jsonl",
        ],
        ["compare", "run", "lead", "--metrics=vowels", "--results=c.json"],
    ]
    script = f"""import importlib
for verb, *flags in {commands!r}:
    assert importlib.import_module("pegasus.bin." + verb).main(flags) == 0"""
    result = support.run(sys.executable, "-c", script, cwd=tmp_path, PYTHONPATH=tmp_path)
    assert result.returncode == 0, result.stderr

    run = tmp_path / "run"
    assert "embeddings/weights/Momentum" in support.tensors(run / "model.ckpt-2")
    assert "not loaded" not in result.stderr
    line = support.metrics(run)[0]
    assert 2 < line["target_length"] <= 16
    assert line["loss"] / line["target_length"] == pytest.approx(6.5, abs=1)
    assert json.loads((run / "best.json").read_text())["metric"] == "vowels"
    assert json.loads((run / "run.json").read_text())["origins"]["momentum"] == "overrides"
    for row in support.json_lines(tmp_path / "e.jsonl"):
        assert row["vowels"] == row["summary"].count("e")
    assert ">vowels<" in (tmp_path / "r.html").read_text()
    assert (
        "interval" in json.loads((tmp_path / "c.json").read_text())["differences"]["lead"]["vowels"]
    )
