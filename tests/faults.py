"""Kills the real trainer again and again, and compares the outcome with an undisturbed run's."""

import itertools
import os
import random
import re
import signal
import time

import numpy as np

from tests import support

STEPS_A_KILL = 60
EXACT = ("step", "loss", "gradient_norm", "learning_rate", "padding_share", "skipped_steps")


def exact_figures(model_dir):
    return [[line[key] for key in EXACT] for line in support.metrics(model_dir)]


def assert_survives(directory, kills, stops, seed, engine="tensorflow"):
    """`kills` are by SIGKILL, and `stops` by SIGTERM and SIGINT in turn."""
    rng, last = random.Random(seed), STEPS_A_KILL * (kills + stops + 1)
    # An epoch is 6.4 steps, and no interval divides another.
    values = {"train_pattern": support.DEV, "dev_pattern": support.DEV, "batch_size": 5}
    values |= {"vocab_filename": "", "weight_averaging_decay": 0.9, "eval_max_predictions": 4}
    flags = [f"--train_steps_overrides=50,{last // 2},{last}", "--train_warmup_steps=20"]
    flags += ["--save_checkpoints_steps=7", "--save_summary_steps=10", "--keep_checkpoint_max=2"]
    flags += ["--eval_every_steps=93", "--best_metric=loss", f"--engine={engine}"]
    calm, rough = directory / "calm", directory / "rough"
    commands = {d: ["train", *support.train_flags(d, **values), *flags] for d in (calm, rough)}
    assert support.pegasus(*commands[calm]).returncode == 0

    moments = itertools.cycle([_while_writing, _while_training, _while_listing, _while_starting])
    faults = [(signal.SIGKILL, moment) for moment in itertools.islice(moments, kills)]
    gentle = itertools.cycle([signal.SIGTERM, signal.SIGINT])
    faults += [(number, _while_training) for number in itertools.islice(gentle, stops)]
    rng.shuffle(faults)
    for count, (number, moment) in enumerate(faults):
        with support.started(*commands[rough]) as process:
            moment(process, rough, count * STEPS_A_KILL + rng.randrange(STEPS_A_KILL), rng)
            process.send_signal(number)
            assert process.wait(120) == (-9 if number == signal.SIGKILL else 128 + number)
    result = support.pegasus(*commands[rough])
    assert result.returncode == 0, result.stderr

    np.testing.assert_equal(*(support.tensors(d / f"model.ckpt-{last}") for d in (rough, calm)))
    assert exact_figures(rough) == exact_figures(calm)
    for name in ("evaluations.jsonl", "best.json", "vocab.model"):
        assert (rough / name).read_bytes() == (calm / name).read_bytes(), name
    # Nothing that a kill left behind is still there.
    assert _kinds_of_file(rough) == _kinds_of_file(calm)
    assert {50, last // 2, last} <= set(support.saved_steps(rough))


def _kinds_of_file(model_dir):
    names = (path.name for path in model_dir.iterdir() if not path.name.startswith("events."))
    return {re.sub(r"ckpt-\d+", "ckpt", name) for name in names}


def _while_starting(process, model_dir, step, rng):
    support.read_until(process, "Using ")
    time.sleep(rng.uniform(0, 2))


def _while_training(process, model_dir, step, rng):
    logged = (re.match(r"step (\d+)/", line) for line in process.stderr)
    assert any(match and int(match[1]) >= step for match in logged)
    time.sleep(rng.uniform(0, 0.05))


def _while_writing(process, model_dir, step, rng):
    def is_writing():
        return any(re.search("tempstate|checkpoint-tmp", name) for name in os.listdir(model_dir))

    _freeze_when(process, model_dir, step, rng, is_writing)


def _while_listing(process, model_dir, step, rng):
    _freeze_when(process, model_dir, step, rng, lambda: any(model_dir.glob(".checkpoint.*")))


def _freeze_when(process, model_dir, step, rng, is_saving):
    """Leaves the process stopped in the middle of a save."""
    _while_training(process, model_dir, step, rng)
    while True:
        assert process.poll() is None
        # Run in short bursts, so that even a save of a millisecond is caught on a busy machine.
        process.send_signal(signal.SIGSTOP)
        os.waitid(os.P_PID, process.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)
        if is_saving():
            return
        process.send_signal(signal.SIGCONT)
        time.sleep(rng.uniform(0, 0.001))
