"""Writes the manual's tables of flags, params and transformers' names, from the code.

Usage: python -m tools.reference
"""

import dataclasses
import pathlib
import subprocess
import sys
from collections.abc import Iterable, Iterator
from typing import Any
from xml.etree import ElementTree

from pegasus.__main__ import VERBS
from pegasus.params import overrides, transformers_names
from pegasus.params.schema import Params, PretrainParams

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
    "either": ("Training and evaluation", "`eval.NAME` sets one for evaluation alone."),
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
    for verb, purpose in VERBS.items():
        yield f"## pegasus {verb}\n\n{purpose}\n"
        command = [sys.executable, "-m", "pegasus", verb, "--helpxml"]
        flags = ElementTree.fromstring(subprocess.run(command, capture_output=True).stdout)
        yield from _table("Flag", map(_flag_row, flags.findall("flag[key='yes']")))


def _flag_row(flag: ElementTree.Element) -> tuple[str, str, str]:
    meaning = flag.findtext("meaning", "")
    if choices := [f"`{choice.text}`" for choice in flag.findall("enum_value")]:
        meaning = f"{meaning.partition(': ')[2]} One of {', '.join(choices)}."
    return f"--{flag.findtext('name')}", flag.findtext("default", "").replace("None", ""), meaning


def _params_page() -> Iterator[str]:
    yield f"# Params\n\n{_NOTE}"
    yield "A [preset](../params.md) changes the defaults; `pegasus params NAME` shows its values.\n"
    common = dataclasses.fields(Params)
    for use, (title, rule) in _USES.items():
        yield f"## {title}\n\n{rule}\n"
        yield from _table("Param", (_param_row(f) for f in common if f.metadata["use"] == use))
    yield "## Pre-training\n\nOnly the [pre-training presets](../pretraining.md) have these.\n"
    yield from _table("Param", map(_param_row, dataclasses.fields(PretrainParams)[len(common) :]))


def _param_row(field: dataclasses.Field[Any]) -> tuple[str, str, str]:
    about, notes = field.metadata, []
    if about["choices"]:
        notes.append(f"One of {', '.join(f'`{choice}`' for choice in about['choices'])}.")
    if limits := " and ".join(f"{name} {limit:,}" for name, limit in about["bounds"].items()):
        notes.append(f"{limits.capitalize()}.")
    if about["limit"]:
        notes.append(f"Limit: {about['limit']:,}.".replace("1" + ",000" * 6, "10^18"))
    if about["of"]:
        notes.append(f"Only for {', '.join(f'`{model}`' for model in about['of'])}.")
    default = getattr(PretrainParams, field.name)
    shown = "" if default == "" else overrides.spell(default)
    return field.name, shown, " ".join([about["meaning"], *notes])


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
