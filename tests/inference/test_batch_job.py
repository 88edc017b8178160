"""Jobs that go on after a kill, shards, and candidates."""

import csv
import json
import os
import time

import numpy as np
import pytest

import pegasus
from pegasus import files
from pegasus.data import sources
from pegasus.data.packing import Example
from pegasus.errors import UserError
from pegasus.inference import batch_job
from pegasus.inference.batch_job import BatchJob, Columns
from pegasus.inference.summarizer import warn_if_only_pretrained
from pegasus.params import registry
from tests import support
from tests.inference.test_summarize import BEAM, GREEDY, TEXTS, summarize
from tests.support import DEV, opened

SAMPLING = "temperature=1.5,batch_size=2"


@pytest.fixture(scope="module")
def model_dir(tmp_path_factory):
    return support.reference_run(tmp_path_factory.mktemp("run"))


@pytest.fixture(scope="module")
def summarizer(model_dir):
    return pegasus.load(model_dir)


class Stopped(Exception):
    pass


def test_a_job_goes_on_or_starts_again(model_dir, tmp_path, monkeypatch, log):
    monkeypatch.setattr(batch_job, "_SECONDS_BETWEEN_SAVES", 0)
    device, trained = support.cpu(), opened(model_dir, SAMPLING)
    job, decoded = BatchJob(trained, device, Columns(trained.params)), []
    decoder, output = job._predictor._decoder, files.Output(str(tmp_path / "out"), "--output")

    def work(source, most_batches=99):
        def counted(*arguments):
            if len(decoded) >= most_batches:
                raise Stopped
            decoded.append(arguments)
            return decoder(*arguments)

        decoded.clear()
        job._predictor._decoder, saved = counted, job.saved_work(source, output)
        with saved.resumed():
            return list(job.rows(source.texts(), lambda count: None, saved))

    pairs = [(f"{n} {text}", "") for n, text in enumerate(TEXTS * 3)]
    source = sources.open_inputs(support.write_jsonl(tmp_path / "in", pairs))
    calm = work(source)
    assert (len(decoded), os.listdir(tmp_path)) == (48, ["in"])
    with pytest.raises(Stopped):
        work(source, 40)  # In the second window.
    done = len(decoded)
    assert {path.stat().st_mode & 0o777 for path in tmp_path.glob(".out.progress/*.json")} == {
        0o600
    }
    (tmp_path / ".out.123.partial").touch()
    assert (work(source), len(decoded), os.listdir(tmp_path)) == (calm, 48 - done, ["in"])

    with pytest.raises(Stopped):
        work(source, 4)
    assert len(work(source.between(0, 8))) == 2 * len(decoded) == 8
    assert "starts again, since the input changed" in log.text


@pytest.mark.parametrize("what", ["the model", "the settings"])
def test_a_job_notices_what_has_changed(model_dir, tmp_path, log, what):
    source, output = sources.open_inputs(DEV), files.Output(str(tmp_path / "out"), "--output")
    other = opened(model_dir, "seed=1" if what == "the settings" else None)
    if what == "the model":
        other.weights["encoder/LayerNorm/beta"] += 1
    before, after = (
        BatchJob(each, support.cpu(engine="auto"), Columns(each.params)).saved_work(source, output)
        for each in (opened(model_dir), other)
    )
    with pytest.raises(UserError, match="Another job is running"), before.resumed():
        before.window(0, lambda cached: ["old"])
        after.resumed().__enter__()
    with after.resumed():
        assert after.window(0, lambda cached: ["new"]) == ["new"]
    assert f"since {what} changed" in log.text


