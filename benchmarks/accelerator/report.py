"""Prints and saves each result as it comes, and a table of them all at the end."""

import json
import pathlib
import time

from benchmarks.accelerator import examples
from benchmarks.accelerator.cases import OURS, PEER, ROWS, Case, Target
from benchmarks.accelerator.job import Figures, Job
from pegasus.backend.peaks import peak_flops
from pegasus.data.packing import Example
from pegasus.models.architectures import build_model
from pegasus.params.schema import Params
from pegasus.training.batches import training_flops

_COLUMNS = "{:26} {:>13} {:>5} {:>18} {:>17} {:>6} {:>13} {:>13}  {}"
_HEADINGS = "row", "type", "batch", "attention", "examples/s", "ratio", "utilisation", "peak GB"
_NOTES = """\
Pairs are ours / the peer's: Seq2SeqTrainer for training, and generate for decoding.
Utilisation counts no padding, and is of the maker's peak for dense matrix products."""


class Report:
    def __init__(self, file: pathlib.Path, judges: bool) -> None:
        """Unless it `judges`, it does not compare figures with their targets."""
        self._file, self._judges, self._began = file, judges, time.monotonic()
        file.touch()
        earlier = map(json.loads, file.read_text().splitlines())
        self._results = {(r["row"], r["side"]): r for r in earlier if "error" not in r}

    def has(self, case: Case) -> bool:
        return bool(self._results.get((case.row, case.side), {}).get("job") == list(case.job))

    @property
    def all_ran(self) -> bool:
        return not any("error" in result for result in self._results.values())

    def add(self, case: Case, outcome: Figures) -> None:
        params = Params(**case.job.values)
        result: Figures = {"row": case.row, "side": case.side, "type": params.precision}
        result |= {"batch_size": params.batch_size, **outcome, "job": list(case.job)}
        if case.job.task == "training" and "error" not in result:
            result |= _work_done(case.job, params, result)
        self._results[case.row, case.side] = result
        with self._file.open("a") as lines:
            print(json.dumps(result), file=lines)
        seconds = time.monotonic() - self._began
        print(f"[{seconds:3.0f} s] {case.name}: {_described(result)}", flush=True)
        for line in (*result["warnings"], *result.get("log", ())):
            print(f"    {line}", flush=True)

    def summarize(self) -> None:
        print("\n" + _COLUMNS.format(*_HEADINGS, "target"))
        for name, row in ROWS.items():
            ours, peer = (self._results.get((name, side), {}) for side in (OURS, PEER))
            if ours or peer:
                print(self._line(name, ours, peer, row.targets))
        print(_NOTES)
        for (name, side), result in self._results.items():
            if "error" in result:
                print(f"{name}.{side}: {_described(result)}")
        used = {f"{r['library']} on {r['device']}" for r in self._results.values() if "device" in r}
        print(*sorted(used), sep="\n", flush=True)

    def _line(self, name: str, ours: Figures, peer: Figures, targets: tuple[Target, ...]) -> str:
        def pair(figure: str, form: str, unit: float = 1) -> str:
            return " / ".join(_shown(side.get(figure), form, unit) for side in (ours, peer))

        speeds = [side.get("examples_per_sec") for side in (ours, peer)]
        ratio = speeds[0] / speeds[1] if speeds[0] and speeds[1] else None
        verdicts = (_verdict(each, (ours | {"ratio": ratio}).get(each.figure)) for each in targets)
        return _COLUMNS.format(
            name,
            (ours or peer)["type"],
            (ours or peer)["batch_size"],
            ours.get("attention", "-"),
            pair("examples_per_sec", ".1f"),
            _shown(ratio, ".2f"),
            pair("utilisation", ".1%"),
            pair("peak_bytes", ".1f", 1e9),
            "; ".join(verdicts) if self._judges else "",
        ).rstrip()


def _work_done(job: Job, params: Params, result: Figures) -> Figures:
    """One count of an example's operations serves both sides."""
    data = [Example(*pair) for pair in examples.draw(job)]
    each = training_flops(build_model(params, params.vocab_rows), data) / len(data)
    rate = each * result["examples_per_sec"]
    peak = peak_flops(result["device"], params.precision)
    return {"flops_per_sec": rate, "utilisation": peak and rate / peak}


def _described(result: Figures) -> str:
    if "error" in result:
        return f"FAILED: {result['error']}"
    forms = {
        "examples_per_sec": "{:.1f} examples/s",
        "utilisation": "utilisation {:.1%}",
        "peak_bytes": "peak {:,} bytes",
        "attention": "{} attention",
        "layout": "{}",
        "padding_share": "padding {:.0%}",
        "seconds_to_compile": "compiled in {:.0f} s",
    }
    return ", ".join(form.format(result[k]) for k, form in forms.items() if result.get(k))


def _verdict(target: Target, value: float | None) -> str:
    form = ".0%" if target.figure == "utilisation" else "g"
    wanted = f"{target.figure} {target.least:{form}}, aim {target.aim:{form}}"
    if value is None:
        return f"{wanted}: not measured"
    reached = (value >= target.least) + (value >= target.aim)
    return f"{wanted}: {('MISSED', 'met', 'aim met')[reached]}"


def _shown(value: float | None, form: str, unit: float = 1) -> str:
    return "-" if value is None else format(value / unit, form)
