"""Attention over rows that hold several examples: whole, in blocks, or by a fused kernel.

Shapes in names: R rows, W width, Q queries, K keys, N = R * W, D features, H heads, B ids in a
block, G global tokens. Keys and values may have fewer heads, each of which serves a group of the H.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from pegasus.backend import ops
from pegasus.backend.attention import AttentionCall, AttentionKernel
from pegasus.backend.ops import Tensor
from pegasus.models.dropout import Dropout
from pegasus.models.interface import Rows

# Large enough that a forbidden key gets exactly zero weight, small enough not to overflow.
_FORBIDDEN = -1e9


class AttentionSpec(NamedTuple):
    """How a layer attends."""

    num_heads: int
    query_scale: float
    causal: bool = False
    num_kv_heads: int = 0  # 0 means as many as the queries have.
    window: int = 0  # Above 0, a token sees only the keys that are nearer than this.
    soft_cap: float = 0.0  # Above 0, the scores stay below this.
    block_size: int = 0  # Above 0, a token sees only its own block and the global tokens.
    block_shift: int = 0
    global_tokens: int = 0  # The first slots of each example, which see all of it.


class Fused(NamedTuple):
    """Takes the place of an attention bias, and has a kernel apply the mask instead."""

    kernel: AttentionKernel
    call: AttentionCall  # `attend` adds the dropout.


class Block(NamedTuple):
    """Some queries of each row, and what they attend to."""

    queries_RxQ: Tensor  # Their slots.
    real_RxQ: Tensor  # False for those that only fill the block up.
    keys_RxK: Tensor | None  # Their slots. None is the whole row.
    bias: Tensor  # [R, H or 1, Q or 1, K]


class Blocks(NamedTuple):
    """A series of blocks. A list of these takes the place of an attention bias."""

    number: Tensor
    at: Callable[..., Block]  # Takes a block's number, and then the `tables`.
    tables: tuple[Tensor, ...] = ()  # What the bias is made of that needs a gradient.


Mask = Tensor | Fused | list[Blocks]


class Branching(NamedTuple):
    """`Rows` in which several targets continue each prompt, and must not see each other."""

    ids: Tensor
    segments: Tensor
    positions: Tensor
    branches: Tensor  # 0 in a prompt.


Slots = Rows | Branching


def attention_bias(queries: Slots, keys: Slots, causal: bool = False, window: int = 0) -> Tensor:
    """Returns [R, 1, Q, K], which keeps each query within its own example."""
    allowed = queries.segments[:, :, None] == keys.segments[:, None, :]
    if isinstance(queries, Branching) and isinstance(keys, Branching):
        of_keys = keys.branches[:, None, :]
        allowed &= (of_keys == 0) | (queries.branches[:, :, None] == of_keys)
    if causal:
        allowed &= queries.positions[:, :, None] >= keys.positions[:, None, :]
    if window:
        allowed &= abs(queries.positions[:, :, None] - keys.positions[:, None, :]) < window
    return bias_from(allowed)


def bias_from(allowed_RxQxK: Tensor) -> Tensor:
    return ops.cast(~allowed_RxQxK, "float32")[:, None] * _FORBIDDEN


def diagonals(by_offset_HxQK: Tensor, queries: Tensor, keys: Tensor) -> Tensor:
    """Takes Q + K entries a head. Returns [H, Q, K], whose element (q, k) is entry k - q + Q - 1.

    Rows that are one short of the period shift by one each. A gather would do the same, but its
    gradient is a slow scatter.
    """
    repeated = ops.tile(by_offset_HxQK, [1, queries])[:, queries - 1 : -1]
    shape = [by_offset_HxQK.shape[0], queries, queries + keys - 1]
    return ops.reshape(repeated, shape)[:, :, :keys]


def blocks_of(
    size: int, queries: Slots, keys: Slots, causal: bool, *by_offset: Tensor, window: int = 0
) -> list[Blocks]:
    """Masks as `attention_bias` does, `size` queries at a time. `by_offset` is for `diagonals`."""
    (rows, width), key_width = ops.shape(queries.ids), ops.shape(keys.ids)[1]
    count = (width + size - 1) // size
    even = (width + count - 1) // count

    def block(number: Tensor, *by_offset: Tensor) -> Block:
        slots_Q = number * even + ops.arange(even)
        real_Q, slots_Q = slots_Q < width, ops.minimum(slots_Q, width - 1)
        own = type(queries)(*(ops.take(x, slots_Q, 1) for x in queries))
        bias = attention_bias(own, keys, causal, window)
        for table in by_offset:
            entries = ops.arange(even + key_width) + width - (number + 1) * even
            bias += diagonals(ops.take(table, ops.maximum(entries, 0), 1), even, key_width)
        slots_RxQ, real_RxQ = (ops.broadcast_to(x, [rows, even]) for x in (slots_Q, real_Q))
        return Block(slots_RxQ, real_RxQ, None, bias)

    return [Blocks(count, block, by_offset)]


def local_and_global(rows: Slots, spec: AttentionSpec) -> list[Blocks]:
    """An example's blocks count from its own start, which may be anywhere in its row."""
    positions, is_real = rows.positions - spec.global_tokens, rows.segments > 0
    opens = (positions == 0) | ((positions + spec.block_shift) % spec.block_size == 0)
    local_runs, find_local = _runs(opens, (positions >= 0) & is_real, spec.block_size)
    global_runs, find_global = _runs(
        rows.positions == 0, (positions < 0) & is_real, spec.global_tokens
    )

    def of_locals(number: Tensor) -> Block:
        slots_RxB, real_RxB = find_local(number)
        first_Rx1 = slots_RxB[:, :1] - ops.take_in_rows(rows.positions, slots_RxB[:, :1])
        last = ops.shape(rows.ids)[1] - 1
        globals_RxG = ops.minimum(first_Rx1 + ops.arange(spec.global_tokens), last)
        allowed = ops.concatenate([ops.ones_like(globals_RxG) > 0, real_RxB], 1)
        keys = ops.concatenate([globals_RxG, slots_RxB], 1)
        return Block(slots_RxB, real_RxB, keys, bias_from(allowed[:, None]))

    def of_globals(number: Tensor) -> Block:
        slots_RxG, real_RxG = find_global(number)
        allowed_RxW = rows.segments == ops.take_in_rows(rows.segments, slots_RxG[:, :1])
        return Block(slots_RxG, real_RxG, None, bias_from(allowed_RxW[:, None]))

    return [Blocks(local_runs, of_locals), Blocks(global_runs, of_globals)]


