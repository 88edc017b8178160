"""Scores a model on one evaluation set, and records the settings that the scores depend on."""

import copy
import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from pegasus.backend import ops
from pegasus.backend.device import Device
from pegasus.backend.hosts import Hosts
from pegasus.backend.ops import Spec, Tensor
from pegasus.backend.pool import DevicePool
from pegasus.checkpoints.trained import OpenModel, TrainedModel
from pegasus.data.packing import FixedLayout, MicroBatch
from pegasus.data.sources.blocks import Source
from pegasus.data.tokenizing import ExampleEncoder
from pegasus.errors import UserError
from pegasus.evaluation import metrics, scoring
from pegasus.evaluation.pairs import TargetScorer
from pegasus.evaluation.scoring import Evaluation, ScoredExample
from pegasus.evaluation.sets import EvalSet
from pegasus.inference import faithfulness
from pegasus.inference.predictor import LengthCounts, Predictor
from pegasus.inference.search import SearchSettings
from pegasus.models import loss
from pegasus.models.architectures import for_device, for_rows
from pegasus.models.dropout import Dropout
from pegasus.models.interface import Model, Rows, Weights, weight_signature
from pegasus.params.schema import INPUT_FORM, PRETRAINING, Params
from pegasus.terminal import Progress


class Evaluator:
    """Compiles once, and can then score any checkpoint with the same params and vocabulary."""

    def __init__(
        self,
        first: OpenModel,
        device: Device,
        metric_names: Sequence[str] = (),
        hosts: Hosts | None = None,
    ) -> None:
        """The `hosts` share the work, if they all evaluate the same sets."""
        self._predictor = Predictor(first, device, hosts=hosts)
        self._metrics = metrics.opened(metrics.build(metric_names, first.params), device)
        self._encoder = ExampleEncoder.from_params(first.params, first.vocabulary)
        # A CTranslate2 export only writes summaries.
        self.likelihood = (
            Likelihood(first, device, hosts) if isinstance(first, TrainedModel) else None
        )
        self._pairs = (
            TargetScorer(first, device, hosts) if isinstance(first, TrainedModel) else None
        )

    def evaluate(
        self,
        trained: OpenModel,
        dataset: EvalSet,
        on_example: Callable[[ScoredExample], None] = lambda example: None,
    ) -> Evaluation:
        source, counts, encoder = dataset.source, LengthCounts(), self._encoder
        settings = score_settings(trained.params, dataset, trained.averaged, self._metrics)
        settings["precision"] = self._predictor.precision
        weights = self._predictor.weights_of(trained)
        items, ahead = itertools.tee(encoder.kept_items(source))
        with Progress("example", len(source), fleeting=True) as progress:
            inputs = (item.sides[0] for item in ahead)
            predictions = self._predictor.predict(weights, inputs, counts, progress.add)
            pairs = zip(map(encoder.readable, items), predictions, strict=True)
            evaluation = scoring.score(dataset, settings, pairs, self._metrics, on_example)
        del weights, predictions, pairs  # They may hold a rounded copy of the model.
        scores = self.measure(trained, source) if dataset.has_references else {}
        scores |= evaluation.scores
        return dataclasses.replace(evaluation, scores=scores, step=trained.step, counts=counts)

    def measure(self, trained: OpenModel, source: Source) -> dict[str, float]:
        """Returns only the figures that need no decoding."""
        if not (self.likelihood and self._pairs and isinstance(trained, TrainedModel)):
            return {}
        figures = self.likelihood.measure(trained.weights, source)
        return figures | self._pairs.measure(trained.weights, source)


_EXAMPLES_AT_ONCE = 512
_LARGEST_EXPONENT = 700  # JSON has no infinity.


