"""What users register, with --import_modules."""

import json
import re
import shutil

import pytest

from pegasus.errors import UserError
from pegasus.params import extensions, registry, saved
from tests import support
from tests.support import PEGASUS, ROOT, assert_error, run

MODULE = f"--import_modules={ROOT}/examples/my_module.py"


@pytest.fixture
def registries(monkeypatch):
    for name in ("PRESETS", "DATASETS", "MODELS", "SCHEDULES", "CALLBACKS"):
        monkeypatch.setattr(getattr(extensions, name), "_registered", {})


@pytest.mark.long
def test_the_worked_example(tmp_path):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    (tmp_path / "README.md").write_text(f"#\n## Short\nno\n## Long\n{'some more words ' * 20}")
    result = support.run_example("extending.md", tmp_path)
    assert "on 1 examples of sections:README.md" in result.stderr
    assert re.search(r"(?m)^staircase.factor=0.5 +# default +Of staircase", result.stdout)
    model_dir = tmp_path / "runs/headings"
    rates = [line["learning_rate"] for line in support.metrics(model_dir)]
    assert rates == [0.01, 0.005, 0.0025]
    weights = support.tensors(model_dir / "model.ckpt-6")
    assert weights["output_bias"].any()
    assert weights["embeddings/weights"].shape[1] == 32

    summarize = [*PEGASUS, "summarize", f"--model_dir={model_dir}", "--text=Hi"]
    assert_error(run(*summarize), 'no model "biased".*--import_modules')
    changes = "--param_overrides=headings.width=32,staircase.every=2,biased.scale=3"
    flags = [MODULE, "--params=headings", changes, f"--model_dir={model_dir}"]
    assert_error(support.pegasus("train", *flags, cwd=tmp_path), r"biased.scale=3.0 \(was 2.0\)")


@pytest.mark.long
@pytest.mark.parametrize(
    ("source", "flag", "message"),
    [
        ("", "--import_modules=absent", 'there is no "absent"'),
        ("", "--import_modules=lib/mine.py", 'there is no "lib/mine.py"'),
        ("", "--import_modules=lib/json.py", 'has a module "json" already'),
        ("\nimport absent", "", r"Importing mine failed at .*mine.py, line 2: ModuleNotFound"),
        ("def", "", r"SyntaxError.*mine.py, line 1"),
        ("", "--param_overrides=mine.size=2", 'no param "mine.size".*--import_modules'),
        ("", "--param_overrides=learning_rate_schedule=cos", 'Did you mean "cosine"'),
        (
            "register_schedule('s')(lambda *a, n=1: 1)",
            "--param_overrides=s.n=2",
            "would do nothing",
        ),
        ("register_schedule('s')(lambda *a, n=1: 1)", "--param_overrides=s.n=x", "whole number"),
        ("register_schedule('s')(lambda *a, n=[]: 1)", "", "Give s.n a default of its type"),
        ("register('demo')(lambda changes: None)", "", "gave None. Return the params"),
        ("register('demo')(lambda changes: 1 / 0)", "", "failed at .*mine.py, line 2: ZeroDiv"),
        ("@register_model\ndef f(): pass", "", "needs a name"),
        (
            "register_schedule('s')(lambda *a: -1)",
            "--param_overrides=learning_rate_schedule=s",
            "gave -1.0 at step 0",
        ),
        (
            "register_dataset('d')(lambda rest: [('a', 'b'), ('a', None)])",
            "--param_overrides=train_pattern=d:",
            r"gave \('a', None\) as example 2",
        ),
    ],
)
def test_mistakes(tmp_path, source, flag, message):
    prefix = "from pegasus.params.registry import *\n" * ("register" in source)
    (tmp_path / "mine.py").write_text(prefix + source)
    (tmp_path / "lib").mkdir()
    (tmp_path / "lib/json.py").touch()
    flags = ["--params=demo", "--model_dir=run", "--import_modules=mine", *filter(None, [flag])]
    assert_error(support.pegasus("train", *flags, cwd=tmp_path), message)
    assert not (tmp_path / "run").exists()


def test_an_annotation_gives_the_type_and_a_secret_is_not_saved(registries):
    @registry.register_dataset("db")
    def rows(rest, *, share: "float" = 1, api_key: str = "", eos_token: str = "."):
        return []

    changes = "train_pattern=db:sql://me:hunter2@host/t,db.share=0.5,db.api_key=hunter2"
    values = saved.recorded(registry.get_params("demo")(changes))
    assert (values["db.share"], values["db.eos_token"]) == (0.5, ".")
    assert "hunter2" not in json.dumps(values)


def test_a_run_opens_without_the_module_of_its_schedule(registries):
    params = saved.restored({"learning_rate_schedule": "gone", "gone.every": 3})
    params.validate()
    assert params.for_evaluation().values()["gone.every"] == 3


def test_two_params_of_one_name(registries):
    registry.register_model("mine")(lambda params, num_ids, *, size=3, gone=1: None)
    registry.register_model("mine")(lambda params, num_ids, *, size=1: None)
    assert {n: p.default for n, p in extensions.own_params().items() if "mine" in n} == {
        "mine.size": 1
    }
    with pytest.raises(UserError, match=r"mine\.size is registered already"):
        registry.register_dataset("mine")(lambda rest, *, size=2: [])
