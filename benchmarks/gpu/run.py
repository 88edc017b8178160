"""Checks and times the exported steps on a GPU. Needs JAX, and no TensorFlow.

Usage: python -m benchmarks.gpu.run DIR [--profiles=DIR] [NAME...]

Prints a line of JSON for each program, and exits with status 1 if a check failed. So far it has
run only on JAX's CPU backend.
"""

import argparse
import collections
import functools
import hashlib
import json
import pathlib
import re
import statistics
import sys
import tempfile
import time
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

from benchmarks.gpu.programs import Program, on_device
from pegasus.devices import peaks

Figures = dict[str, Any]

_TOLERANCE = 1e-3  # That of tests/test_reference.py.
# These round their products, so their weights drift and only their losses are held to a bound.
_LOSS_TOLERANCES = {"tf32": 1e-3, "float16": 1e-3, "bfloat16": 1e-2}
_LOSS_SCALE = "loss_scale/value"
_ROUNDS = 3
_PROFILED_STEPS = 4


def _train(program: Program, state: Sequence[Any], feeds: Iterable[list[Any]]) -> tuple[Any, Any]:
    """Returns the last state, and each step's summed loss, gradient norm and votes to stop."""
    figures = []
    for feed in feeds:
        *state, latest = program(*state, *feed)
        figures.append(latest)
    return jax.block_until_ready(state), figures


def _digest(arrays: Iterable[Any]) -> str:
    return hashlib.sha256(b"".join(np.asarray(x).tobytes() for x in arrays)).hexdigest()[:12]


def _worst_ratio(ours: np.ndarray, theirs: np.ndarray) -> float:
    return float(np.abs(ours / theirs - 1).max())


def check(program: Program) -> Figures:
    start, tokens = program.group("start"), program.arrays["feed/target_tokens"]
    first, feeds = on_device(list(start.values())), [*map(program.feed, range(len(tokens)))]
    runs = [_train(program, first, feeds) for _ in range(5)]
    state, (losses, norms, _) = runs[0][0], np.array(runs[0][1]).T
    final = dict(zip(start, map(np.asarray, state), strict=True))

    def errors(source: str, theirs: Mapping[str, np.ndarray]) -> Figures:
        """Of the worst weight, beside its size and beside how far it has moved."""
        gaps = {name: np.linalg.norm(final[name] - value) for name, value in theirs.items()}
        sizes = [gaps[name] / np.linalg.norm(theirs[name]) for name in gaps]
        moves = [gaps[name] / np.linalg.norm(theirs[name] - start[name]) for name in gaps]
        return {f"weights_vs_{source}": np.max(sizes), f"change_vs_{source}": np.max(moves)}

    cpu_losses, cpu_norms, _ = program.arrays["cpu_figures"].T
    figures = {
        "loss_vs_cpu": _worst_ratio(losses, cpu_losses),
        "norm_vs_cpu": _worst_ratio(norms, cpu_norms),
        **errors("cpu", program.group("cpu")),
    }
    if "loss" in program.arrays:
        figures["loss_vs_reference"] = _worst_ratio(losses / tokens, program.arrays["loss"])
        figures |= errors("reference", program.group("final"))
    # The same state and batch, so only the masks can differ.
    at_steps = [float(program(*first, *program.feed(0, step=n))[-1][0]) for n in (0, 1, 2, 0)]
    tolerance = _LOSS_TOLERANCES.get(program.name, _TOLERANCE)
    bounded = "loss" if program.name in _LOSS_TOLERANCES else ("loss", "weights")
    verdicts = {
        "agrees": all(v < tolerance for k, v in figures.items() if k.startswith(bounded)),
        "skips_non_finite": _skips_non_finite(program, final),
        "masks_follow_step": bool(np.isfinite(at_steps).all())
        and len(set(at_steps)) == (3 if program.facts["dropout"] else 1),
    }
    digests = [_digest(state) for state, _ in runs]
    repeats = {"distinct_of_5_runs": len(set(digests)), "digest": digests[0]}
    return figures | repeats | verdicts | {"passed": all(verdicts.values())}


def _skips_non_finite(program: Program, state: Mapping[str, np.ndarray]) -> bool:
    gamma = "encoder/LayerNorm/gamma"
    cases = [
        (state, program.feed(0, target_tokens=0)),  # A finite loss, and an infinite gradient.
        ({**state, gamma: state[gamma] * np.float32("nan")}, program.feed(0)),
    ]
    if _LOSS_SCALE in state:
        cases.append(({**state, _LOSS_SCALE: np.array(2**16, np.float32)}, program.feed(0)))

    def skips(before: Mapping[str, np.ndarray], feed: list[Any]) -> bool:
        *values, figures = program(*on_device(list(before.values())), *feed)
        after = dict(zip(before, values, strict=True))
        kept = [name for name in before if not name.startswith("loss_scale/")]
        return bool(
            np.isnan(figures[1])
            and _digest(map(after.get, kept)) == _digest(map(before.get, kept))
            and (_LOSS_SCALE not in before or after[_LOSS_SCALE] == before[_LOSS_SCALE] / 2)
        )

    return all(skips(*case) for case in cases)


def decode(program: Program) -> Figures:
    (ids,) = program(
        *on_device([*program.group("start").values(), *program.group("feed").values()])
    )
    same = (np.asarray(ids) == program.arrays["expected"]).all(axis=1)
    return {"rows": len(same), "rows_as_reference": int(same.sum()), "passed": bool(same.all())}


