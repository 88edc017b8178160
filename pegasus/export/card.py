"""The model card of an export: a README.md with the metadata that the Hugging Face hub reads."""

import importlib.resources
import re
from collections.abc import Mapping, Sequence
from typing import Any

import jinja2
import yaml

from pegasus import redaction
from pegasus.checkpoints.hub import name_in
from pegasus.checkpoints.hub.model import HubModel
from pegasus.checkpoints.trained import TrainedModel
from pegasus.inference.search import SearchSettings
from pegasus.params import overrides
from pegasus.params.schema import Params

_LIBRARIES = {"huggingface": "transformers", "saved_model": "tensorflow"}
_ROUGE = {f"rouge{kind}-F": f"ROUGE-{kind}" for kind in ("1", "2", "L", "Lsum")}

# The name of a set, and its results.
Scores = Sequence[tuple[str, Mapping[str, Any]]]


def render(trained: TrainedModel, name: str, scores: Scores, holds_its_base: bool) -> str:
    """`name` is the format's. The card names no file, and quotes no example."""
    place, params = trained.place, trained.params
    facts = place.facts if isinstance(place, HubModel) else trained.run.facts()
    published = facts.get("published", {})
    base = published.get("card", {})
    if published.get("revision"):  # It is on the hub. An older run has recorded only that.
        base = {"base_model": name_in(published["location"])} | base
    library = _LIBRARIES.get(name, name.removesuffix("_int8"))
    metadata = {"pipeline_tag": "summarization", "library_name": library, **base}
    metadata["tags"] = ["pegasus-trainer"]
    if scores:
        metadata["model-index"] = [{"name": "Summarizer", "results": list(map(_result, scores))}]
    search = [n for n in SearchSettings.__dataclass_fields__ if params[n] != getattr(Params, n)]
    decoding = {n: params[n] for n in dict.fromkeys(["beam_size", "max_decode_len", *search])}
    source = importlib.resources.files(__package__).joinpath("card.md").read_text()
    template: jinja2.Template = jinja2.Template(
        source, trim_blocks=True, undefined=jinja2.StrictUndefined
    )
    return template.render(
        metadata=yaml.safe_dump(metadata, sort_keys=False),
        base=base,
        is_published=bool(published),
        params=params,
        step=trained.step,
        format=name,
        library=library,
        kind="CausalLM" if params.is_decoder_only else "Seq2SeqLM",
        has_prompt=trained.vocabulary.has_prompt,
        holds_its_base=holds_its_base,
        decoding=overrides.join(decoding),
        scores=scores,
        rouge=_ROUGE,
        fenced=_fenced,
    )


def _result(scored: tuple[str, Mapping[str, Any]]) -> dict[str, Any]:
    name, results = scored
    return {
        "task": {"type": "summarization"},
        "dataset": {"name": name, "type": "custom"},
        "metrics": [
            {"type": key.removesuffix("-F"), "name": title, "value": round(100 * results[key], 2)}
            for key, title in _ROUGE.items()
        ],
    }


def _fenced(text: str) -> str:
    """In a fence that is longer than any in it, a user's text is neither Markdown nor HTML."""
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}text\n{redaction.redacted(text)}\n{fence}"
