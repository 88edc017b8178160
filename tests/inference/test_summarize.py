"""`pegasus summarize` and `pegasus.load`."""

import gzip
import json
import os
import pty
import resource
import subprocess

import numpy as np
import pytest

import pegasus
from pegasus import files
from pegasus.backend import tf
from pegasus.data import infeed, sources
from pegasus.errors import UserError
from pegasus.inference import predictor
from pegasus.inference.decoders import decode_all
from tests import support
from tests.support import CHECKPOINT, DEV, PEGASUS, REFERENCE, assert_error, json_lines, run

TEXTS = [row["inputs"] for row in json_lines(REFERENCE / "dev.jsonl")]
DECODES = support.reference_json("decodes.json")
GREEDY, BEAM = (DECODES["runs"][name]["text"] for name in ("greedy", "beam4_alpha0.8"))


@pytest.fixture(scope="module")
def model_dir(tmp_path_factory):
    return support.reference_run(tmp_path_factory.mktemp("run"))


@pytest.fixture(scope="module")
def summarizer(model_dir):
    return pegasus.load(model_dir)


def summarize(model_dir, *flags, **options):
    return support.pegasus("summarize", f"--model_dir={model_dir}", *flags, **options)


@pytest.mark.long
def test_a_file_gives_one_line_for_each_input_in_order(model_dir, tmp_path):
    texts = ["", *TEXTS, " \n", *TEXTS[::-1]]  # More than one window, at this batch size.
    rows = "".join(json.dumps({"inputs": text}) + "\n" for text in texts)
    (tmp_path / "in.jsonl.gz").write_bytes(gzip.compress(rows.encode()))
    flags = ["--input=in.jsonl.gz", "--output=new/out.jsonl", "--param_overrides=batch_size=2"]
    result = summarize(model_dir, *flags, cwd=tmp_path)
    assert (result.returncode, result.stdout) == (0, ""), result.stderr
    expected = ["", *GREEDY, "", *GREEDY[::-1]]
    assert json_lines(tmp_path / "new/out.jsonl") == [{"summary": text} for text in expected]
    assert os.listdir(tmp_path / "new") == ["out.jsonl"]
    capped = 2 * sum(1 not in ids for ids in DECODES["runs"]["greedy"]["ids"])
    vocabulary = support.reference_vocabulary()
    truncated = 2 * sum(len(vocabulary.encode(text, 999)) - 1 > 48 for text in TEXTS)
    assert truncated and capped
    assert f"{truncated} of 66 inputs were truncated" in result.stderr
    assert f"{capped} summaries hit the length cap" in result.stderr


@pytest.mark.long
def test_an_original_checkpoint_takes_params():
    flags = [
        "--params=aeslc_transformer",
        f"--param_overrides={support.override_string(beam_size=4)}",
    ]
    result = summarize(
        CHECKPOINT, *flags, f"--text={TEXTS[6]}", LC_ALL="C", PYTHONIOENCODING="ascii"
    )
    assert result.stdout == BEAM[6] + "\n", result.stderr


@pytest.mark.long
def test_standard_input_is_one_document_unless_it_is_read_as_lines(model_dir):
    document = "\ufeff" + TEXTS[2].replace("\n", "\r\n") + "\r\n"
    assert summarize(model_dir, stdin=document).stdout == GREEDY[2] + "\n"
    result = summarize(model_dir, "--input=text:/dev/stdin", stdin=f"{TEXTS[0]}\n\n{TEXTS[4]}")
    assert result.stdout.splitlines() == [GREEDY[0], "", GREEDY[4]]


@pytest.mark.long
def test_standard_input_is_utf8_whatever_the_run_read_and_the_best_checkpoint_is_named(tmp_path):
    support.reference_run(tmp_path, steps=(1000, 1500), text_encoding="cp1252")
    (tmp_path / "best.json").write_text('{"step": 1000}')
    command = [*PEGASUS, "summarize", f"--model_dir={tmp_path}", "--interactive", "--keep_inputs"]
    text = "Zażółć"
    result = subprocess.run(
        command,
        input=f"{text}\n".encode() + text.encode("cp1250"),
        env=support.environment(),
        capture_output=True,
    )
    assert (result.returncode, json.loads(result.stdout)["text"]) == (2, text)
    assert b"Error: Standard input, line 2: not UTF-8 text" in result.stderr
    assert b"step 1000 scored best" in result.stderr