def _first_value(number: int, name: str, shape: list[int]) -> Any:
    """Near enough to the model's own: Adafactor's slots are vectors, so a matrix is a weight."""
    if len(shape) == 2:
        return jax.random.normal(jax.random.key(number), shape) / min(shape) ** 0.5
    return jax.numpy.full(shape, name.endswith("gamma"), np.float32)


def timing(program: Program, profiles: pathlib.Path | None) -> Figures:
    facts, counts = program.facts, program.arrays["feed/count"]
    first = [_first_value(n, *item) for n, item in enumerate(facts["shapes"].items())]
    feeds = [*map(program.feed, range(len(counts)))]

    def seconds(feeds: list[list[Any]]) -> tuple[float, Any]:
        began = time.perf_counter()
        _, figures = _train(program, first, feeds)
        return (time.perf_counter() - began) / len(feeds), figures

    once, again = (_train(program, first, feeds[:2])[0] for _ in range(2))  # Also the warm-up.
    differing = sum(not (a == b).all() for a, b in zip(once, again, strict=True))
    del once, again
    times, outcomes = zip(*(seconds(feeds) for _ in range(_ROUNDS)), strict=True)
    step, outcome = statistics.median(times), np.array(outcomes[0])
    losses = outcome[:, 0] / program.arrays["feed/target_tokens"]
    peak = peaks.flops_per_sec(jax.devices()[0].device_kind, facts["compute_type"])
    slots = counts.mean() * facts["layout"][0] * np.array(facts["layout"][1:])
    figures = {
        "layout": facts["layout"],
        "micro_batches": counts.mean(),
        "real_share": list(facts["tokens"] / slots),
        "step_ms": 1e3 * step,
        "step_ms_range": [1e3 * min(times), 1e3 * max(times)],
        # With no micro-batches, what is left is the update and the call.
        "empty_step_ms": 1e3 * seconds([program.feed(0, count=0)] * len(feeds))[0],
        "examples_per_sec": facts["batch_size"] / step,
        "useful_tflops_per_sec": facts["flops"] / step / 1e12,
        "share_of_peak": peak and facts["flops"] / step / peak,
        "peak_gib": program.peak_bytes() / 2**30,
        "unpadded_flops_over_xla": facts["unpadded_flops"] / program.flops(),
        "first_and_last_loss": [losses[0], losses[-1]],
        "tensors_that_differ_on_repeat": [differing, len(first)],
        "compile_seconds": program.compile_seconds,
        "passed": bool(np.isfinite(outcome).all()),
    }
    if profiles:
        figures |= _profile(program, first, feeds[:_PROFILED_STEPS], profiles)
    return figures


def _profile(
    program: Program, state: list[Any], feeds: list[list[Any]], directory: pathlib.Path
) -> Figures:
    """Lists each kernel's milliseconds and launches in a step, with the HLO that it came from."""
    with tempfile.TemporaryDirectory() as traces:
        with jax.profiler.trace(traces):
            _train(program, state, feeds)
        (trace,) = pathlib.Path(traces).rglob("*.xplane.pb")
        planes = jax.profiler.ProfileData.from_file(str(trace)).planes
    kernels = collections.defaultdict(list)
    for plane in (plane for plane in planes if "GPU" in plane.name):
        for line in (line for line in plane.lines if line.name.startswith("Stream")):
            for event in line.events:
                kernels[event.name].append(event.duration_ns / 1e6 / len(feeds))
    text = program.executable.hlo_modules()[0].to_string()
    fusions = re.findall(r'%(\S+) = (.*?) fusion\((?:.*op_name="(.*?)")?', text)
    origins = {re.sub(r"\W", "_", name): f"{shape} {op}" for name, shape, op in fusions}
    directory.mkdir(parents=True, exist_ok=True)
    (directory / f"{program.name}.tsv").write_text(
        "".join(
            f"{sum(times):.4f}\t{len(times) / len(feeds):g}\t{name}\t{origins.get(name, '')}\n"
            for name, times in sorted(kernels.items(), key=lambda item: -sum(item[1]))
        )
    )
    return {
        "profiled_kernel_ms": sum(map(sum, kernels.values())),
        "profiled_launches": sum(map(len, kernels.values())) / len(feeds),
    }


def _rounded(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_rounded, value))
    return float(f"{value:.4g}") if isinstance(value, float | np.floating) else value


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=pathlib.Path)
    parser.add_argument("names", nargs="*", help="by default, all that the directory holds")
    parser.add_argument("--profiles", type=pathlib.Path, help="where to list each timing's kernels")
    args = parser.parse_intermixed_args()
    names = args.names or sorted(path.stem for path in args.directory.glob("*.json"))
    if not names:
        parser.error(f"nothing has been exported to {args.directory}")
    print(json.dumps({"device": jax.devices()[0].device_kind, "jax": jax.__version__}), flush=True)
    # Compiling takes far longer than measuring. It ends first, because it tries kernels out.
    with ThreadPoolExecutor() as threads:
        programs = list(threads.map(functools.partial(Program, args.directory), names))
    passed = True
    for program in programs:
        if program.facts["kind"] == "timing":
            figures = timing(program, args.profiles)
        else:
            figures = (check if program.facts["kind"] == "check" else decode)(program)
        passed &= figures["passed"]
        rounded = {name: _rounded(value) for name, value in figures.items()}
        print(json.dumps({"name": program.name} | rounded), flush=True)
    sys.exit(not passed)


if __name__ == "__main__":
    main()
