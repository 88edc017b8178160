"""gs:// paths, through each engine's real clients and a mock of the service."""

import functools
import gzip
import importlib.util
import json
import os
import re
import shutil
import sys
import textwrap

import pytest

from pegasus import environment
from tests import mock_gcs, support
from tests.support import PEGASUS, REFERENCE, assert_error, run

pytestmark = pytest.mark.skipif(not shutil.which("openssl"), reason="the mock needs openssl")
needs_jax = pytest.mark.skipif(
    not (environment.has_jax() and importlib.util.find_spec("gcsfs")), reason="needs the jax extra"
)
needs_tensorflow = pytest.mark.skipif(not environment.has_tensorflow(), reason="needs TensorFlow")

IN_THE_BUCKET = {
    "train_pattern": "tfrecord:gs://bucket/data/train-*",
    "dev_pattern": "gs://bucket/data/dev.jsonl.gz",
    "vocab_filename": "gs://bucket/vocab.model",
}


@pytest.fixture
def service(tmp_path):
    with mock_gcs.serving(tmp_path) as (storage, variables):
        # A JAX run in this process may have set EPATH_USE_TF.
        variables |= {"EPATH_USE_TF": "1"}
        yield storage, functools.partial(run, cwd=tmp_path, **variables)


@pytest.fixture
def cloud(service):
    storage, run_there = service
    storage.put("data/train-0.tfrecord", (REFERENCE / "train.tfrecord").read_bytes())
    storage.put("data/dev.jsonl.gz", gzip.compress((REFERENCE / "dev.jsonl").read_bytes()))
    storage.put("vocab.model", (REFERENCE / "vocab.model").read_bytes())
    return storage, functools.partial(run_there, *PEGASUS)


@pytest.fixture
def script(service):
    """Runs code that has `files` and `bucket`. gcsfs serves it, as in a JAX run."""

    def run_script(code, **variables):
        start = "from pegasus import files\nbucket = files.user_path('gs://bucket')\n"
        command = [sys.executable, "-c", start + textwrap.dedent(code)]
        result = service[1](*command, **{"EPATH_USE_TF": "0"} | variables)
        assert result.returncode == 0 and "Traceback" not in result.stderr, result.stderr

    return run_script


@pytest.fixture
def without(tmp_path):
    """Gives a PYTHONPATH with which the named modules cannot be imported."""

    def path(*modules):
        hiding = f"import sys\nsys.modules.update(dict.fromkeys({modules}))\n"
        (tmp_path / "sitecustomize.py").write_text(hiding)
        return f"{tmp_path}{os.pathsep}{support.ROOT}"

    return path


def orbax_directories(storage):
    found = (re.match(r"run/model\.ckpt-(.*?)/", name) for name in storage.objects)
    return sorted({match[1] for match in found if match})


@pytest.mark.long
@needs_tensorflow
def test_a_run_lives_in_a_bucket(cloud, tmp_path):
    storage, pegasus = cloud
    values = IN_THE_BUCKET
    flags = [*support.train_flags("gs://bucket/run", **values), "--keep_checkpoint_max=1"]
    flags += ["--eval_every_steps=2", "--best_metric=loss", "--best_direction=max"]
    flags += ["--save_summary_steps=100"]
    for steps in (2, 5):
        result = pegasus("train", *flags, f"--train_steps_overrides={steps}")
        assert result.returncode == 0, result.stderr
    assert "Resuming from gs://bucket/run/model.ckpt-2" in result.stderr
    assert sorted(n for n in storage.objects if n.endswith(".index")) == [
        f"run/model.ckpt-{n}.index" for n in (2, 5)
    ]
    lines = [json.loads(line) for line in storage.objects["run/metrics.jsonl"].splitlines()]
    assert [line["step"] for line in lines] == [2, 5]
    support.train(tmp_path / "local", support.reference_params(**support.TINY, dev_share=0), 5)
    name = "model.ckpt-5.data-00000-of-00001"
    assert storage.objects[f"run/{name}"] == (tmp_path / "local" / name).read_bytes()
    assert max(size for name, size in storage.reads if "train" in name) <= 2**20

    model = ["--model_dir=gs://bucket/run", "--best"]
    result = pegasus("evaluate", *model, "--results=gs://bucket/out/scores.json")
    assert result.returncode == 0, result.stderr
    assert json.loads(storage.objects["out/scores.json"])["dev"]["step"] == 2
    result = pegasus(
        "summarize", *model, f"--input={values['dev_pattern']}", "--output=gs://bucket/out/x"
    )
    assert result.returncode == 0, result.stderr
    assert len(storage.objects["out/x"].splitlines()) == 32
    # The output goes up once, and the job's saved work is removed.
    assert (
        sum(name.startswith("out/.x") and ".progress" not in name for name in storage.uploads) == 1
    )
    assert not [name for name in storage.objects if name.startswith("out/.")]
    result = pegasus("export", *model, "--format=huggingface", "--output=gs://bucket/shipped")
    assert result.returncode == 0, result.stderr
    assert storage.uploads[-1] == "shipped/config.json"
    result = pegasus(
        "summarize", "--model_dir=hf:gs://bucket/shipped", f"--text={support.dev_pairs()[0][0]}"
    )
    assert result.stdout[:-1] == json.loads(storage.objects["out/x"].splitlines()[0])["summary"]
    assert not [name for name in storage.objects if "partial" in name or "temp" in name]
    assert not (tmp_path / "gs:").exists()


