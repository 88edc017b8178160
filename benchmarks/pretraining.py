"""Compares fine-tuning on 1,000 examples after pre-training with the same from scratch.

Usage: python -m benchmarks.pretraining --work_dir=DIR

Each command resumes, so running it again goes on where it stopped.
"""

import argparse
import json
import pathlib
import statistics

from benchmarks.workloads import pegasus
from pegasus.params.fields import Value

_BODIES = "tfds:aeslc-train#email_body"
_MODEL: dict[str, Value] = {
    "hidden_size": 128,
    "filter_size": 512,
    "num_heads": 4,
    "num_encoder_layers": 2,
    "num_decoder_layers": 2,
    "max_input_len": 128,
    "batch_size": 32,
}
_PRETRAINING: dict[str, Value] = {
    "train_pattern": _BODIES,
    "dev_pattern": "tfds:aeslc-validation#email_body",
    "max_target_len": 48,
    "dropout": 0.0,
    "eval_max_predictions": 128,
    "eval_every_ratio": 0.25,
}
_FINE_TUNING: dict[str, Value] = {
    "train_pattern": "tfds:aeslc-train-take_1000",
    "dev_pattern": "tfds:aeslc-validation",
    "max_target_len": 16,
    "train_steps": 500,
    "fit_to_data": False,
    "eval_max_predictions": 128,
}
_ROUGE = ("rouge1-F", "rouge2-F", "rougeL-F")


def fine_tuned(model_dir: pathlib.Path, values: dict[str, Value], start: str) -> list[float]:
    """Returns the loss at the run's best checkpoint, and ROUGE at its last.

    The loss is lowest early, when most summaries are still empty, so each score gets its own step.
    """
    flags = {"eval_every_steps": 50, "best_metric": "loss", "train_warmup_steps": 12}
    pegasus(
        "train", values, params="small", model_dir=model_dir, train_init_checkpoint=start, **flags
    )
    scores = {}
    for best, beams in ((True, 1), (False, 4)):
        results = model_dir / f"validation-{'best' if best else 'last'}.json"
        pegasus(
            "evaluate",
            {"beam_size": beams},
            model_dir=model_dir,
            best=best,
            full=True,
            results=results,
        )
        scores[best] = json.loads(results.read_text())["dev"]
    return [scores[True]["loss"], *(100 * scores[False][name] for name in _ROUGE)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work_dir", required=True, type=pathlib.Path)
    parser.add_argument("--steps", type=int, default=3000, help="of pre-training")
    parser.add_argument("--seeds", type=int, default=3, help="of fine-tuning")
    args = parser.parse_args()
    vocab, pretrained = args.work_dir / "bodies.model", args.work_dir / "pretrained"
    if not vocab.exists():
        pegasus("vocab", input=_BODIES, output=vocab, vocab_size=4000)
    model = _MODEL | {"vocab_filename": str(vocab)}
    values = model | _PRETRAINING | {"train_steps": args.steps}
    pegasus("train", values, params="pegasus_small", model_dir=pretrained)

    rows: dict[str, list[float]] = {}
    for name, start in {"scratch": "", "pretrained": str(pretrained)}.items():
        runs = {
            f"{name}, seed {seed}": fine_tuned(
                args.work_dir / f"from-{name}-{seed}", model | _FINE_TUNING | {"seed": seed}, start
            )
            for seed in range(args.seeds)
        }
        rows |= runs | {
            f"{name}, mean": list(map(statistics.mean, zip(*runs.values(), strict=True)))
        }
    print(f"{'':20}{''.join(f'{name:>10}' for name in ('loss', *_ROUGE))}")
    for name, scores in rows.items():
        print(f"{name:20}{''.join(f'{score:10.3f}' for score in scores)}")


if __name__ == "__main__":
    main()
