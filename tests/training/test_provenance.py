import json
import logging
import sys

import pytest

from pegasus import files, redaction
from pegasus.backend import tf
from pegasus.checkpoints.run_directory import RunDirectory
from pegasus.params import saved
from pegasus.training.callbacks.provenance import LogFile, describe_checkout
from tests import support
from tests.support import TINY, run

# In two parts, so that no scanner takes this file for a leak.
SECRET, TOKEN = "correct-horse" + "-battery-9", "hf_" + "x" * 34


def git(directory, *arguments):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
    result = run("git", *identity, *arguments, cwd=directory)
    assert result.returncode == 0, result.stderr
    return result.stdout.strip()


@pytest.mark.long
def test_a_start_is_explained_and_holds_no_secret(tmp_path):
    git(tmp_path, "init", "--initial-branch=trial")
    for name in ("notes.py", "keys.py", ".env"):
        (tmp_path / name).write_text("before\n")
    git(tmp_path, "add", ".")
    git(tmp_path, "commit", "--message=First")
    git(tmp_path, "remote", "add", "origin", f"https://me:{SECRET}@example.com/x")
    (tmp_path / "notes.py").write_text("after\n")
    (tmp_path / "keys.py").write_text(f"login('{TOKEN}', '{SECRET}')\n")
    (tmp_path / ".env").write_text("X=dotenv-value\n")
    (tmp_path / "new.py").touch()

    flags = [*support.train_flags("run", train_steps=2), "--verbosity=-2", "--store_diff"]
    variables = {"SERVICE_PASSWORD": SECRET, "PLAIN": "plain-variable"}
    result = support.pegasus("train", *flags, cwd=tmp_path, **variables)
    assert (result.returncode, result.stderr) == (0, "")

    start = tmp_path / "run/starts/0001"
    about = json.loads((start / "start.json").read_text())
    assert about["command"][1:] == ["-m", "pegasus", "train", *flags]
    assert about["params"] == support.reference_params(**TINY, train_steps=2).values()
    assert about["packages"]["numpy"] == sys.modules["numpy"].__version__
    assert tf.__version__ in (
        about["packages"].get(f"tensorflow{end}") for end in ("", "_tpu", "-tpu")
    )
    assert about["options"]["device"]["iterations_per_loop"] == 1000
    assert (about["devices"]["names"], about["first_step"]) == (["CPU:0"], 0)
    commit = git(tmp_path, "rev-parse", "HEAD")
    assert about["git"] == {
        "commit": commit,
        "branch": "trial",
        "dirty": True,
        "diff_is_whole": False,
        "left_out": [".env"],
        "untracked": ["new.py"],
    }
    assert (start / "changes.diff").stat().st_mode & 0o077 == 0
    git(tmp_path, "checkout", ".")
    git(tmp_path, "apply", start / "changes.diff")
    assert (tmp_path / "notes.py").read_text() == "after\n"
    assert " INFO step 2/2  loss" in (start / "log.txt").read_text()
    everything = b"".join(support.snapshot(tmp_path / "run").values())
    for text in (SECRET, TOKEN, "dotenv-value", "plain-variable", "SERVICE_PASSWORD"):
        assert text.encode() not in everything