@pytest.mark.long
@needs_tensorflow
@pytest.mark.parametrize(
    ("model_dir", "values", "message"),
    [
        ("gs://theirs/run", {}, "Cannot reach gs://theirs/run.*403"),
        ("run", {"train_pattern": "gs://bucket/*.jsonl"}, "No file matches"),
        ("s3://bucket/run", {}, "begins with gs://"),
    ],
)
def test_a_path_that_cannot_be_reached(cloud, model_dir, values, message):
    assert_error(cloud[1]("train", *support.train_flags(model_dir, **values)), message)


@pytest.mark.long
@needs_jax
def test_a_jax_run_lives_in_a_bucket(cloud, without):
    storage, pegasus = cloud
    pegasus = functools.partial(pegasus, PYTHONPATH=without("tensorflow"))
    flags = [*support.train_flags("gs://bucket/run", **IN_THE_BUCKET), "--engine=jax"]
    flags += ["--keep_checkpoint_max=2", "--save_checkpoints_steps=1"]
    result = pegasus("train", *flags, "--train_steps_overrides=3")
    assert result.returncode == 0, result.stderr
    assert orbax_directories(storage) == ["2.orbax", "3.orbax"]

    for name in [n for n in storage.objects if re.match(r"run/model.ckpt-3.orbax/.*d/", n)]:
        storage.put(name, b"damage")
    flags += ["--eval_every_steps=4", "--best_metric=loss", "--export_format=huggingface"]
    result = pegasus("train", *flags, "--train_steps_overrides=4")
    assert result.returncode == 0, result.stderr
    assert "Resuming from gs://bucket/run/model.ckpt-2" in result.stderr
    assert orbax_directories(storage) == ["3.orbax", "3.orbax.damaged", "4.orbax"]
    assert json.loads(storage.objects["run/metrics.jsonl"].splitlines()[-1])["step"] == 4
    assert b"Resuming" in storage.objects["run/starts/0002/log.txt"]
    assert any(b"loss" in data for name, data in storage.objects.items() if "tfevents" in name)
    assert "run/export/huggingface/4/config.json" in storage.objects

    model = ["--model_dir=gs://bucket/run", "--engine=jax", "--best"]
    result = pegasus("evaluate", *model, "--results=gs://bucket/out/scores.json")
    assert result.returncode == 0, result.stderr
    assert json.loads(storage.objects["out/scores.json"])["dev"]["step"] == 4
    result = pegasus(
        "summarize", *model, f"--input={IN_THE_BUCKET['dev_pattern']}", "--output=gs://bucket/out/x"
    )
    assert result.returncode == 0, result.stderr
    assert len(storage.objects["out/x"].splitlines()) == 32
    assert not [name for name in storage.objects if "partial" in name or "tmp" in name]


@needs_jax
def test_gcsfs_sees_the_bucket_as_it_is(cloud, script):
    storage, _ = cloud
    storage.put("big", bytes(2**23))
    for name in ("marked/", "twice/", "twice/twice", "e/2/", "e/2/a", "e/2/b/c", "e/20/a"):
        storage.put(name, b"")
    script(f"""
        import gcsfs
        from pegasus.data.sources.user_files import read_spans

        assert not files.named(bucket / "marked", "*")
        assert files.named(bucket / "twice", "*") == [bucket / "twice/twice"]
        another_client = gcsfs.GCSFileSystem(skip_instance_cache=True)
        another_client.pipe("bucket/twice/new", b"")
        assert (bucket / "twice/new").exists() and files.named(bucket / "twice", "new")

        assert read_spans(bucket / "big", [0, 100, {2**22}, {2**22 + 100}]) == bytes(200)
        files.write_atomically(bucket / "no/such/folder", bytes({3 * 2**20}))
        (bucket / "e/2").rename(bucket / "e/2.abandoned")
        assert files.under(bucket / "e/2.abandoned") == [
            bucket / "e/2.abandoned/a", bucket / "e/2.abandoned/b/c"
        ]
        files.remove(bucket / "e/2.abandoned")
    """)
    assert [size for name, size in storage.reads if name == "big"] == [2**20 + 100] * 2
    assert storage.objects["no/such/folder"] == bytes(3 * 2**20)
    assert [name for name in storage.objects if name.startswith("e/")] == ["e/20/a"]


