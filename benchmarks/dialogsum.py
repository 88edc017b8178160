"""Compares LoRA and distilled students with full fine-tuning, for flan-t5-small on DialogSum.

Usage: python -m benchmarks.dialogsum --data=DIRECTORY --work_dir=DIR --peer_python=PYTHON

Finished runs and scores in --work_dir are kept, so running it again goes on where it stopped.
"""

import argparse
import functools
import json
import pathlib
import sys

from benchmarks import comparison, processes, workloads
from benchmarks.comparison import Result
from pegasus.params import overrides
from pegasus.params.fields import Value

_MODEL = "google/flan-t5-small"
_WORKLOAD: dict[str, Value] = {
    "input_field": "dialogue",
    "target_field": "summary",
    "input_prefix": "summarize:",
    "max_input_len": 384,
    "max_target_len": 64,
    "batch_size": 8,
    "dropout": 0.1,
    "attention_dropout": 0.1,  # As the peer has.
    "label_smoothing": 0.0,
    "dev_share": 0,
    "precision": "float32",
}
_LORA: dict[str, Value] = {"lora_rank": 8, "learning_rate": 0.002}
_STUDENT: dict[str, Value] = {
    "num_decoder_layers": 3,
    "shrink": True,
    "freeze": "encoder embeddings",
    "num_epochs": 6,
    "learning_rate": 0.003,
}
# A student stops too early without these, and its teacher scores less with them.
_DECODING: dict[str, dict[str, Value]] = {
    name: {"min_decode_len": 24, "no_repeat_ngram_size": 4} for name in ("shrunk", "taught")
}
_ROUGE = ("rouge1-F", "rouge2-F", "rougeL-F")
# Length grouping sorts 50 steps at a time, so only a multiple of 50 meets every length.
_UNTIMED_STEPS, _TIMED_STEPS = 5, 50
_TIMED_INPUTS = 32


def training_values(args: argparse.Namespace) -> dict[str, Value]:
    return _WORKLOAD | {"train_pattern": str(args.data / "dev.jsonl"), "fit_to_data": False}


def print_quality(args: argparse.Namespace) -> None:
    teacher = str(args.work_dir / "full")
    runs = {
        "full": (f"hf:{_MODEL}", {}),
        "lora": (f"hf:{_MODEL}", _LORA),
        "shrunk": (teacher, _STUDENT),
        "taught": (teacher, _STUDENT | {"teacher": teacher}),
    }
    test: dict[str, Value] = {
        "test_pattern": str(args.data / "test.jsonl"),
        "target_field": "summary1",
    }
    scores = {}
    for name, (start, values) in runs.items():
        run, results = args.work_dir / name, args.work_dir / f"{name}.json"
        if not results.exists():
            flags = {"params": "fine_tune", "train_init_checkpoint": start}
            workloads.pegasus("train", training_values(args) | values, model_dir=run, **flags)
            workloads.pegasus(
                "evaluate",
                test | _DECODING.get(name, {}),
                model_dir=run,
                evaluate_test=True,
                full=True,
                results=results,
            )
        scores[name] = json.loads(results.read_text())["test"]
    headings = (*_ROUGE, "% of full", "words", "checkpoint MB")
    print(f"{'':8}{''.join(f'{heading:>15}' for heading in headings)}")
    for name, own in scores.items():
        share = own["rouge1-F"] / scores["full"]["rouge1-F"]
        size = max(file.stat().st_size for file in (args.work_dir / name).glob("model.ckpt-*"))
        row = (*(100 * own[each] for each in _ROUGE), 100 * share, own["word-P"], size / 1e6)
        print(f"{name:8}{''.join(f'{figure:15.2f}' for figure in row)}", flush=True)


def time_training(values: dict[str, Value], args: argparse.Namespace) -> Result:
    flags = [
        "--params=fine_tune",
        f"--train_init_checkpoint=hf:{_MODEL}",
        f"--param_overrides={overrides.join(training_values(args) | values)}",
        f"--bench_start={_UNTIMED_STEPS}",
        f"--bench_steps={_TIMED_STEPS}",
    ]
    output, peak_gb = processes.run_watched([*workloads.TRAIN, "--benchmark", *flags])
    return Result(json.loads(output)["examples_per_sec"], peak_gb)


def time_peft(args: argparse.Namespace) -> Result:
    speed, peak_gb = processes.run_module(
        args.peer_python,
        "peers.seq2seq_trainer",
        model=_MODEL,
        data=args.data / "dev.jsonl",
        workload=json.dumps(_WORKLOAD | _LORA),
        untimed_steps=_UNTIMED_STEPS,
        steps=_TIMED_STEPS,
        sampling="group_by_length",
        compiled=0,
    )
    return Result(speed, peak_gb)


def time_decoding(run: str, args: argparse.Namespace) -> Result:
    speed, peak_gb = processes.run_module(
        sys.executable,
        "summarize",
        model_dir=args.work_dir / run,
        data=args.data / "test.jsonl",
        inputs=_TIMED_INPUTS,
        input_field=_WORKLOAD["input_field"],
        param_overrides=overrides.join(_DECODING.get(run, {})),
        engine="auto",
    )
    return Result(speed, peak_gb)


# The first of each is the baseline.
_SPEEDS: dict[str, comparison.Systems] = {
    "training": {
        "peft": time_peft,
        "lora": functools.partial(time_training, _LORA),
        "full": functools.partial(time_training, {}),
    },
    "decoding": {run: functools.partial(time_decoding, run) for run in ("full", "taught")},
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", required=True, type=pathlib.Path, help="has dev and test.jsonl")
    parser.add_argument("--work_dir", required=True, type=pathlib.Path)
    parser.add_argument("--peer_python", default=sys.executable, help="one that has PEFT")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--speeds", nargs="*", choices=_SPEEDS, default=list(_SPEEDS))
    args = parser.parse_args()
    print_quality(args)
    for name in args.speeds:
        print(f"\nSpeed of {name}")
        args.systems = list(_SPEEDS[name])
        comparison.compare(_SPEEDS[name], args, baseline=args.systems[0])


if __name__ == "__main__":
    main()
