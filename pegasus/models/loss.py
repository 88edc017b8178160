"""What an objective sees of a micro-batch. All its logits together may be too large to hold."""

import dataclasses
import functools
from collections.abc import Callable, Container, Iterator
from typing import NamedTuple, Self

from pegasus.backend import ops
from pegasus.backend.ops import Tensor
from pegasus.models.dropout import Dropout
from pegasus.models.interface import Model, Rows, Weights

_MOST_LOGITS = 2**26  # At a time, which is 256 MiB, unless the device has much memory.
_MEMORY_A_LOGIT = 128


class Tokens(NamedTuple):
    """Some of the target slots."""

    logits_NxV: Tensor
    ids_N: Tensor
    teacher_logits_NxV: Tensor  # None without a teacher.


class Marks(NamedTuple):
    """What each slot has of its target, where an example has several. Each is [rows, width]."""

    ranks: Tensor  # From 1 for the best. Equals share one, and 0 is not ranked.
    start_log_probs: Tensor  # Of the whole target, by the model that the run started from.


def pieces_for(target_slots: int, num_ids: int, memory_bytes: int = 0) -> int:
    """Returns how many pieces keep a micro-batch's logits small on a device with that memory.

    Each piece reads the whole embedding and adds to its gradient, so fewer are faster.
    """
    # A power of two, so that hosts whose memory differs a little agree.
    most = max(1 << (memory_bytes // _MEMORY_A_LOGIT).bit_length() >> 1, _MOST_LOGITS)
    return -(-target_slots * num_ids // most)


@dataclasses.dataclass(frozen=True)
class Forward:
    """A model's pass over a micro-batch, up to the logits. Those are made in `pieces`."""

    model: Model
    weights: Weights
    targets: Rows
    states: Tensor
    pieces: int = 1
    loss_scale: Tensor | float = 1.0
    frozen: Container[str] = ()
    teacher: "Forward | None" = None
    marks: Marks | None = None

    @classmethod
    def of(
        cls, model: Model, weights: Weights, inputs: Rows, targets: Rows, dropout: Dropout
    ) -> Self:
        memory = model.encode(weights, inputs, dropout)
        return cls(model, weights, targets, model.decode(weights, memory, inputs, targets, dropout))

    @property
    def token_count(self) -> Tensor:
        return ops.sum(ops.cast(self.targets.segments > 0, "float32"))

    def log_probs(self, smoothing: float = 0.0) -> Tensor:
        """Returns the log-probability of each target slot's id as [rows, width], 0 on padding.

        The gradient makes the pieces again, so a loss that is a sum over tokens uses `token_sums`.
        """
        return ops.reshape(_smoothed(self._log_probs_Nx2, smoothing), ops.shape(self.targets.ids))

    def token_sums(self, of_tokens: Callable[[Tokens], list[Tensor]]) -> Tensor:
        """Sums each of several values over the real target tokens. Only the first has a gradient.

        Each piece's logits are made, differentiated and dropped before the next piece's.
        """
        teacher, names = self.teacher, list(self._trained)
        teachers = [x for x, *_ in split(teacher and teacher.states, self.targets, self.pieces)]

        def of_piece(
            taught: Tensor, ids: Tensor, real: Tensor, own: Weights, states: Tensor
        ) -> Tensor:
            tokens = Tokens(self._logits(own, states), ids, teacher and teacher._logits({}, taught))
            return ops.stack([ops.sum(values * real) for values in of_tokens(tokens)])

        if self.pieces == 1:
            states, ids, real = next(split(self.states, self.targets, 1))
            return of_piece(teachers[0], ids, real, {}, states)

        def scaled(rest: list[Tensor], varied: tuple[Weights, Tensor]) -> tuple[Tensor, Tensor]:
            sums = of_piece(*(*rest, *varied))
            return sums[0] * self.loss_scale, sums

        @ops.custom_gradient
        def in_pieces(states: Tensor, *own: Tensor) -> tuple[Tensor, Callable[..., object]]:
            sums, of_own = 0.0, [ops.zeros_like(weight) for weight in own]
            of_states: list[Tensor] = []
            pieces = split(states, self.targets, self.pieces)
            for (piece, *rest), taught in zip(pieces, teachers, strict=True):
                earlier = of_own or of_states
                taught = ops.after(earlier, taught) if teacher else None
                (_, part), (more, of_piece_states) = ops.value_and_gradient(
                    functools.partial(scaled, [taught, *rest]),
                    (dict(zip(names, own, strict=True)), ops.after(earlier, piece)),
                    has_aux=True,
                )
                of_states.append(of_piece_states)
                sums, of_own = (
                    sums + part,
                    [a + more[n] for n, a in zip(names, of_own, strict=True)],
                )
            gradients = [_joined(of_states), *of_own]
            return sums, lambda dy: tuple(dy[0] / self.loss_scale * x for x in gradients)

        return in_pieces(self.states, *self._trained.values())

    @functools.cached_property
    def _log_probs_Nx2(self) -> Tensor:
        """One pass over the logits serves every smoothing."""

        def of_piece(ids: Tensor, real: Tensor, own: Weights, states: Tensor) -> Tensor:
            return _right_and_mean(self._logits(own, states), ids) * real[:, None]

        if self.pieces == 1:
            states, ids, real = next(split(self.states, self.targets, 1))
            return of_piece(ids, real, {}, states)
        parts: list[Tensor] = []
        for states, *rest in split(self.states, self.targets, self.pieces):
            states = ops.after(parts[-1], states) if parts else states
            parts.append(ops.recomputed(functools.partial(of_piece, *rest), self._trained, states))
        return _joined(parts)

    @property
    def _trained(self) -> Weights:
        """The weights of the logits that need a gradient."""
        return {n: self.weights[n] for n in self.model.logits_weights() if n not in self.frozen}

    def _logits(self, own: Weights, states: Tensor) -> Tensor:
        return self.model.logits({**self.weights, **own}, states)


def split(states: Tensor | None, targets: Rows, pieces: int) -> Iterator[tuple[Tensor, ...]]:
    """Yields the states, ids and 0-or-1 realness of each piece."""
    ids_N, real_N = ops.reshape(targets.ids, [-1]), ops.reshape(targets.segments, [-1]) > 0
    whole = states, ids_N, ops.cast(real_N, "float32")
    if pieces == 1:
        yield whole
        return
    # Each piece has slots of every replica, so that no state has to move to another device.
    size = -(-ops.size(ids_N) // (pieces * ops.replicas()))
    stacks = [x if x is None else _by_replica(x) for x in whole]
    for number in range(pieces):
        own = slice(number * size, (number + 1) * size)
        yield tuple(x if x is None else _flat(x[:, own]) for x in stacks)


def _joined(pieces: list[Tensor]) -> Tensor:
    return _flat(ops.concatenate(list(map(_by_replica, pieces)), 1))


def _by_replica(x: Tensor) -> Tensor:
    return ops.reshape(x, [ops.replicas(), -1, *x.shape[1:]])


def _flat(x: Tensor) -> Tensor:
    return ops.reshape(x, [-1, *x.shape[2:]])


def cross_entropy(logits_NxV: Tensor, ids_N: Tensor, smoothing: float) -> Tensor:
    """Returns each token's loss against the label (1 - smoothing) * one_hot + smoothing / V.

    Neither the loss nor its gradient builds that label, which would be as large as the logits.
    """
    return -_smoothed(_right_and_mean(logits_NxV, ids_N), smoothing)


def _smoothed(log_probs_Nx2: Tensor, smoothing: float) -> Tensor:
    return (1 - smoothing) * log_probs_Nx2[:, 0] + smoothing * log_probs_Nx2[:, 1]


def _right_and_mean(logits_NxV: Tensor, ids_N: Tensor) -> Tensor:
    """Returns [N, 2]: the log-probability of each token's id, and the mean of all ids'."""

    @ops.custom_gradient
    def both(logits_NxV: Tensor) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
        log_probs_NxV = ops.log_softmax(logits_NxV)

        def gradient(dy_Nx2: Tensor) -> Tensor:
            of_right_Nx1, of_mean_Nx1 = dy_Nx2[:, :1], dy_Nx2[:, 1:]
            floor_Nx1, sum_Nx1 = of_mean_Nx1 / logits_NxV.shape[1], of_right_Nx1 + of_mean_Nx1
            spread_NxV = floor_Nx1 - ops.exp(log_probs_NxV) * sum_Nx1
            return ops.subtract_at(spread_NxV, ids_N, -of_right_Nx1[:, 0])

        right_Nx1 = ops.take_in_rows(log_probs_NxV, ids_N[:, None])
        return ops.concatenate([right_Nx1, ops.mean(log_probs_NxV, 1, keepdims=True)], 1), gradient

    return both(logits_NxV)
