"""Lets all the cases prepare at once, since compiling takes minutes, and times one at a time."""

import pathlib
import time
from collections.abc import Callable, Sequence

from benchmarks.accelerator.cases import Case
from benchmarks.accelerator.job import Figures
from benchmarks.accelerator.process import Process

# Shares of the time limit.
_PREPARING, _PREPARING_WITH_TARGET, _LONGEST_TURN = 0.55, 0.9, 0.13
_POLL_SECONDS = 0.1


def run(
    check: Case,
    cases: Sequence[Case],
    seconds: float,
    logs: pathlib.Path,
    report: Callable[[Case, Figures], None],
) -> None:
    """Reports every case once, and leaves no process behind. Earlier cases get earlier turns."""
    began = time.monotonic()
    live: list[Process] = []

    def left(share: float = 1.0) -> float:
        return began + share * seconds - time.monotonic()

    def finish(process: Process) -> None:
        outcome = process.outcome()
        live.remove(process)
        process.close()
        report(process.case, outcome)

    def finish_check(process: Process) -> None:
        failed = "error" in process.outcome()
        finish(process)
        for at, other in enumerate(live):
            if failed and other.case.may_fuse:
                other.close()
                live[at] = Process(other.case.with_plain_attention(), logs)

    def give_turn(process: Process) -> None:
        # One that still compiles would use the cores, and the GPU to tune its kernels.
        late = [other for other in live if not other.is_ready]
        for other in late:
            other.pause()
        process.take_turn(min(_LONGEST_TURN * seconds, left()))
        finish(process)
        for other in late:
            other.resume()

    try:
        live.append(checking := Process(check, logs))
        for case in cases:
            try:
                live.append(Process(case, logs))
            except OSError as error:
                report(case, {"error": f"did not start: {error}"})
        while live and left() > 0:
            ready, is_late = [p for p in live if p.is_ready], left(_PREPARING) < 0
            if left(_PREPARING_WITH_TARGET) > 0 and any(p.case.has_target for p in live):
                ready = [p for p in ready if p.case.has_target]  # No other may hold these up.
            if checking in live:
                # Its verdict comes first, since it decides which attention the others have.
                if checking.has_ended or is_late:
                    finish_check(checking)
            elif ended := [p for p in live if p.has_ended]:
                finish(ended[0])
            elif ready and (is_late or all(p.is_ready for p in live)):
                give_turn(ready[0])
            time.sleep(_POLL_SECONDS)
        outcomes = [(process.case, process.outcome()) for process in live]
    finally:
        for process in live:
            process.kill()
        for process in live:
            process.close()
    for case, outcome in outcomes:
        report(case, outcome)
