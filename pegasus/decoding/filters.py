"""What is done to a step's logits before ids are chosen. N is inputs times beams."""

from pegasus.backend import ops
from pegasus.backend.ops import Tensor
from pegasus.decoding import ranking

# Finite, so that sums and differences of it stay numbers.
IMPOSSIBLE = -1e30


def ban(logits_NxV: Tensor, ids_NxK: Tensor, banned_NxK: Tensor) -> Tensor:
    return ops.minimum_at(logits_NxV, ids_NxK, ops.where(banned_NxK, IMPOSSIBLE, -IMPOSSIBLE))


def ban_repeats(logits_NxV: Tensor, ids_NxL: Tensor, position: Tensor, size: int) -> Tensor:
    """Bans each id that, at `position`, would end a run of `size` ids that the row has had."""
    ends_L = ops.arange(ids_NxL.shape[1])
    repeats_NxL = ops.broadcast_to((size - 1 <= ends_L) & (ends_L < position), ops.shape(ids_NxL))
    for back in range(1, size):
        latest_N = ops.take(ids_NxL, ops.maximum(position - back, 0), axis=1)
        earlier_NxL = ops.pad(ids_NxL, [[0, 0], [back, 0]])[:, :-back]
        repeats_NxL &= earlier_NxL == latest_N[:, None]
    return ban(logits_NxV, ids_NxL, repeats_NxL)


def top_k(logits_NxV: Tensor, k: int) -> Tensor:
    kept_NxK = ranking.largest(logits_NxV, min(k, logits_NxV.shape[-1]))[0]
    return _at_least(logits_NxV, kept_NxK[:, -1:])


def top_p(logits_NxV: Tensor, mass: float) -> Tensor:
    """Keeps an id unless the likelier ones hold more than `mass` between them."""
    ranked_NxV = -ops.sort(-logits_NxV)
    ahead_NxV = ops.exclusive_cumsum(ops.softmax(ranked_NxV))
    kept_NxV = ops.where(ahead_NxV > mass, -IMPOSSIBLE, ranked_NxV)
    return _at_least(logits_NxV, ops.min(kept_NxV, axis=-1, keepdims=True))


def gumbel_noise(keys_B: Tensor, position: Tensor, beams: int, num_ids: int) -> Tensor:
    """Returns [N, V]. Each input draws from its own key, so its neighbours do not matter."""

    def draw(key: Tensor) -> Tensor:
        seed = ops.stack([key, position])
        return ops.uniform([beams, num_ids], seed, minval=1e-20)

    uniform = ops.map_rows(draw, keys_B)
    return ops.reshape(-ops.log(-ops.log(uniform)), [-1, num_ids])


def _at_least(logits_NxV: Tensor, floor_Nx1: Tensor) -> Tensor:
    return ops.where(logits_NxV < floor_Nx1, IMPOSSIBLE, logits_NxV)
