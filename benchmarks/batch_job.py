"""Times a batch job, and the rest of one that was killed after 80% of that time.

Usage: python -m benchmarks.batch_job FLAGS, with the flags of `pegasus summarize` but for --output
"""

import contextlib
import filecmp
import subprocess
import sys
import tempfile
import time

from benchmarks import processes, workloads

_KILLED_AT = 0.8


def measure(command: list[str]) -> float:
    began = time.monotonic()
    _, peak_gb = processes.run_watched(command)
    seconds = time.monotonic() - began
    print(f"{seconds:.0f} s, and {peak_gb:.2f} GB at the peak", flush=True)
    return seconds


def main() -> None:
    with tempfile.TemporaryDirectory() as directory:
        outputs = f"{directory}/whole.csv", f"{directory}/killed.csv"
        whole, killed = (
            [*workloads.PEGASUS, "summarize", *sys.argv[1:], f"--output={path}"] for path in outputs
        )
        seconds = measure(whole)
        with contextlib.suppress(subprocess.TimeoutExpired):
            subprocess.run(killed, check=True, capture_output=True, timeout=_KILLED_AT * seconds)
            sys.exit("The job ended before it was killed. Give it more inputs.")
        print(f"The rest took {measure(killed) / seconds:.0%} of a whole job's time.")
        if not filecmp.cmp(*outputs, shallow=False):
            sys.exit("The two files differ.")
        print("The two files are the same.")


if __name__ == "__main__":
    main()
