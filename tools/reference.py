"""Writes the manual's tables of flags, params and transformers' names, from the code.

Usage: python -m tools.reference
"""

import importlib
import pathlib
from collections.abc import Iterable, Iterator
from typing import Any

from absl import flags

from pegasus.__main__ import VERBS
from pegasus.backend.options import DeviceOptions
from pegasus.params import extensions, overrides, schema, transformers_names
from pegasus.params.fields import Param

_DIRECTORY = pathlib.Path(__file__).parent.parent / "docs/reference"
_NOTE = "`python -m tools.reference` writes this page from the declarations in the code."
_FROM_TRANSFORMERS = """# Coming from transformers

This command does what `run_summarization.py` does. It fine-tunes a model of the hub on a file:

```sh
pegasus train --params=fine_tune --train_init_checkpoint=hf:google-t5/t5-small \\
  --model_dir=runs/t5 --param_overrides=train_pattern=train.csv,batch_size=8,num_epochs=3
```

A name with two dashes is a flag. Any other is a param, which goes into `--param_overrides` or a
[config file](params.md). If you write one of transformers' names, the error gives ours.

`learning_rate`, `weight_decay`, `warmup_ratio`, `seed`, `top_k`, `top_p`, `temperature` and
`no_repeat_ngram_size` keep their names. The optimizer is Adafactor unless you set
`optimizer_name=adamw`, so set that too if you bring a rate with you.
[Export](export.md) takes the model back to transformers.
"""
_USES = {
    "architecture": ("Architecture", "They define the weights, so a resume cannot change them."),
    "shared": ("Data and vocabulary", "Training and evaluation must agree on these."),
    "eval_may_override": ("Training and evaluation", "`eval.NAME` sets one for evaluation alone."),
    "training": ("Training", "Only training reads these."),
    "evaluation": ("Decoding and evaluation", "A resume may change any of these."),
}


def pages() -> dict[pathlib.Path, str]:
    return {
        _DIRECTORY / "flags.md": "\n".join(_flags_page()),
        _DIRECTORY / "params.md": "\n".join(_params_page()),
        _DIRECTORY.parent / "from-transformers.md": "\n".join(_transformers_page()),
    }


def _flags_page() -> Iterator[str]:
    yield f"# Flags\n\n{_NOTE}"
    yield "`pegasus VERB --help` prints the same. Turn a true-or-false flag off with `--noNAME`.\n"
    rows = {verb: _flag_rows(verb) for verb in VERBS}
    # A flag that several verbs share is listed once, under the verbs that take it.
    takers = {
        row: [verb for verb in rows if row in rows[verb]] for own in rows.values() for row in own
    }
    devices = {f"--{field.name}" for field in DeviceOptions.declared()}
    shared = {
        "Devices": [row for row in rows["train"] if row[0] in devices],
        "Params": [row for row in takers if len(takers[row]) == len(VERBS)],
    }
    yield "## Devices\n"
    yield "`train`, `evaluate`, `continuous_eval`, `summarize`, `serve` and `compare` take them.\n"
    yield from _table("Flag", shared["Devices"])
    yield "## Every verb\n"
    yield from _table("Flag", shared["Params"])
    listed = {*shared["Devices"], *shared["Params"]}
    for verb, own in rows.items():
        yield f"## pegasus {verb}\n\n{VERBS[verb]}\n"
        has_devices = set(shared["Devices"]) <= set(own)
        again = [row for row in own if row in listed and row not in shared["Params"]]
        if names := [f"`{row[0]}`" for row in again if not (has_devices and row[0] in devices)]:
            yield f"As above: {', '.join(names)}.\n"
        if new := [row for row in own if row not in listed]:
            yield from _table("Flag", new)
        listed |= set(own)


def _flag_rows(verb: str) -> list[tuple[str, str, str]]:
    with importlib.import_module(f"pegasus.bin.{verb}").main.flags_defined() as names:
        return [_flag_row(flags.FLAGS[name]) for name in names]


def _flag_row(flag: Any) -> tuple[str, str, str]:
    meaning, default = flag.help, "" if flag.default in (None, []) else str(flag.default)
    if choices := [f"`{choice}`" for choice in getattr(flag.parser, "enum_values", ())]:
        meaning = f"{meaning.partition(': ')[2]} One of {', '.join(choices)}."
    return f"--{flag.name}", default.lower() if flag.boolean else default, meaning


def _params_page() -> Iterator[str]:
    yield f"# Params\n\n{_NOTE}"
    yield "A [preset](../params.md) changes the defaults. `pegasus params NAME` shows its values."
    yield "Each number has a range, and a limit far above real use, which an error names.\n"
    params = [p for name, p in schema.declarations().items() if "." not in name]
    for use, (title, rule) in _USES.items():
        yield f"## {title}\n\n{rule}\n"
        own = (p for p in params if p.use == use and p.name not in schema.PRETRAINING)
        yield from _table("Param", map(_param_row, own))
    yield "## Pre-training\n\nOnly the [pre-training presets](../pretraining.md) have these.\n"
    yield from _table("Param", map(_param_row, schema.PRETRAINING.values()))


def _param_row(param: Param) -> tuple[str, str, str]:
    notes = [f"One of {', '.join(f'`{choice}`' for choice in param.choices)}."] * bool(
        param.choices
    )
    entries = [pair for registry in extensions.CHOSEN for pair in registry.built_in().items()]
    if owners := [f"`{name}`" for name, entry in entries if param.name in entry.params]:
        notes.append(f"For {', '.join(owners)}.")
    shown = "" if param.default == "" else overrides.spell(param.default)
    return param.name, shown, " ".join([param.meaning, *notes])


def _transformers_page() -> Iterator[str]:
    yield _FROM_TRANSFORMERS
    for title, names in transformers_names.NAMES.items():
        yield f"## {title}\n\n| In transformers | Here | Remark |\n|---|---|---|"
        for theirs, (ours, remark) in names.items():
            yield f"| `{theirs}` | {ours and f'`{ours}`'} | {remark} |"
        yield ""
    yield f"{_NOTE}\n"


def _table(kind: str, rows: Iterable[tuple[str, str, str]]) -> Iterator[str]:
    yield f"| {kind} | Default | Meaning |\n|---|---|---|"
    for name, default, meaning in rows:
        yield f"| `{name}` | {default} | {meaning.replace('<', '&lt;')} |"
    yield ""


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text)