@pytest.mark.long
def test_a_run_and_its_export_hold_none_of_the_users_text(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    git(tmp_path, "init")
    for name in ("note.txt", "data.jsonl"):
        (tmp_path / name).touch()
    git(tmp_path, "add", ".")
    git(tmp_path, "commit", "--message=First")
    (tmp_path / "note.txt").write_text("Quokka")
    (tmp_path / "Quokka.txt").touch()
    pairs = [(f"Quokka {text}", f"Quokka {summary}") for text, summary in support.dev_pairs()]
    pattern = support.write_jsonl(tmp_path / "data.jsonl", pairs)
    with open("data.jsonl", "a") as file:
        file.write('{"Quokka": 1}\n')  # The reason to skip it lists its keys.
    values = {"train_pattern": pattern, "dev_pattern": pattern, "max_bad_records": 1}
    params = support.reference_params(**TINY, **values, eval_max_predictions=4)
    support.train("run", params, 2, eval_every_steps=2, export_format=["huggingface"])

    written = support.snapshot(tmp_path / "run")
    assert any(path.parent.name == "validation_dev" for path in written)
    quoting = {path.name: path for path, content in written.items() if b"Quokka" in content}
    assert quoting.keys() <= {"data-index.json"}
    for path in (*quoting.values(), tmp_path / "run/starts/0001/log.txt"):
        assert path.stat().st_mode & 0o077 == 0
    about = json.loads((tmp_path / "run/starts/0001/start.json").read_text())["git"]
    assert (about["commit"], about["dirty"]) == (git(tmp_path, "rev-parse", "HEAD"), True)
    git(tmp_path, "checkout", ".")
    assert describe_checkout("run", with_diff=False).facts["dirty"] is False


@pytest.mark.parametrize("store_samples", [False, True])
def test_the_log_quotes_data_only_on_request(tmp_path, store_samples):
    log, path = LogFile(RunDirectory(files.Path(tmp_path)), store_samples), tmp_path / "log.txt"
    text = "Quokka"
    with pytest.raises(KeyError), log.listening():
        logging.getLogger("pegasus.any").info("Before %s", text, extra=redaction.QUOTES_DATA)
        log.write_to(files.Path(path))
        logging.getLogger("pegasus.any").warning("After %s", text, extra=redaction.QUOTES_DATA)
        logging.getLogger("pegasus.any").info("A count")
        raise KeyError(text)
    assert path.read_text().count(text) == 3 * store_samples
    assert all(part in path.read_text() for part in ("A count", "KeyError", "test_provenance.py"))


@pytest.mark.long
def test_a_library_call_keeps_its_log_and_shows_no_more_than_was_asked(
    tmp_path, caplog, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GIT_CEILING_DIRECTORIES", str(tmp_path.parent))
    support.train(
        tmp_path, support.reference_params(**TINY, max_target_len=64), 1, train_warmup_steps=5
    )
    assert [record.levelno for record in caplog.records] == [logging.WARNING]
    assert " INFO Saved " in (tmp_path / "starts/0001/log.txt").read_text()
    assert json.loads((tmp_path / "starts/0001/start.json").read_text())["git"] is None
    assert not logging.getLogger("pegasus").isEnabledFor(logging.INFO)


@pytest.mark.parametrize(
    "form",
    [
        "--db_password={}",
        "a=1,mine.api_key={},b=2",
        'HF_TOKEN = "{}"',
        '"client_secret": "{}"',
        "def f(token: str = '{}'):",
        "https://me:{}@example.com/x",
        "https://example.com/x?access_token={}&b=2",
        "Authorization: Bearer {}",
        "--param_overrides=train_pattern=db:host=h password={}",
        "https://{}@example.com/x",
        "sql://me:p@{}@example.com/x",
        "sql://me:a/{}@example.com/x",
        "https://example.com/x?X-Amz-Signature={}",
        "WANDB_KEY={}",
        "password: {}",
        "+-----BEGIN RSA PRIVATE " + "KEY-----\n+{}\n",
    ],
)
def test_forms_of_credentials(form):
    assert SECRET not in redaction.redacted(form.format(SECRET))


def test_ordinary_text_is_left_alone(monkeypatch):
    monkeypatch.setenv("TOKENIZER_DIR", "/data/models")
    code = (
        'if token == "a": token = tokens[0]; f(api_key=api_key, password=ask(), sep_token="</s>")'
    )
    assert redaction.redacted(f"{code} /data/models") == f"{code} /data/models"
    text = "eos_token=1,max_tokens=5,parser_mask_word_by_msk_token_prob=0.8 gs://b/a@1 key=3"
    assert redaction.redacted(text) == text


def test_a_path_is_saved_as_it_is():
    for path in ("sk-news-summaries-2024.csv", "gs://b/day_key=2026-01-01T10/is_secret=no/a.csv"):
        assert saved.recorded(support.reference_params(dev_pattern=path))["dev_pattern"] == path