class Likelihood:
    """Measures loss, perplexity and token accuracy, with the reference as the decoder's input."""

    def __init__(self, trained: TrainedModel, device: Device, hosts: Hosts | None = None) -> None:
        self._params, self._device, self._hosts = trained.params, device, hosts
        self._model = for_device(trained.model, trained.params, device)
        self.encoder = ExampleEncoder.from_params(trained.params, trained.vocabulary)
        target_slots = self._params.examples_at_once * self._params.max_target_len
        self._pieces = loss.pieces_for(target_slots, self._model.num_ids)
        self._programs: dict[int, Callable[..., Tensor]] = {}

    def measure(self, weights: Weights, source: Source) -> dict[str, float]:
        """Each figure is a mean over all the target tokens, however they are batched."""
        params, totals = self._params, np.zeros(4)
        items = self.encoder.kept_items(source)
        examples, sample = itertools.tee(self.encoder(*item.sides) for item in items)
        if next(copy.copy(sample), None) is None:
            raise UserError(scoring.NO_EXAMPLES)
        layout = self._device.layout(params, itertools.cycle(sample))
        del sample  # Otherwise `tee` would hold every example for it.
        if isinstance(layout, FixedLayout):
            layout = dataclasses.replace(layout, rows=layout.rows * self._device.replicas_in_a_call)
        pool = DevicePool(self._device, weights, self._hosts)
        program = self._program(layout.examples_a_row)

        def sums(weights: Weights, batch: MicroBatch) -> list[np.ndarray]:
            return [np.asarray(program(weights, *batch), np.float64)]

        with (
            Progress("reference", len(source), fleeting=True) as progress,
            self._device.failures_explained("Lower micro_batch_size or max_input_len."),
        ):
            while some := list(itertools.islice(examples, _EXAMPLES_AT_ONCE)):
                totals += sum(each for (each,) in pool.map_over_hosts(sums, layout.pack(some)))
                progress.add(len(some))
        smoothed, plain, right = (totals[1:] / totals[0]).tolist()
        perplexity = math.exp(min(plain, _LARGEST_EXPONENT))
        return {"loss": smoothed, "perplexity": perplexity, "token_accuracy": right}

    def _program(self, examples_a_row: int) -> Callable[..., Tensor]:
        if examples_a_row not in self._programs:
            model, side = for_rows(self._model, examples_a_row), Spec((3, None, None), "int32")
            self._programs[examples_a_row] = self._device.compile(
                functools.partial(self._sums, model),
                *(weight_signature(model), side, side),
                precision=self._device.resolved(self._params).matmul_precision,
            )
        return self._programs[examples_a_row]

    def _sums(
        self, model: Model, weights: Weights, input_side: Tensor, target_side: Tensor
    ) -> Tensor:
        inputs, targets = (Rows(side[0], side[1], side[2]) for side in (input_side, target_side))
        totals = ops.zeros([4])
        states = loss.Forward.of(model, weights, inputs, targets, Dropout()).states
        for piece, ids_N, real_N in loss.split(states, targets, self._pieces):
            logits_NxV = model.logits(weights, ops.after(totals, piece))
            figures = [
                ops.ones_like(real_N),
                loss.cross_entropy(logits_NxV, ids_N, self._params.label_smoothing),
                loss.cross_entropy(logits_NxV, ids_N, 0.0),
                ops.cast(ops.argmax(logits_NxV, -1) == ids_N, "float32"),
            ]
            totals += ops.sum(ops.stack(figures) * real_N, axis=1)
        return totals


_OTHER_SETTINGS = (
    *INPUT_FORM,
    *("max_input_len", "max_target_len", "bucket_decode_len", "task_id", "label_smoothing"),
    *("long_inputs", "rerank", "rerank_candidates"),
)


def score_settings(
    params: Params,
    dataset: EvalSet,
    averaged: bool,
    chosen: Mapping[str, metrics.Metric] | None = None,
) -> dict[str, Any]:
    return scoring.settings_of(params, dataset, chosen) | model_settings(params, averaged)


def model_settings(params: Params, averaged: bool) -> dict[str, Any]:
    decoding = dataclasses.asdict(SearchSettings.from_params(params))
    if params.rerank == faithfulness.NAME:
        decoding["faithfulness_model"] = params["faithfulness_model"]
    if params.pretrains:
        decoding["masking"] = _masking(params)
    return {
        "weights": "averaged" if averaged else "live",
        "params": decoding | {name: getattr(params, name) for name in _OTHER_SETTINGS},
    }


def _masking(params: Params) -> dict[str, Any]:
    return {name: params[name] for name in ("seed", *PRETRAINING)}


def are_comparable(results: dict[str, Any], settings: dict[str, Any], metric: str = "") -> bool:
    """Tells whether stored results are what these settings would give, in one metric or in all."""
    stored = comparable_part(results, metric)
    return bool(stored) and stored == comparable_part({"settings": settings}, metric)


def comparable_part(results: dict[str, Any], metric: str = "") -> list[object]:
    """Returns the settings that the scores depend on, or nothing if the record is damaged."""
    try:
        stored = results["settings"]
        # Scores that are older than a param were made with its default.
        names = (*_OTHER_SETTINGS, *SearchSettings.__dataclass_fields__)
        params = {name: getattr(Params, name) for name in names} | stored["params"]
        if "masking" in params:
            params["masking"] = _masking(Params(pretrains=True)) | params["masking"]
        decoding = params if params["temperature"] else params | {"seed": 0}
        data = stored["data"]
        # Up to format 2 a limit took the first examples, and not a sample.
        first = data.get("first", data["of"])
        examples = data.get("scored", first) if first == data["of"] else f"the first {first}"
        rouge = dict(stored["rouge"])
        if rouge["tokenizer"] == "auto":  # Format 1 chose for each example, and counted.
            chosen = {0: "ascii", results["examples"]: "unicode"}
            rouge["tokenizer"] = chosen.get(results["scored_as_unicode"])
        if metric and "Lsum" not in metric:
            rouge = {key: value for key, value in rouge.items() if not key.startswith("sentence_")}
        if metric in metrics.LIKELIHOOD:
            rouge.clear()
        others = stored["weights"], stored["bleu"], stored.get("references")
        own = stored.get(metrics.owners().get(metric))  # Of a metric that --metrics adds.
        return [data["fingerprint"], examples, decoding, rouge, *others, own]
    except (KeyError, TypeError, AttributeError):
        return []
