"""The `pegasus` command: runs the program in pegasus/bin that its first argument names."""

import runpy
import sys

from pegasus import __version__
from pegasus.errors import suggest

VERBS = {
    "train": "Train a summarizer, or resume a run.",
    "evaluate": "Score a checkpoint, and write a report.",
    "continuous_eval": "Score each new checkpoint of a run.",
    "score": "Score the summaries that any system has written.",
    "compare": "Tell whether one model or system is better than another.",
    "summarize": "Summarize a text or a file of them.",
    "serve": "Answer requests for summaries over HTTP.",
    "export": "Write a model for transformers, PEFT, TensorFlow Serving or CTranslate2.",
    "data": "Report on the training data, or print its first examples.",
    "vocab": "Train a vocabulary.",
    "preflight": "Find out whether a run fits on a TPU or a GPU, without one.",
    "params": "List the presets, or show one.",
}


def main() -> int:
    verb = sys.argv.pop(1) if len(sys.argv) > 1 else "--help"
    if verb in VERBS:
        runpy.run_module(f"pegasus.bin.{verb}", run_name="__main__", alter_sys=True)
    elif verb in ("-h", "--help", "help"):
        print("Usage: pegasus VERB [--help] [FLAGS]\n")
        for name, purpose in VERBS.items():
            print(f"  {name:16} {purpose}")
    elif verb == "--version":
        print(__version__)
    else:
        print(f'Error: There is no verb "{verb}". {suggest(verb, VERBS)}', file=sys.stderr)
        return 2
    return 0


if __name__ == "__main__":
    sys.exit(main())
