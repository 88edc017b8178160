"""Summarizes texts in Python, with decoding params that may differ from call to call."""

import functools
import logging
from collections.abc import Iterable, Mapping
from typing import Any, overload

from pegasus.backend.device import Device
from pegasus.checkpoints.trained import OpenModel
from pegasus.errors import UserError, suggest
from pegasus.inference.predictor import Candidate, LengthCounts, Prediction, Predictor
from pegasus.inference.search import SearchSettings
from pegasus.models.interface import Weights
from pegasus.params import overrides, resolver, transformers_names
from pegasus.params.schema import Params

_log = logging.getLogger(__name__)

_OPTIONS = (
    *SearchSettings.__dataclass_fields__,
    *("long_inputs", "bucket_decode_len", "task_id", "precision", "rerank", "rerank_candidates"),
)
_MOST_COMPILED = 4


class Summarizer:
    """Keywords of its methods are decoding params, which hold for that call."""

    def __init__(self, trained: OpenModel, device: Device) -> None:
        self._predictors = Predictors(trained, device, _MOST_COMPILED)

    @overload
    def summarize(self, texts: str, **options: Any) -> str: ...
    @overload
    def summarize(self, texts: Iterable[str], **options: Any) -> list[str]: ...
    def summarize(self, texts: str | Iterable[str], **options: Any) -> str | list[str]:
        """Returns a summary for each text, in order, or for a lone string its summary."""
        if isinstance(texts, str):
            return self.summarize([texts], **options)[0]
        return [prediction.text for prediction in self._predict(texts, 0, options)]

    @overload
    def candidates(self, texts: str, count: int, **options: Any) -> list[Candidate]: ...
    @overload
    def candidates(
        self, texts: Iterable[str], count: int, **options: Any
    ) -> list[list[Candidate]]: ...
    def candidates(
        self, texts: str | Iterable[str], count: int, **options: Any
    ) -> list[Candidate] | list[list[Candidate]]:
        """Like `summarize`, with a list of the best summaries and their scores in place of one."""
        if isinstance(texts, str):
            return self.candidates([texts], count, **options)[0]
        if type(count) is not int or count < 1:
            raise UserError(f"count is {count!r:.40}. Pass a whole number from 1 up.")
        return [list(each.candidates) for each in self._predict(texts, count, options)]

    def _predict(
        self, texts: Iterable[str], candidates: int, options: dict[str, Any]
    ) -> list[Prediction]:
        for name in options.keys() - set(_OPTIONS):
            advice = transformers_names.advice(name) or suggest(name, _OPTIONS)
            raise UserError(f"{name} is no decoding param. {advice}")
        predictor, weights, params = self._predictors.get(options, candidates)
        checked = (_checked(number, text) for number, text in enumerate(texts))
        counts = LengthCounts()
        predictions = list(predictor.predict(weights, checked, counts))
        # Python shows only warnings, unless the caller has set logging up.
        level = logging.WARNING if counts.truncated else logging.INFO
        _log.log(level, counts.describe(params))
        return predictions


class Predictors:
    """Keeps a compiled search for each of the last `most` sets of decoding params, or for all."""

    def __init__(self, trained: OpenModel, device: Device, most: int | None) -> None:
        warn_if_only_pretrained(trained)
        self._get = functools.lru_cache(most)(functools.partial(_predictor, trained, device, {}))
        self.get({})

    def get(
        self, changes: Mapping[str, Any], candidates: int = 0
    ) -> tuple[Predictor, Weights, Params]:
        return self._get(tuple(sorted(overrides.parse(changes).items())), candidates)


def _predictor(
    trained: OpenModel,
    device: Device,
    rounded: dict[str, Weights],
    changes: Iterable[tuple[str, str]],
    candidates: int,
) -> tuple[Predictor, Weights, Params]:
    """`rounded` keeps one copy of the weights for each precision, whatever the other options."""
    trained = trained.with_params(resolver.override(trained.params, dict(changes)))
    predictor = Predictor(trained, device, candidates)
    if predictor.precision not in rounded:
        rounded[predictor.precision] = predictor.weights_of(trained)
    return predictor, rounded[predictor.precision], trained.params


def warn_if_only_pretrained(trained: OpenModel) -> None:
    if trained.params.pretrains:
        _log.warning(
            "%s has only been pre-trained, which teaches a model to fill gaps. For summaries, "
            "fine-tune it first, by naming it as --train_init_checkpoint.",
            trained,
        )


def _checked(number: int, text: object) -> str:
    if not isinstance(text, str):
        raise UserError(f"texts[{number}] is of type {type(text).__name__}. Pass strings only.")
    try:
        text.encode()
    except UnicodeEncodeError:
        raise UserError(f"texts[{number}] holds half of a surrogate pair. Remove it.") from None
    return text