@pytest.mark.long
@pytest.mark.parametrize("terminal", [False, True])
def test_interactive_answers_each_line_before_the_next(model_dir, terminal):
    far, near = pty.openpty() if terminal else os.pipe()[::-1]
    command = [*PEGASUS, "summarize", f"--model_dir={model_dir}", "--interactive"]
    options = {"stdin": near, "stdout": subprocess.PIPE, "env": support.environment(), "text": True}
    with subprocess.Popen(command, **options) as process, open(far, "wb", 0) as keyboard:
        os.close(near)
        for number in (0, 9):
            keyboard.write(TEXTS[number].encode() + b"\n")
            assert process.stdout.readline() == GREEDY[number] + "\n"
        keyboard.write(b"\x04") if terminal else keyboard.close()
        assert process.wait(60) == 0


@pytest.mark.long
def test_a_reader_that_leaves_causes_no_traceback(model_dir):
    command = [*PEGASUS, "summarize", f"--model_dir={model_dir}", f"--input={DEV}"]
    result = run("bash", "-c", '"$@" | true; exit ${PIPESTATUS[0]}', "-", *command)
    assert (result.returncode, len(result.stderr.splitlines())) == (141, 2)


@pytest.mark.long
@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--text=a", "--input=in.txt"], "both name the input"),
        (["--interactive", "--output=x"], "Remove --output"),
        (["--input=in.txt", "--output=./in.txt"], "would replace a file"),
        (["--text=a", "--output="], "is empty"),
        (["--text=a", "--output=."], "is a directory"),
        (["--text=a", "--output=in.txt/x"], "Cannot write in.txt/x"),
        (["--input=*.jsonl", "--output=out"], "No file matches"),
        (["--input=in.txt", "--output=out"], "in.txt, line 2: not UTF-8"),
        (["--text=a", "--output=out", "--model_dir=nowhere"], "no checkpoint at nowhere"),
    ],
)
def test_a_mistake_leaves_every_file_as_it_was(model_dir, tmp_path, flags, message):
    (tmp_path / "in.txt").write_bytes(b"th\xc3\xa9\ncaf\xe9\n")
    (tmp_path / "out").write_text("earlier")
    before = support.snapshot(tmp_path)
    assert_error(summarize(model_dir, *flags, cwd=tmp_path), message)
    assert support.snapshot(tmp_path) == before


@pytest.mark.long
def test_a_file_that_the_shell_has_opened_is_not_replaced(model_dir, tmp_path):
    (tmp_path / "all").write_text("earlier\n")
    command = [*PEGASUS, "summarize", f"--model_dir={model_dir}"]
    assert_error(
        run("bash", "-c", '"$@" --output=all <all', "-", *command, cwd=tmp_path),
        "would replace a file",
    )
    run("bash", "-c", '"$@" --text= --output=/dev/stdout >>all', "-", *command, cwd=tmp_path)
    assert (tmp_path / "all").read_text() == 'earlier\n{"summary": ""}\n'


@pytest.mark.long
def test_a_disk_that_fills_midway_leaves_the_old_output(model_dir, tmp_path):
    (tmp_path / "out").write_text("earlier")
    result = subprocess.run(
        [*PEGASUS, "summarize", f"--model_dir={model_dir}", f"--input={DEV}", "--output=out"],
        cwd=tmp_path,
        env=support.environment(PYTHONDONTWRITEBYTECODE=1),
        capture_output=True,
        text=True,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000)),
    )
    assert_error(result, "Cannot write out: File too large", status=1)
    assert support.snapshot(tmp_path) == {tmp_path / "out": b"earlier"}


def test_an_output_keeps_its_link_and_its_permissions(tmp_path):
    (tmp_path / "real").touch(0o600)
    (tmp_path / "link").symlink_to("real")
    files.Output(str(tmp_path / "link"), "--output").write("new")
    assert (tmp_path / "link").is_symlink()
    assert ((tmp_path / "real").read_text(), (tmp_path / "real").stat().st_mode & 0o777) == (
        "new",
        0o600,
    )


def test_inputs_need_no_targets_in_any_format(tmp_path):
    feature = tf.train.Feature(bytes_list=tf.train.BytesList(value=[b"one"]))
    with tf.io.TFRecordWriter(str(tmp_path / "a.tfrecord-00000-of-00001")) as writer:
        writer.write(
            tf.train.Example(features={"feature": {"inputs": feature}}).SerializeToString()
        )
    (tmp_path / "a.JSONL").write_text('{"inputs": "one", "targets": null}\n\n')
    (tmp_path / "a.txt").write_bytes(b"\xef\xbb\xbfone\r\n")
    (tmp_path / "none.txt").touch()
    for name in ("a.tfrecord-*", "a.JSONL", "*.txt"):
        assert list(sources.open_inputs(str(tmp_path / name)).texts()) == [("one", "")]
    with pytest.raises(UserError, match="Plain text has no targets"):
        sources.open_source(str(tmp_path / "a.txt"))
    for data in (b"a\r\rb\r", "a\r\n\r\nb".encode("utf-16")):
        (tmp_path / "a.txt").write_bytes(data)
        texts = sources.open_inputs(str(tmp_path / "a.txt")).texts()
        assert [pair.inputs for pair in texts] == ["a", "", "b"]


