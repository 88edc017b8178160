"""A stand-in for JAX's call of cuDNN, written from its documentation, in plain arithmetic.

It is as unkind as the kernel may be: a slot outside every segment gets NaN, in the output and in
the gradients. As in XLA, each call's dropout mask comes from the seed and a count of the calls.
"""

import itertools

import numpy as np

from pegasus.backend.jax import jax, jnp


def stand_in_for_cudnn(
    query, key, value, bias=None, mask=None, q_seqlen=None, kv_seqlen=None, q_offsets=None,
    kv_offsets=None, *, scale=1.0, mask_type, seed=42, dropout_rate=0.0,
):  # fmt: skip
    from jax._src.cudnn import fused_attention_stablehlo as cudnn  # noqa: TID251

    spans = q_seqlen, kv_seqlen, q_offsets, kv_offsets
    cudnn.check_layout(query, key, value, bias, *spans, None, None, cudnn.AttentionLayout.BTNH)
    assert query.shape[1] % 2 == key.shape[1] % 2 == 0
    assert cudnn.has_padding(mask_type) == (q_offsets is not None)
    own, own_at = _segments(q_seqlen, q_offsets, query)
    other, other_at = _segments(kv_seqlen, kv_offsets, key)
    allowed = (own[:, :, None] == other[:, None]) & (own[:, :, None] >= 0)
    if "CAUSAL" in mask_type.name:
        allowed &= own_at[:, :, None] >= other_at[:, None]
    allowed = allowed[:, None] & (True if mask is None else mask)

    query = _with_gradient_only_in(query, own)
    key, value = (_with_gradient_only_in(x, other) for x in (key, value))
    scores = scale * jnp.einsum("bqhd,bkhd->bhqk", query, key, preferred_element_type="float32")
    if bias is not None:  # By the places within a segment.
        scores += bias[0][:, own_at[:, :, None], other_at[:, None]].swapaxes(0, 1)
    weights = jax.nn.softmax(jnp.where(allowed, scores, -1e30)) * allowed
    if dropout_rate:
        calls = itertools.count()

        def drawn(_):
            return np.random.default_rng([seed, next(calls)]).random(weights.shape) >= dropout_rate

        kept = jax.pure_callback(drawn, jax.ShapeDtypeStruct(weights.shape, bool), own)
        weights *= kept / (1 - dropout_rate)
    mixed = jnp.einsum("bhqk,bkhd->bqhd", weights, value.astype("float32")).astype(value.dtype)
    sees_a_key = allowed.any(3).swapaxes(1, 2)[..., None]
    return jnp.where(sees_a_key, mixed, jnp.nan)


def _segments(lengths, offsets, x):
    """Returns each slot's segment, or -1, and its place in that."""
    slots = jnp.broadcast_to(jnp.arange(x.shape[1]), x.shape[:2])
    if offsets is None:
        return jnp.zeros_like(slots), slots
    assert offsets.shape[1] == lengths.shape[1] + 1 > 2
    places = slots[:, None] - offsets[:, :-1, None]
    inside = (places >= 0) & (places < lengths[:, :, None])
    # JAX closes the gaps that -1 leaves on each side alone, so a segment goes by its rank.
    ranks = jnp.cumsum(lengths.ravel() >= 0).reshape(lengths.shape)
    return (inside * ranks[:, :, None]).sum(1) - 1, (inside * places).sum(1)


_with_gradient_only_in = jax.custom_vjp(lambda x, segments: x)
_with_gradient_only_in.defvjp(
    lambda x, segments: (x, segments),
    lambda segments, dy: (jnp.where(segments[:, :, None, None] >= 0, dy, jnp.nan), None),
)