@pytest.mark.long
@needs_jax
def test_orbax_checkpoints_in_a_bucket(cloud, script):
    storage, _ = cloud
    for step in (7, 9):  # As a kill leaves them.
        storage.put(f"run/model.ckpt-{step}.orbax/d/left", b"half")
    storage.put("run/checkpoint", b'#writing: "model.ckpt-9"\n')

    def refusal(method, path):
        """Only tensorstore is refused: in writing step 5, and in reading step 7 back."""
        if "run/model.ckpt-7.orbax/commit_success.txt" in storage.objects and "alt=media" in path:
            return "ckpt-7.orbax/manifest.ocdbt" in path and 403
        return method == "POST" and "ckpt-5.orbax/ocdbt" in path and 403

    storage.refusal = refusal
    start = """
        import numpy as np
        import pytest
        from pegasus.checkpoints.store import Bundle, CheckpointList
        from pegasus.errors import UserError

        saved = CheckpointList(bucket / "run")
    """
    script(f"""{start}
        from pegasus.backend.jax import checkpoints

        def write(prefix):
            checkpoints.write(prefix, dict(w=np.arange(5.0)))

        assert saved.newest() is None
        saved.sweep()
        saved.add(1, write, keep=0)
        with pytest.raises(UserError, match="PERMISSION_DENIED"), files.reported("save", ""):
            saved.add(5, write, keep=0)
        saved.add(7, write, keep=0)
        with pytest.raises(UserError, match="^Cannot read.*PERMISSION_DENIED"):
            Bundle(saved.newest()).verified()
        saved.set_aside([saved.at(7)], saved.at(1), "abandoned")
        assert saved.steps() == {{1}}
    """)
    assert orbax_directories(storage) == ["1.orbax", "7.orbax.abandoned"]
    assert not [name for name in storage.objects if name.endswith("/left")]
    if environment.has_tensorflow():
        reading = "assert Bundle(saved.newest()).read('w').tolist() == [0, 1, 2, 3, 4]"
        script(f"{start}\n        {reading}", EPATH_USE_TF="1")


@pytest.mark.long
@needs_jax
@pytest.mark.parametrize(
    ("output", "refusal", "hidden", "message"),
    [
        ("theirs", None, [], "Cannot reach gs://theirs/x: Forbidden.*no access. Check"),
        ("bucket", 401, [], "Cannot reach gs://bucket/x: Unauthorized, 401.*credentials"),
        ("absent", None, [], "Cannot write gs://absent/x: no such bucket"),
        ("bucket/[1]", None, [], "choose a name without"),
        ("bucket", None, ["gcsfs"], "pip install gcsfs"),
    ],
)
def test_a_bucket_that_gcsfs_cannot_reach(cloud, without, output, refusal, hidden, message):
    storage, pegasus = cloud
    storage.refusal = lambda *_: refusal
    flags = [f"--input={support.DEV}", f"--output=gs://{output}/x", "--vocab_size=400"]
    result = pegasus("vocab", *flags, PYTHONPATH=without("tensorflow", *hidden))
    assert_error(result, message)


@needs_jax
def test_an_outage_is_not_the_users_mistake(cloud, script):
    cloud[0].refusal = lambda _, path: "down" in path and 503
    script("""
        import asyncio
        import pytest
        from pegasus.errors import Failure

        asyncio.sleep = lambda _, sleep=asyncio.sleep: sleep(0)  # Between gcsfs's tries.
        with pytest.raises(Failure, match="Cannot reach gs://bucket/down.*503"):
            files.user_path("gs://bucket/down")
    """)


CLIENTS = [
    pytest.param("0", id="gcsfs", marks=needs_jax),
    pytest.param("1", id="tensorflow", marks=needs_tensorflow),
]
NO_RETRY = {"GCS_RETRY_CONFIG_MAX_RETRIES": 0}
PRELUDE = """
        import asyncio
        import pytest
        from pegasus.checkpoints.run_directory import RunDirectory
        from pegasus.errors import NotThereYet, Outage, UserError

        asyncio.sleep = lambda _, sleep=asyncio.sleep: sleep(0)  # Between gcsfs's tries.
"""


