import psutil
import pytest

from tests import faults, support

pytestmark = pytest.mark.slow


def test_thirty_two_kills_and_four_stops(tmp_path):
    faults.assert_survives(tmp_path, kills=32, stops=4, seed=2)


def test_memory_is_flat_over_5000_steps(tmp_path):
    values = {"train_steps": 5100, "dev_pattern": support.DEV}
    flags = [*support.train_flags(tmp_path, **values), "--save_checkpoints_steps=50"]
    megabytes = {}
    with support.started("train", *flags, "--eval_every_steps=250") as process:
        trainer = psutil.Process(process.pid)
        for step in range(1000, 5001, 1000):
            support.read_until(process, f"step {step}/")
            everyone = [trainer, *trainer.children()]
            megabytes[step] = sum(member.memory_info().rss for member in everyone) >> 20
    print(megabytes)
    assert megabytes[5000] < 1.03 * megabytes[1000], megabytes