def _runs(
    opens_RxW: Tensor, member_RxW: Tensor, longest: int
) -> tuple[Tensor, Callable[[Tensor], tuple[Tensor, Tensor]]]:
    """Finds the runs of members, each of which begins at a slot that `opens`.

    Returns the most that a row has, and a function from a number to the slots of each row's run of
    that number, with which of them are real.
    """
    opens_RxW, width = ops.cast(opens_RxW & member_RxW, "int32"), ops.shape(member_RxW)[1]
    numbers_RxW = ops.where(member_RxW, ops.exclusive_cumsum(opens_RxW) + opens_RxW - 1, -1)
    size = min(longest, width) if isinstance(width, int) else ops.minimum(longest, width)

    def find(number: Tensor) -> tuple[Tensor, Tensor]:
        first_R = ops.argmax(ops.cast(numbers_RxW == number, "int32"), 1)
        slots = first_R[:, None] + ops.arange(size)
        inside, slots = slots < width, ops.minimum(slots, width - 1)
        return slots, inside & (ops.take_in_rows(numbers_RxW, slots) == number)

    return ops.max(numbers_RxW) + 1, find


def split_heads(x_NxD: Tensor, rows: Tensor, num_heads: int) -> Tensor:
    """Returns [R, H, width, D / H]."""
    x = ops.reshape(x_NxD, [rows, -1, num_heads, x_NxD.shape[-1] // num_heads])
    return ops.transpose(x, [0, 2, 1, 3])


def attend(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    mask: Mask,
    dropout: Dropout,
    site: str,
    soft_cap: float = 0.0,
) -> Tensor:
    """Takes split heads, the queries already scaled. Returns the heads joined, as [N, D].

    The scores and their softmax have the type of the bias.
    """
    if isinstance(mask, Fused):
        rate, seed = dropout.rate_in_attention, dropout.seed_for(site)
        call = mask.call._replace(dropout_rate=rate, dropout_seed=seed)
        keys, values = (_for_each_head(x, queries) for x in (keys, values))
        mixed = mask.kernel(queries, keys, values, call)
    elif isinstance(mask, list):
        mixed = sum(
            _in_blocks(queries, keys, values, blocks, dropout, f"{site}/{number}", soft_cap)
            for number, blocks in enumerate(mask)
        )
    else:
        mixed = _plain(queries, keys, values, mask, dropout, site, soft_cap)
    return _joined_heads(mixed, queries)


def attend_to_parts(queries: Tensor, *parts: tuple[Sequence[Tensor], Tensor]) -> Tensor:
    """Does what `attend` would do if the parts' keys, values and biases were copied together."""
    scores = [_scores(queries, keys, bias) for (keys, _), bias in parts]
    weights_RxHxQxK = ops.softmax(ops.concatenate(scores, 3))
    mixed, start = [], 0
    for (_, values), _ in parts:
        end = start + ops.shape(values)[2]
        own = ops.cast(weights_RxHxQxK[..., start:end], values.dtype)
        mixed.append(ops.matmul(_with_heads(own, values.shape[1]), values))
        start = end
    return _joined_heads(_with_heads(sum(mixed[1:], mixed[0]), queries.shape[1]), queries)


def soft_capped(x: Tensor, cap: float) -> Tensor:
    return ops.tanh(x * (1 / cap)) * cap if cap else x


def _joined_heads(mixed: Tensor, queries: Tensor) -> Tensor:
    mixed = ops.transpose(mixed, [0, 2, 1, 3])
    return ops.reshape(mixed, [-1, queries.shape[1] * queries.shape[3]])


def _with_heads(x_RxHxQxK: Tensor, heads: int) -> Tensor:
    """Lines a group's queries up as one head's, so that their keys need no copies. Or undoes it."""
    rows, had, width, depth = ops.shape(x_RxHxQxK)
    shape = [rows, heads, width * had // heads, depth]
    return x_RxHxQxK if had == heads else ops.reshape(x_RxHxQxK, shape)


def _for_each_head(keys: Tensor, queries: Tensor) -> Tensor:
    (rows, groups, *rest), heads = ops.shape(keys), queries.shape[1]
    if groups == heads:
        return keys
    repeated = ops.broadcast_to(keys[:, :, None], [rows, groups, heads // groups, *rest])
    return ops.reshape(repeated, [rows, heads, *rest])


def _scores(queries: Tensor, keys: Tensor, bias: Tensor, soft_cap: float = 0.0) -> Tensor:
    scores = ops.matmul(_with_heads(queries, keys.shape[1]), keys, transpose_b=True)
    return soft_capped(ops.cast(_with_heads(scores, queries.shape[1]), bias.dtype), soft_cap) + bias


def _plain(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    bias: Tensor,
    dropout: Dropout,
    site: str,
    soft_cap: float,
) -> Tensor:
    scores_RxHxQxK = _scores(queries, keys, bias, soft_cap)
    mask_QxK = dropout.attention_mask(ops.shape(scores_RxHxQxK)[2:], site)
    heads, groups = queries.shape[1], keys.shape[1]
    if mask_QxK is not None and groups < heads:
        mask_QxK = ops.tile(mask_QxK, [heads // groups, 1])
    return _with_heads(_mix(_with_heads(scores_RxHxQxK, groups), values, mask_QxK), heads)


def _in_blocks(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    blocks: Blocks,
    dropout: Dropout,
    site: str,
    soft_cap: float,
) -> Tensor:
    """Holds one block's scores at a time, and computes them again for the gradient.

    A query that is in no block gets zeros.
    """

    def slots_of(block: Block) -> list[Tensor | None]:
        """For the queries, keys, values and tables."""
        return [block.queries_RxQ, block.keys_RxK, block.keys_RxK, *[None] * len(blocks.tables)]

    def parts_of(inputs: tuple[Tensor, ...], block: Block) -> list[Tensor]:
        pairs = zip(inputs, slots_of(block), strict=True)
        return [x if slots is None else ops.take_slots(x, slots) for x, slots in pairs]

    def of_block(number: Tensor, parts: list[Tensor]) -> Tensor:
        block = blocks.at(number, *parts[3:])
        own = dropout.for_block(number)
        mixed = _plain(parts[0], parts[1], parts[2], block.bias, own, site, soft_cap)
        return mixed * ops.cast(block.real_RxQ, mixed.dtype)[:, None, :, None]

    def over_blocks(add: Callable[[Tensor, Any], Any], first: Any) -> Any:
        return ops.while_loop(
            lambda number, _: number < blocks.number,
            lambda number, sums: (number + 1, add(number, sums)),
            (0, first),
        )[1]

    @ops.custom_gradient
    def whole(*inputs: Tensor) -> tuple[Tensor, Callable[..., object]]:
        def add_output(number: Tensor, mixed: Tensor) -> Tensor:
            block = blocks.at(number)
            new = of_block(number, parts_of(inputs, block))
            return ops.add_to_slots(mixed, block.queries_RxQ, new)

        def add_gradients(dy: Tensor, number: Tensor, sums: list[Tensor]) -> list[Tensor]:
            block = blocks.at(number)
            upstream = ops.take_slots(dy, block.queries_RxQ)
            _, parts = ops.value_and_gradient(
                lambda parts: ops.sum(of_block(number, parts) * upstream), parts_of(inputs, block)
            )
            parts = [ops.cast(part, "float32") for part in parts]
            return [
                total + part if slots is None else ops.add_to_slots(total, slots, part)
                for total, slots, part in zip(sums, slots_of(block), parts, strict=True)
            ]

        def gradient(dy: Tensor) -> tuple[Tensor, ...]:
            zeros = [ops.zeros_like(ops.after(dy, x), "float32") for x in inputs]
            sums = over_blocks(functools.partial(add_gradients, dy), zeros)
            return tuple(ops.cast(total, x.dtype) for total, x in zip(sums, inputs, strict=True))

        return over_blocks(add_output, ops.zeros_like(inputs[0])), gradient

    return whole(queries, keys, values, *blocks.tables)


def _mix(scores_RxHxQxK: Tensor, values: Tensor, mask_QxK: Tensor | None) -> Tensor:
    """Returns (softmax(scores) * mask) @ values.

    As in FlashAttention, the softmax's gradient takes its row sums from the small output. That
    saves a pass over the scores, which XLA makes slowly on a CPU.
    """

    @ops.custom_gradient
    def mix(scores: Tensor, values: Tensor, *mask: Tensor) -> tuple[Tensor, Callable[..., object]]:
        def dropped(x: Tensor) -> Tensor:
            return x * mask[0] if mask else x

        weights = ops.cast(ops.softmax(scores), values.dtype)
        kept = dropped(weights)
        mixed = ops.matmul(kept, values)

        def gradient(dy: Tensor) -> tuple[Tensor | None, ...]:
            of_weights = ops.cast(dropped(ops.matmul(dy, values, transpose_b=True)), scores.dtype)
            sums = ops.sum(ops.cast(dy, "float32") * ops.cast(mixed, "float32"), -1, keepdims=True)
            of_scores = ops.cast(weights, scores.dtype) * (
                of_weights - ops.cast(sums, scores.dtype)
            )
            return of_scores, ops.matmul(kept, dy, transpose_a=True), *[None] * len(mask)

        return mixed, gradient

    masks = [] if mask_QxK is None else [ops.cast(mask_QxK, values.dtype)]
    return mix(scores_RxHxQxK, values, *masks)