def test_the_python_call(summarizer):
    assert summarizer.summarize(iter(TEXTS)) == GREEDY
    assert summarizer.summarize(TEXTS[3]) == GREEDY[3]
    assert summarizer.summarize([]) == []
    for bad, message in [(None, "of type NoneType"), ("\ud800", "surrogate")]:
        with pytest.raises(ValueError, match=rf"texts\[1\].*{message}"):
            summarizer.summarize(["a", bad])


def test_the_estimator_predicts(model_dir):
    params = support.reference_params()
    input_fn = infeed.get_input_fn(params.parser, DEV, "infer")
    predictions = support.make_estimator(model_dir, params).predict(input_fn)
    assert list(predictions) == [{"summary": text} for text in GREEDY]


@pytest.mark.parametrize(("asked", "bucket"), [(0, 22), (13, 23)])
def test_the_length_bucket_is_asked_for(model_dir, monkeypatch, log, asked, bucket):
    seen, decode = [], decode_all
    monkeypatch.setattr(
        predictor, "decode_all", lambda *args: seen.extend(args[2]) or decode(*args)
    )
    changes = f"length_bucket_size=4,bucket_decode_len={asked},top_k=5,beam_min=2,beam_alpha=2"
    pegasus.load(model_dir, param_overrides=changes).summarize(TEXTS[:3])
    assert [ids[0] for ids in seen] == [bucket] * 3
    for warning in ("length_bucket_size=0", "temperature=0", "beam_min and", "beam_alpha does"):
        assert warning in log.text


@pytest.mark.parametrize("suffix", ["index", "data-00000-of-00001"])
@pytest.mark.parametrize("damage", ["cut", "zeroed", "removed"])
def test_a_damaged_checkpoint(tmp_path, suffix, damage):
    path = support.reference_run(tmp_path) / f"model.ckpt-1500.{suffix}"
    data = path.read_bytes()
    path.write_bytes(data[:1000] + (bytes(3000) + data[4000:] if damage == "zeroed" else b""))
    if damage == "removed":
        path.unlink()
    with pytest.raises(UserError, match=r"damaged or incomplete|no checkpoint at"):
        pegasus.load(tmp_path)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"averaged": True}, "no averaged weights"),
        ({"best": True}, "--best needs scores"),
        ({"param_overrides": "num_decoder_layers=1"}, "Set num_decoder_layers=2"),
        ({"param_overrides": "min_decode_len=17"}, "above max_decode_len=16"),
    ],
)
def test_what_a_run_cannot_give(model_dir, options, message):
    with pytest.raises(UserError, match=message):
        pegasus.load(model_dir, **options)


def test_checkpoints_that_cannot_serve(tmp_path):
    with pytest.raises(UserError, match="Pass the --params"):
        pegasus.load(CHECKPOINT)
    name, saved = "encoder/LayerNorm/beta", support.tensors(CHECKPOINT)
    cases = {
        "is not finite": saved | {name: np.full(32, np.nan, np.float32)},
        "lacks the weight": {key: value for key, value in saved.items() if key != name},
    }
    support.reference_run(tmp_path, steps=[])
    for message, values in cases.items():
        support.write_bundle(tmp_path / "model.ckpt-1", values)
        with pytest.raises(UserError, match=message):
            pegasus.load(tmp_path)


def test_load_takes_its_overrides_as_a_dict(model_dir):
    summarizer = pegasus.load(model_dir, param_overrides={"beam_size": 4, "beam_alpha": 0.8})
    assert summarizer.summarize(TEXTS) == BEAM


@pytest.mark.long
def test_the_runs_template_is_applied_to_the_input(tmp_path):
    model_dir = support.reference_run(tmp_path / "run", input_template="{a} {b}")
    halves = [text.split(" ", 1) for text in TEXTS[:4]]
    (tmp_path / "in.csv").write_text(support.table(halves, header="ab"))
    flags = [f"--model_dir={model_dir}", "--input=in.csv", "--output=out"]
    assert support.pegasus("summarize", *flags, cwd=tmp_path).returncode == 0
    assert [line["summary"] for line in json_lines(tmp_path / "out")] == GREEDY[:4]