@pytest.mark.long
def test_a_killed_job_and_shards_give_the_undisturbed_file(model_dir, tmp_path):
    rows = [(f"{n:05}", f"{n} {text}") for n, text in enumerate(TEXTS * 5)]
    (tmp_path / "in.csv").write_text(support.table(rows, header=("id", "text")))
    flags = [f"--input={tmp_path}/in.csv", "--keep_fields=id", f"--param_overrides={SAMPLING}"]
    flags += ["--candidates=2"]
    assert summarize(model_dir, *flags, "--output=calm.csv", cwd=tmp_path).returncode == 0

    command = ["summarize", f"--model_dir={model_dir}", *flags, f"--output={tmp_path}/rough.csv"]
    with support.started(*command) as process:
        while process.poll() is None and not (tmp_path / ".rough.csv.progress/0.json").exists():
            time.sleep(0.005)
    result = support.pegasus(*command)
    assert "Going on with the work" in result.stderr
    assert (tmp_path / "rough.csv").read_bytes() == (tmp_path / "calm.csv").read_bytes()
    assert sorted(os.listdir(tmp_path)) == ["calm.csv", "in.csv", "rough.csv"]

    with open(tmp_path / "calm.csv", encoding="utf-8-sig", newline="") as file:
        calm = list(csv.DictReader(file))
    assert list(calm[7]) == ["id", "summary", "score", "summary_2", "score_2"]
    lines = summarize(model_dir, *flags, "--shard=1/10").stdout.splitlines()
    assert [json.loads(line)["id"] for line in lines] == [f"{n:05}" for n in range(16, 32)]


@pytest.mark.parametrize("shards", [1, 3, 40])
def test_shards_cover_the_input_once(tmp_path, shards):
    for name in "ab":
        support.write_jsonl(tmp_path / name, [(f"{name}{n}", "") for n in range(130)])
    whole = sources.open_inputs(f"jsonl:{tmp_path}/*")
    parts = (whole.between(260 * k // shards, 260 * (k + 1) // shards) for k in range(shards))
    assert [row for part in parts for row in part.texts()] == list(whole.texts())


@pytest.mark.long
@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([f"--input={DEV}", "--shard=4/4"], "K from 0 to N - 1"),
        (["--text=a", "--keep_fields=id"], "for the rows of a file"),
        ([f"--input={DEV}", "--keep_fields=summary"], 'two columns "summary"'),
        (["--text=a", "--candidates=2"], "Set beam_size=2"),
    ],
)
def test_mistakes_are_found_without_an_engine(model_dir, flags, message):
    support.assert_error(summarize(model_dir, *flags, **support.NO_ENGINE), message)


def test_options_hold_for_one_call(summarizer):
    assert summarizer.summarize(TEXTS, beam_size=4) == BEAM
    assert summarizer.summarize(TEXTS) == GREEDY
    for options, message in [({"num_beams": 2}, "beam_size"), ({"min_decode_len": 99}, "above")]:
        with pytest.raises(UserError, match=message):
            summarizer.summarize("a", **options)


@pytest.mark.long
@support.on_both_engines
@pytest.mark.parametrize("options", [{"beam_size": 4}, {"temperature": 1.0}])
def test_a_candidates_score_is_its_normalised_log_probability(model_dir, engine, options):
    summarizer = pegasus.load(model_dir, engine=engine)
    found = summarizer.candidates(TEXTS[:8], 3, **options)
    trained, checked = opened(model_dir), 0
    if "beam_size" in options:
        assert [own[0].summary for own in found] == BEAM[:8]
    assert all(len(own) == 3 for own in found)
    assert any(len({each.summary for each in own}) == 3 for own in found)
    examples = support.encoded(
        trained, [(text, c.summary) for text, own in zip(TEXTS, found, strict=False) for c in own]
    )
    logits = support.logits(trained, [Example(*example) for example in examples])
    log_probs = logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)
    for example, candidate in zip(examples, (c for own in found for c in own), strict=True):
        count = len(example.targets)
        total, log_probs = log_probs[np.arange(count), example.targets].sum(), log_probs[count:]
        checked += candidate.score == pytest.approx(total / ((5 + count) / 6) ** 0.8, abs=1e-4)
    assert checked >= 16  # A text that is encoded again need not give the ids that it came from.


def test_a_model_that_has_only_been_pretrained_gets_a_warning(model_dir, log):
    trained = opened(model_dir)
    warn_if_only_pretrained(trained)
    assert "pre-trained" not in log.text
    params = registry.get_params("pegasus_small")(support.override_string())
    warn_if_only_pretrained(trained.with_params(params))
    assert "has only been pre-trained" in log.text
