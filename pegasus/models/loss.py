"""The training objective."""

import functools
from collections.abc import Callable, Container, Iterator
from typing import NamedTuple

from pegasus.backend import ops
from pegasus.backend.ops import Tensor
from pegasus.models.dropout import Dropout
from pegasus.models.interface import Model, Rows, Weights

_MOST_LOGITS = 2**26  # At a time, which is 256 MiB, unless the device has much memory.
_MEMORY_A_LOGIT = 128


class Teacher(NamedTuple):
    """A model whose distribution is to be learned too (Hinton et al., 2015)."""

    model: Model
    weights: Weights
    weight: float
    temperature: float

    def divergence(self, logits_NxV: Tensor, states: Tensor) -> Tensor:
        """Returns each token's weighted KL divergence. `states` are the teacher's own."""
        its_NxV = ops.log_softmax(self.model.logits(self.weights, states) / self.temperature)
        gaps_NxV = its_NxV - ops.log_softmax(logits_NxV / self.temperature)
        # The square keeps the gradient's size from falling as the temperature rises.
        return self.weight * self.temperature**2 * ops.sum(ops.exp(its_NxV) * gaps_NxV, 1)


def pieces_for(target_slots: int, num_ids: int, memory_bytes: int = 0) -> int:
    """Returns how many pieces keep a micro-batch's logits small on a device with that memory.

    Each piece reads the whole embedding and adds to its gradient, so fewer are faster.
    """
    # A power of two, so that hosts whose memory differs a little agree.
    most = max(1 << (memory_bytes // _MEMORY_A_LOGIT).bit_length() >> 1, _MOST_LOGITS)
    return -(-target_slots * num_ids // most)


def summed_loss(
    model: Model,
    weights: Weights,
    inputs: Rows,
    targets: Rows,
    smoothing: float,
    dropout: Dropout,
    pieces: int = 1,
    scale: Tensor | float = 1.0,
    frozen: Container[str] = (),
    teacher: Teacher | None = None,
) -> Tensor:
    """Returns `scale` times the label-smoothed cross-entropy, summed over the real target tokens.

    With several `pieces`, each one's logits are made, differentiated and dropped before the next's.
    """

    def final_states(model: Model, weights: Weights, dropout: Dropout) -> Tensor:
        memory = model.encode(weights, inputs, dropout)
        return model.decode(weights, memory, inputs, targets, dropout)

    states = final_states(model, weights, dropout)
    of_teacher = final_states(teacher.model, teacher.weights, Dropout()) if teacher else None
    teachers = [piece for piece, *_ in split(of_teacher, targets, pieces)]
    fixed = {name: weight for name, weight in weights.items() if name in frozen}

    def of_piece(
        taught: Tensor, ids: Tensor, real: Tensor, varied: tuple[Weights, Tensor]
    ) -> Tensor:
        own, states = varied
        logits = model.logits({**fixed, **own}, states)
        losses = cross_entropy(logits, ids, smoothing)
        if teacher:
            losses += teacher.divergence(logits, taught)
        return scale * ops.sum(losses * real)

    if pieces == 1:
        _, ids, real = next(split(states, targets, 1))
        return of_piece(of_teacher, ids, real, (weights, states))
    names = [name for name in model.logits_weights() if name not in fixed]

    @ops.custom_gradient
    def in_pieces(states: Tensor, *own: Tensor) -> tuple[Tensor, Callable[..., object]]:
        loss, of_own = 0.0, [ops.zeros_like(weight) for weight in own]
        of_states: list[Tensor] = []
        for (piece, *rest), taught in zip(split(states, targets, pieces), teachers, strict=True):
            earlier = of_own or of_states
            taught = ops.after(earlier, taught) if teacher else None
            part, (more, of_piece_states) = ops.value_and_gradient(
                functools.partial(of_piece, taught, *rest),
                (dict(zip(names, own, strict=True)), ops.after(earlier, piece)),
            )
            of_states.append(of_piece_states)
            loss, of_own = loss + part, [a + more[n] for n, a in zip(names, of_own, strict=True)]
        gradients = [_joined(of_states), *of_own]
        return loss, lambda upstream: tuple(upstream * gradient for gradient in gradients)

    return in_pieces(states, *(weights[name] for name in names))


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

    @ops.custom_gradient
    def losses(logits_NxV: Tensor) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
        log_probs_NxV = ops.log_softmax(logits_NxV)

        def gradient(upstream_N: Tensor) -> Tensor:
            floor = smoothing / logits_NxV.shape[1]
            spread_NxV = (ops.exp(log_probs_NxV) - floor) * upstream_N[:, None]
            return ops.subtract_at(spread_NxV, ids_N, (1 - smoothing) * upstream_N)

        right_N = ops.take_in_rows(log_probs_NxV, ids_N[:, None])[:, 0]
        mean_N = ops.mean(log_probs_NxV, 1)
        return -(1 - smoothing) * right_N - smoothing * mean_N, gradient

    return losses(logits_NxV)
