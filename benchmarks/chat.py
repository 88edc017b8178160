"""Times LoRA and decoding of a chat model beside PEFT and `generate`, and compares the summaries.

Usage: python -m benchmarks.chat training|greedy|beams --data=FILE --peer_python=PYTHON
"""

import argparse
import functools
import itertools
import json
import sys
import tempfile
import time
from typing import Any

import pegasus
from benchmarks import comparison, processes, workloads
from benchmarks.comparison import Result
from pegasus.checkpoints.hub.chat import DEFAULT_PREFIX
from pegasus.checkpoints.hub.model import HubModel
from pegasus.data import sources
from pegasus.params import overrides
from pegasus.params.fields import Value
from pegasus.params.schema import Params

_BATCH_SIZE, _RANK, _UNTIMED_STEPS = 8, 8, 3
# Trainer's length grouping sorts 50 batches at a time. Every fourth of those is timed.
_GROUPED, _EVERY = 50, 4
_INPUTS, _INPUTS_AT_ONCE, _MOST_IDS = 32, 16, 128


def rows(args: argparse.Namespace, count: int) -> list[tuple[str, str]]:
    source = sources.open_source(args.data, Params())
    return [(row.inputs, row.targets) for row in itertools.islice(source.texts(), count)]


def batches(args: argparse.Namespace) -> list[list[tuple[str, str]]]:
    model = HubModel(f"hf:{args.model}")
    vocabulary = model.vocabulary(model.params)
    assert vocabulary
    pairs = rows(args, _GROUPED * _BATCH_SIZE)
    pairs.sort(key=lambda pair: len(vocabulary.encode("".join(pair), 10**6)))
    starts = range(2 * _BATCH_SIZE, len(pairs), _EVERY * _BATCH_SIZE)
    return [pairs[at : at + _BATCH_SIZE] for at in starts]


def run_peer(args: argparse.Namespace, **job: object) -> tuple[dict[str, Any], float]:
    with tempfile.NamedTemporaryFile("w") as file:
        print(json.dumps(job | {"model": args.model}), file=file, flush=True)
        output, peak_gb = processes.run_watched(
            [args.peer_python, "-m", "benchmarks.peers.chat", file.name]
        )
    return json.loads(output.splitlines()[-1]), peak_gb


def message(text: str) -> str:
    return f"{DEFAULT_PREFIX}\n\n{text}"


def time_peft(args: argparse.Namespace, logits_to_keep: bool = False) -> Result:
    chats = [[(message(text), summary) for text, summary in batch] for batch in batches(args)]
    job = {"lora_rank": _RANK, "precision": args.precision, "logits_to_keep": logits_to_keep}
    result, peak_gb = run_peer(args, batches=chats, **job)
    return Result(len(chats) * _BATCH_SIZE / result["seconds"], peak_gb)


def time_lora(args: argparse.Namespace) -> Result:
    some = batches(args)
    with tempfile.NamedTemporaryFile("w", suffix=".jsonl") as file:
        for text, summary in itertools.chain(*some):
            print(json.dumps({"text": text, "summary": summary}), file=file, flush=True)
        values: dict[str, Value] = {
            "train_pattern": file.name,
            "batch_size": _BATCH_SIZE,
            "lora_rank": _RANK,
        }
        values |= {"dev_share": 0, "precision": args.precision}
        flags = [
            "--params=fine_tune",
            f"--train_init_checkpoint=hf:{args.model}",
            f"--param_overrides={overrides.join(values)}",
            f"--bench_start={_UNTIMED_STEPS}",
            f"--bench_steps={len(some)}",
        ]
        output, peak_gb = processes.run_watched([*workloads.TRAIN, "--benchmark", *flags])
    return Result(json.loads(output)["examples_per_sec"], peak_gb)


def time_generate(args: argparse.Namespace) -> Result:
    messages = [message(text) for text, _ in rows(args, _INPUTS)]
    options = {"max_new_tokens": _MOST_IDS, "num_beams": args.beams}
    result, peak_gb = run_peer(args, messages=messages, batch_size=_INPUTS_AT_ONCE, options=options)
    args.theirs = result["summaries"]
    return Result(_INPUTS / result["seconds"], peak_gb)


def summarize(args: argparse.Namespace) -> None:
    """Runs in a process of its own, whose memory is watched."""
    changes = f"batch_size={_INPUTS_AT_ONCE},max_decode_len={_MOST_IDS},beam_size={args.beams}"
    summarizer = pegasus.load(f"hf:{args.model}", param_overrides=changes)
    texts = [text for text, _ in rows(args, _INPUTS)]
    summarizer.summarize(["Reads the weights."])
    start = time.perf_counter()
    summaries = summarizer.summarize(texts)
    print(json.dumps({"seconds": time.perf_counter() - start, "summaries": summaries}))


def time_search(args: argparse.Namespace) -> Result:
    command = [sys.executable, "-m", "benchmarks.chat", *sys.argv[1:], "--ours_alone"]
    output, peak_gb = processes.run_watched(command)
    result = json.loads(output)
    same = sum(a == b for a, b in zip(result["summaries"], args.theirs, strict=True))
    return Result(_INPUTS / result["seconds"], peak_gb, {f"same of {_INPUTS}": same})


# The first of each is the baseline.
_TRAINING: comparison.Systems = {
    "peft": time_peft,
    "peft_few_logits": functools.partial(time_peft, logits_to_keep=True),
    "pegasus": time_lora,
}
_DECODING: comparison.Systems = {"generate": time_generate, "pegasus": time_search}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=["training", "greedy", "beams"])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--data", required=True, help="a file of inputs and summaries")
    parser.add_argument("--peer_python", default=sys.executable, help="one that has PEFT")
    parser.add_argument(
        "--precision", choices=["float32", "bfloat16"], default="float32", help="of training"
    )
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--ours_alone", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    args.beams = 4 if args.job == "beams" else 1
    if args.ours_alone:
        return summarize(args)
    systems = _TRAINING if args.job == "training" else _DECODING
    args.systems = list(systems)
    comparison.compare(
        systems, args, args.systems[0], [("pegasus", name) for name in args.systems[1:-1]]
    )


if __name__ == "__main__":
    main()
