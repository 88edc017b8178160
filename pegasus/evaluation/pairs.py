"""Measures how likely a model finds each of an input's summaries, and so which it prefers."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from pegasus.backend.device import Device
from pegasus.backend.hosts import Hosts
from pegasus.backend.ops import Spec, Tensor
from pegasus.backend.pool import DevicePool
from pegasus.checkpoints.trained import TrainedModel
from pegasus.data.packing import MicroBatch, SeveralTargets, bucket_size
from pegasus.data.sources.blocks import Source
from pegasus.data.tokenizing import ExampleEncoder
from pegasus.evaluation.metrics import OF_PAIRS
from pegasus.models import loss
from pegasus.models.architectures import for_device, for_several_targets, is_built_in
from pegasus.models.dropout import Dropout
from pegasus.models.interface import Rows, Weights, weight_signature
from pegasus.terminal import Progress

_ROWS_AT_ONCE = 512
_LEAST_WIDTH = 64

# An input, and its summaries.
Summaries = tuple[str, Sequence[str]]


def pairs_of(source: Source) -> Iterator[Summaries]:
    """Yields the rows that have a rejected summary, which comes second."""
    for row in source.texts():
        if (rejected := getattr(row, "rejected", "")).strip() not in ("", row.targets.strip()):
            yield row.inputs, (row.targets, rejected)


class TargetScorer:
    """Compiles once, and can then score with any weights of the model."""

    def __init__(self, trained: TrainedModel, device: Device, hosts: Hosts | None = None) -> None:
        self._params, self._device, self._hosts = trained.params, device, hosts
        self._encoder = ExampleEncoder.from_params(trained.params, trained.vocabulary)
        # A fused kernel would have to know how many targets a row holds.
        model = for_device(trained.model, trained.params.replace(attention="plain"), device)
        self._shares_inputs = is_built_in(model)
        self._model = for_several_targets(model) if self._shares_inputs else model
        self._compiled = functools.cache(self._compile)

    def measure(self, weights: Weights, source: Source) -> dict[str, float]:
        """Compares the mean log-probabilities of the two summaries' tokens. A tie is not right."""
        pairs, margins = pairs_of(source), []
        with Progress("pair", len(source), fleeting=True) as progress:
            while some := list(itertools.islice(pairs, _ROWS_AT_ONCE)):
                means = [[x.mean() for x in own] for own in self.log_probs(weights, some)]
                margins += [better - worse for better, worse in means]
                progress.add(len(some))
        figures = np.greater(margins, 0), np.array(margins)
        return {n: float(x.mean()) for n, x in zip(OF_PAIRS, figures, strict=True) if margins}

    def log_probs(self, weights: Weights, rows: Sequence[Summaries]) -> list[list[np.ndarray]]:
        """Returns those of each summary's tokens."""
        encoder, examples, numbers = self._encoder, [], itertools.count(1)
        for text, summaries in rows:
            targets = list(map(encoder.encode_target, summaries))
            inputs, _ = encoder.encode_input(text, len(targets[0]))
            for own in [targets] if self._shares_inputs else [[ids] for ids in targets]:
                # Packing changes the order, so each target has its number in place of a rank.
                examples.append(SeveralTargets.of(inputs, own, itertools.islice(numbers, len(own))))
        width = bucket_size(max(len(example.targets) for example in examples), _LEAST_WIDTH)
        layout = self._device.padded_layout(self._params, width)
        pieces = loss.pieces_for(layout.most_target_slots(width), self._model.num_ids)
        program, batches = self._compiled(pieces), layout.pack(examples)

        def run(weights: Weights, batch: MicroBatch) -> list[np.ndarray]:
            return [np.asarray(program(weights, batch.inputs, batch.targets[:3]))]

        found: dict[int, np.ndarray] = {}
        pool = DevicePool(self._device, weights, self._hosts)
        with self._device.failures_explained("Lower micro_batch_size or max_input_len."):
            for batch, (slots,) in zip(batches, pool.map_over_hosts(run, batches), strict=True):
                owners = batch.targets[3]
                found |= {n: slots[owners == n].astype(float) for n in np.unique(owners) if n}
        in_order = (found[number] for number in sorted(found))
        return [list(itertools.islice(in_order, len(summaries))) for _, summaries in rows]

    def _compile(self, pieces: int) -> Callable[..., Tensor]:
        def of_slots(weights: Weights, *sides: Tensor) -> Tensor:
            inputs, targets = (Rows(side[0], side[1], side[2]) for side in sides)
            forward = loss.Forward.of(self._model, weights, inputs, targets, Dropout())
            return dataclasses.replace(forward, pieces=pieces).log_probs()

        side, params = Spec((3, None, None), "int32"), self._device.resolved(self._params)
        return self._device.compile(
            of_slots, weight_signature(self._model), side, side, precision=params.matmul_precision
        )