@pytest.mark.long
@pytest.mark.parametrize("use_tf", CLIENTS)
def test_a_bucket_that_fails_is_not_an_empty_one(service, script, use_tf):
    storage, _ = service
    storage.put("top.csv", b"")

    def refusal(method, path):
        """A folder's name is the answer to it. Nobody may read the bucket's settings."""
        if found := re.search(r"status(\d+)", path):
            return int(found[1])
        return is_started() and path.partition("?")[0].endswith("/b/bucket") and 403

    def is_started():
        return "started" in storage.objects

    storage.refusal = refusal
    code = f"""{PRELUDE}
        from pegasus.checkpoints.store import find_checkpoint

        def refuses(path, kind):
            run = RunDirectory(path)
            questions = [path.exists, path.is_dir, run.facts, run.best, run.metrics.read]
            questions += [run.checkpoints.newest, run.checkpoints.steps]
            questions += [lambda: files.under(path), lambda: files.matches(path / "*.csv")]
            for question in [*questions, lambda: find_checkpoint(str(path), "--model_dir")]:
                with pytest.raises(kind) as caught:
                    question()
                assert not isinstance(caught.value, NotThereYet)

        (bucket / "started").write_bytes(b"now")
        for status, kind in [(403, UserError), (429, Outage), (502, Outage), (503, Outage)]:
            refuses(bucket / f"status{{status}}", kind)
        assert files.named(bucket, "*.csv") == [bucket / "top.csv"]
        assert RunDirectory(bucket / "new").checkpoints.newest() is None
        with pytest.raises(NotThereYet):
            find_checkpoint("gs://bucket/new", "--model_dir")

        if {use_tf == "0"}:
            import os, socket

            with socket.socket() as closed:
                closed.bind(("127.0.0.1", 0))
                os.environ["STORAGE_EMULATOR_HOST"] = "http://%s:%d" % closed.getsockname()
                refuses(bucket / "new", Outage)
    """
    script(code, EPATH_USE_TF=use_tf, **NO_RETRY)


@pytest.mark.long
@pytest.mark.parametrize("use_tf", CLIENTS)
def test_a_checkpoint_that_cannot_be_fetched_is_not_damaged(service, script, use_tf):
    storage, _ = service
    if use_tf == "1":
        source, part = support.ROOT / "tests/formats/1/run", ".data-"
    else:
        source, part = support.ROOT / "tests/formats/2/run", "/_METADATA"
    for path, content in support.snapshot(source).items():
        for folder in ("status403", "status503"):
            storage.put(f"{folder}/{path.relative_to(source)}", content)

    def refusal(method, path):
        is_download = "alt=media" in path or "/storage/v1/" not in path
        found = re.search(r"status(\d+)", path)
        return found and is_download and part in path and int(found[1])

    storage.refusal = refusal
    code = f"""{PRELUDE}
        from pegasus.checkpoints.store import Bundle

        for status, kind in [(403, UserError), (503, Outage)]:
            with pytest.raises(kind, match="^Cannot read"):
                Bundle(bucket / f"status{{status}}/model.ckpt-200").verified()
    """
    script(code, EPATH_USE_TF=use_tf, **NO_RETRY)


@pytest.mark.long
@pytest.mark.parametrize("use_tf", CLIENTS)
def test_a_run_in_a_bucket_is_locked(service, script, use_tf):
    code = f"""{PRELUDE}
        from pegasus import locks

        locks._RENEWAL_SECONDS = 0.1
        first, second = RunDirectory(bucket / "run"), RunDirectory(bucket / "run")
        with first.locked(), pytest.raises(UserError, match="Another trainer"), second.locked():
            pass

        locks._LEASE_SECONDS, locks.Lock._keep_renewing = 0.2, lambda _: None  # As if paused.
        with first.locked(), second.locked():
            second.mark_best(dict(step=2))
            with pytest.raises(UserError, match="has lost its lock"):
                first.mark_best(dict(step=1))
            assert second.best() == dict(step=2)
    """
    script(code, EPATH_USE_TF=use_tf)
    assert list(service[0].objects) == ["run/best.json"]


@pytest.mark.long
@needs_tensorflow
def test_an_outage_ends_a_command_with_status_1(cloud):
    storage, run_there = cloud
    storage.refusal = lambda _, path: "down" in path and 503
    flags = ["--params=small", "--param_overrides=train_pattern=gs://bucket/down.csv"]
    result = run_there("data", *flags, **NO_RETRY)
    assert_error(result, "Cannot reach gs://bucket/down.*503", status=1)
