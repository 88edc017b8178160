"""Shrinking, teachers and pseudo-labels. tests/models/test_trainable.py has the teacher's loss."""

import json

import numpy as np
import pytest

from pegasus import files
from pegasus.checkpoints import in_use
from pegasus.checkpoints.initial import InitialCheckpoint
from pegasus.data import sources
from pegasus.errors import UserError
from pegasus.models.architectures import build_model
from pegasus.params import registry
from tests import support
from tests.support import CHECKPOINT, DEV, TINY, reference_params, tensors

VALUES = TINY | {"train_pattern": DEV, "batch_size": 4}
START = {"train_init_checkpoint": str(CHECKPOINT), "train_warmup_steps": 0}


@pytest.mark.parametrize(
    ("had", "kept"),
    [(8, [0, 4, 7]), (8, [0, 7]), (8, [0]), (12, [0, 6, 11]), (16, [0, 5, 10, 15])],
)
def test_shrinking_takes_evenly_spaced_layers(tmp_path, log, had, kept):
    deep = build_model(reference_params(num_decoder_layers=had), 454).weight_specs()
    values = {name: np.full(s.shape, at, np.float32) for at, (name, s) in enumerate(deep.items())}
    support.write_bundle(tmp_path / "model.ckpt-1", values)
    params = reference_params(num_decoder_layers=len(kept))
    initial, model = InitialCheckpoint.open(str(tmp_path)).shrunk(params), build_model(params, 454)
    for name in model.weight_specs():
        stack, layer, *rest = name.split("/")
        if stack == "decoder" and layer.startswith("layer_"):
            layer = f"layer_{kept[int(layer.removeprefix('layer_'))]}"
        expected = values["/".join([stack, layer, *rest])]
        np.testing.assert_array_equal(initial.weight(name, model, None), expected)
    initial.report_warm_start(model)
    assert f"The decoder starts from layers {', '.join(map(str, kept))} of the {had}." in log.text
    assert "Not in the" not in log.text


def test_a_published_model_has_fewer_layers_only_with_shrink(tmp_path):
    path = support.exported(
        support.opened(support.reference_run(tmp_path / "run")), "huggingface", tmp_path / "out"
    )
    initial, preset = InitialCheckpoint.open(f"hf:{path}"), registry.get_params("fine_tune")
    with pytest.raises(UserError, match=r"num_decoder_layers=2, not 1\..*set shrink=true"):
        initial.adopt_architecture(preset("num_decoder_layers=1"))
    params = initial.adopt_architecture(preset("num_decoder_layers=1,shrink=true"))
    assert (params.num_encoder_layers, params.num_decoder_layers) == (2, 1)


@pytest.mark.parametrize(
    ("values", "start", "message"),
    [
        ({"shrink": True}, {}, "shrink needs a model to start from"),
        ({"shrink": True, "num_encoder_layers": 3}, START, "Set num_encoder_layers to 2 or less"),
        ({"shrink": True} | dict.fromkeys(TINY, 2), START, "shrink would do nothing"),
        ({"teacher_weight": 2}, {}, "teacher_weight would do nothing. Set objective=distillation"),
        ({"teacher": "/no/run"}, {}, "teacher=/no/run: There is no checkpoint"),
        ({"teacher": str(CHECKPOINT), "hidden_size": 16}, {}, "teacher=.*is another model"),
        ({"teacher": "RUN", "add_tokens": "<a>"}, {}, "454 ids is not the student's of 455"),
        ({"teacher": "RUN", "model_name": "pegasus_x"}, {}, "It has 0 global tokens"),
    ],
)
def test_mistakes_are_found_before_anything_is_written(tmp_path, values, start, message):
    if values.get("teacher") == "RUN":
        values = values | {"teacher": str(support.reference_run(tmp_path / "teacher"))}
    with pytest.raises(UserError, match=message):
        support.train(tmp_path / "run", reference_params(**VALUES | values), 1, **start)
    assert not (tmp_path / "run").exists()


def test_a_run_is_not_its_own_teacher_and_no_output_replaces_a_teacher(tmp_path):
    teacher = support.reference_run(tmp_path / "teacher")
    before, params = support.snapshot(teacher), reference_params(**VALUES, teacher=str(teacher))
    with pytest.raises(UserError, match="cannot be its own teacher"):
        support.train(teacher, params, 1, overwrite_output=True)
    assert support.snapshot(teacher) == before
    assert files.Path(teacher / "model.ckpt-1500.index") in in_use.of_params(params.values())


@pytest.mark.long
@support.on_both_engines
def test_a_student_learns_from_its_teacher_and_notices_another(tmp_path, log, engine):
    support.copy_checkpoint(teacher := tmp_path / "teacher")
    values = VALUES | {"shrink": True, "teacher": str(teacher), "teacher_weight": 100}
    params, student = reference_params(**values), tmp_path / "student"
    support.train(student, params, 40, save_summary_steps=10, engine=engine, **START)
    first, *_, last = (line["loss"] for line in support.metrics(student))
    assert first > 50  # Nearly all of it is the divergence.
    assert last < 0.8 * first
    assert "worse than guessing" not in log.text
    assert not any(name.startswith("teacher") for name in tensors(student / "model.ckpt-40"))

    params.teacher = str(teacher := teacher.rename(tmp_path / "moved"))
    support.train(student, params, 41, engine=engine)

    changed = tensors(CHECKPOINT)
    changed["embeddings/weights"] *= 2
    support.write_bundle(teacher / "model.ckpt-1600", changed)
    with pytest.raises(UserError, match=r"ckpt-1600 has other weights.*--overwrite_params"):
        support.train(student, params, 42, engine=engine)
    assert support.opened(student).step == 41


@pytest.mark.long
def test_summaries_with_their_inputs_are_training_data(tmp_path):
    teacher = support.reference_run(tmp_path / "teacher", input_field="body")
    texts = [*(text for text, _ in support.dev_pairs()[:5]), *(text for text, _ in support.PAIRS)]
    (tmp_path / "in.jsonl").write_text("\n".join(json.dumps({"body": text}) for text in texts))
    flags = [f"--model_dir={teacher}", "--input=in.jsonl", "--keep_inputs"]
    result = support.pegasus("summarize", *flags, "--output=out.jsonl", cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    params = reference_params(train_pattern=str(tmp_path / "out.jsonl"), input_field="body")
    pairs = list(sources.open_source(params.train_pattern, params).texts())
    summaries = [line["summary"] for line in support.json_lines(tmp_path / "out.jsonl")]
    assert [(pair.inputs, pair.targets) for pair in pairs] == list(
        zip(texts, summaries, strict=True)
    )
    assert len(set(summaries)) > 3
