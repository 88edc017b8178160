"""The scripts in ops/, with stand-ins for gcloud and Slurm that run everything here."""

import os
import shlex

import pytest

from tests import support
from tests.support import ROOT, run

needs_git = pytest.mark.skipif(not (ROOT / ".git").exists(), reason="needs a git checkout")
TRICKY = """--param_overrides=train_pattern="gs://b/it's $(a) [1],2\""""

# The first VM is preempted, or meets another FAULT, as its trainer starts. A VM is a directory.
GCLOUD = """
echo "$4" >>"$HOME/calls"
case $4 in
  create) install -D "$HOME/trainer" "$HOME/vm/pegasus-trainer/.venv/bin/pegasus" ;;
  delete) rm -r "$HOME/vm" ;;
  describe | list) [ ! -d "$HOME/vm" ] || cat "$HOME/vm/state" 2>/dev/null || echo READY ;;
  scp) cp "$5" "$HOME/vm/source.tar" ;;
  ssh)
    cd "$HOME/vm" && [ ! -e state ] || exit 255
    [ ! -e deaf ] || exit 255
    if [[ $6 == *setsid* && ! -e ../preempted ]]; then
      touch ../preempted; eval "${FAULT:-echo PREEMPTED >state}"; exit
    fi
    bash -c "${6#--command=}" ;;
esac
"""


def program(directory, name, body):
    (directory / name).write_text(f"#!/usr/bin/env bash\n{body}\n")
    (directory / name).chmod(0o755)


def script(name, *arguments, home, **variables):
    path = f"{home}{os.pathsep}{os.environ['PATH']}"
    return run(ROOT / "ops" / name, *arguments, HOME=home, PATH=path, timeout=180, **variables)


@needs_git
@pytest.mark.parametrize(
    ("fault", "status", "starts"),
    [("", 0, 2), ("", 2, 2), ("", 1, 4), ("touch running", 0, 2), ("touch deaf", 0, 2)],
    ids=["preempted", "a mistake", "try again", "restarted", "out of reach"],
)
def test_a_vm_that_fails_is_made_again(tmp_path, fault, status, starts):
    program(tmp_path, "gcloud", GCLOUD)
    program(tmp_path, "python3", 'echo "$*" >>"$HOME/installs"')
    program(tmp_path, "trainer", f'printf "%s\\n" "$@" >"$HOME/flags"; exit {status}')
    flags = ["--model_dir=gs://b/run", TRICKY]
    result = script(
        "tpu-vm.sh", "mine", "here", "v4-8", *flags, home=tmp_path, PAUSE_SECS=0.02, FAULT=fault
    )
    assert result.returncode == status, result.stderr
    calls = [
        call for call in (tmp_path / "calls").read_text().split() if call in ("create", "delete")
    ]
    assert calls == ["create", "delete"] * starts
    assert (tmp_path / "flags").read_text().splitlines() == [
        "train",
        "--use_tpu",
        "--num_shards=4",
        *flags,
    ]
    assert "--no-deps ." in (tmp_path / "installs").read_text()


@needs_git
def test_a_dry_run_and_a_refusal_touch_nothing(tmp_path):
    program(tmp_path, "gcloud", GCLOUD)
    result = script(
        "tpu-vm.sh", "--dry_run", "mine", "here", "v5e-8", "--model_dir=gs://b", home=tmp_path
    )
    assert result.returncode == 0
    assert "'--accelerator-type=v5litepod-8'" in result.stderr
    assert "requirements-tpu.txt" in result.stderr
    on_jax = ["--dry_run", "mine", "here", "v5e-8", "--model_dir=gs://b", "--engine=jax"]
    assert "requirements-jax-tpu.txt" in script("tpu-vm.sh", *on_jax, home=tmp_path).stderr
    a_slice = ["--dry_run", "mine", "here", "v4-32", "--model_dir=gs://b"]
    assert "requirements-jax-tpu.txt" in script("tpu-vm.sh", *a_slice, home=tmp_path).stderr
    for tpu_type, model_dir, message in [
        ("v4-8", "run", "loses its disk"),
        ("v4-32", "gs://b", "only JAX joins"),
        ("v9-8", "gs://b", "not a known TPU"),
        ("v4-x", "gs://b", "not a known TPU"),
    ]:
        flags = f"--model_dir={model_dir}", "--engine=tensorflow"
        result = script("tpu-vm.sh", "mine", "here", tpu_type, *flags, home=tmp_path)
        support.assert_error(result, message)
    assert not (tmp_path / "calls").exists()
    (tmp_path / "vm").mkdir()
    result = script("tpu-vm.sh", "mine", "here", "v4-8", "--model_dir=gs://b", home=tmp_path)
    support.assert_error(result, "mine exists")
    assert (tmp_path / "vm").exists()


@needs_git
def test_every_host_of_a_slice_gets_the_same_command(tmp_path):
    flags = ["--model_dir=gs://b", "--sharding=fsdp", "--model_shards=4"]
    result = script("tpu-vm.sh", "--dry_run", "mine", "here", "v4-128", *flags, home=tmp_path)
    assert result.returncode == 0, result.stderr
    copy, install, start, _ = (
        line for line in result.stderr.splitlines() if "--worker=all" in line
    )
    assert "'scp'" in copy and "requirements-jax-tpu.txt" in install
    assert "train --use_tpu --num_shards=16 " in start


@needs_git
def test_a_key_that_the_agent_lacks_is_reported_before_a_slice_is_made(tmp_path):
    program(tmp_path, "gcloud", GCLOUD)
    program(tmp_path, "ssh-add", "echo 3072 SHA256:other me")
    program(tmp_path, "ssh-keygen", "echo 3072 SHA256:gclouds me")
    arguments = "mine", "here", "v4-32", "--model_dir=gs://b", "--engine=jax"
    support.assert_error(script("tpu-vm.sh", *arguments, home=tmp_path), "Run: ssh-keygen")
    (tmp_path / ".ssh").mkdir()
    (tmp_path / ".ssh/google_compute_engine").touch()
    support.assert_error(script("tpu-vm.sh", *arguments, home=tmp_path), "Run: ssh-add")
    assert not (tmp_path / "calls").exists()
    program(tmp_path, "ssh-add", "echo 3072 SHA256:gclouds me")
    (tmp_path / "vm").mkdir()  # The next check stops it.
    support.assert_error(script("tpu-vm.sh", *arguments, home=tmp_path), "mine exists")


def test_the_batch_job_starts_one_step_on_all_its_nodes(tmp_path):
    program(tmp_path, "srun", 'printf "%s\\n" srun "$@"; exit 143')
    command = ["srun", "--whole", "pegasus", "train", TRICKY]
    result = script("slurm-hosts.sh", TRICKY, home=tmp_path, SLURM_JOB_NODELIST="a[1-2]")
    assert (result.returncode, result.stdout.splitlines()) == (143, command)
    assert (
        shlex.split(script("slurm-hosts.sh", "--dry_run", TRICKY, home=tmp_path).stdout) == command
    )
    support.assert_error(script("slurm-hosts.sh", TRICKY, home=tmp_path), "Submit this with sbatch")
