"""What is stored with scores, to tell later whether others can be compared with them."""

import dataclasses
from typing import Any

from pegasus.decoding import search
from pegasus.evaluation import score_table, text_scores
from pegasus.evaluation.sets import EvalSet
from pegasus.params.pretrain_params import PretrainParams
from pegasus.params.schema import INPUT_FORM, Params

_OTHER_SETTINGS = (
    *INPUT_FORM,
    *("max_input_len", "max_target_len", "bucket_decode_len", "task_id", "label_smoothing"),
)


def of(params: Params, dataset: EvalSet, averaged: bool) -> dict[str, Any]:
    decoding = dataclasses.asdict(search.Settings.from_params(params))
    if isinstance(params, PretrainParams):
        decoding["masking"] = params.masking()
    return {
        "data": {
            "pattern": dataset.shown_pattern,
            "fingerprint": dataset.fingerprint,
            "first": len(dataset.source),
            "of": dataset.available,
        },
        "weights": "averaged" if averaged else "live",
        "params": decoding | {name: getattr(params, name) for name in _OTHER_SETTINGS},
        **text_scores.settings(params.rouge_tokenizer),
        "bootstrap": {"resamples": score_table.RESAMPLES, "seed": params.seed},
    }


def comparable(first: dict[str, Any], second: dict[str, Any]) -> bool:
    """Tells whether two settings give the same means."""

    def telling(stored: dict[str, Any]) -> list[object]:
        # Scores that are older than a param were made with its default.
        names = (*_OTHER_SETTINGS, *search.Settings.__dataclass_fields__)
        params = {name: getattr(Params, name) for name in names} | stored["params"]
        data = stored["data"]
        decoding = params if params["temperature"] else params | {"seed": 0}
        return [
            data["fingerprint"],
            data["first"],
            decoding,
            *(stored[k] for k in ("weights", "rouge", "bleu")),
        ]

    try:
        return telling(first) == telling(second)
    except (KeyError, TypeError):
        return False
