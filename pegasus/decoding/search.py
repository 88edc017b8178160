"""Beam search as pure functions. Greedy decoding and plain sampling are its case of one beam.

Shapes in names: B inputs, M beams, N = B * M, L `max_decode_len`, V ids, C candidates.
"""

import dataclasses
from typing import Any, NamedTuple, Self

import numpy as np

from pegasus.backend import tf
from pegasus.decoding import filters, ranking
from pegasus.decoding.filters import IMPOSSIBLE
from pegasus.models.dropout import Dropout
from pegasus.models.interface import Cache, Model, Rows, Weights
from pegasus.params.schema import Params

_OUT_OF_RANGE_PENALTY = 1000


@dataclasses.dataclass(frozen=True)
class Settings:
    """The params that decide a summary's ids."""

    max_decode_len: int
    min_decode_len: int
    no_repeat_ngram_size: int
    beam_size: int
    beam_start: int
    beam_alpha: float
    beam_min: int
    beam_max: int
    unfinished_beams_compete: bool
    temperature: float
    top_k: int
    top_p: float
    seed: int

    @classmethod
    def from_params(cls, params: Params) -> Self:
        return cls(*(getattr(params, field.name) for field in dataclasses.fields(cls)))


class State(NamedTuple):
    """The first axis of every tensor is the input, so finished inputs can be left out."""

    memory: Cache
    keys_B: tf.Tensor  # int32, for sampling.
    # The past is never reordered. A beam notes whose slot it descends from at each position.
    past: list[tf.Tensor]
    ancestors_BxMxL: tf.Tensor
    ids_BxMxL: tf.Tensor
    log_probs_BxM: tf.Tensor
    # Only the best finished beam can become the result, so no others are kept.
    best_ids_BxL: tf.Tensor
    best_score_B: tf.Tensor
    settled_B: tf.Tensor  # No live beam can overtake the best finished one.


@dataclasses.dataclass(frozen=True)
class Search:
    model: Model
    settings: Settings
    eos_id: int

    def whole(
        self, weights: Weights, ids_BxI: tf.Tensor, lengths_B: tf.Tensor, keys_B: tf.Tensor
    ) -> tf.Tensor:
        """Goes from padded inputs to the `result`, in shapes that depend on the inputs' alone."""
        length = self.settings.max_decode_len
        state = self.with_room(
            self.start(self.remember(weights, ids_BxI, lengths_B), keys_B), length
        )
        return self.result(self.advance(weights, state, tf.constant(0), tf.constant(length)))

    def remember(self, weights: Weights, ids_BxI: tf.Tensor, lengths_B: tf.Tensor) -> Cache:
        positions = tf.broadcast_to(tf.range(tf.shape(ids_BxI)[1]), tf.shape(ids_BxI))
        real_BxI = positions < lengths_B[:, None]
        inputs = Rows(ids_BxI, tf.cast(real_BxI, tf.int32), positions)
        memory = self.model.encode(weights, inputs, Dropout())
        return Cache(self.model.project_memory(weights, memory, inputs), real_BxI[:, None])

    def start(self, memory: Cache, keys_B: tf.Tensor) -> State:
        """The past starts with no room; `with_room` makes it."""
        count = tf.shape(keys_B)[0]
        beams, length = self.settings.beam_size, self.settings.max_decode_len
        return State(
            memory,
            keys_B,
            past=[projection[:, :, :0] for projection in memory.projections],
            ancestors_BxMxL=tf.fill([count, beams, length], -1),
            ids_BxMxL=tf.zeros([count, beams, length], tf.int32),
            log_probs_BxM=tf.tile([[0.0] + [IMPOSSIBLE] * (beams - 1)], [count, 1]),
            best_ids_BxL=tf.zeros([count, length], tf.int32),
            best_score_B=tf.fill([count], IMPOSSIBLE),
            settled_B=tf.zeros([count], tf.bool),
        )

    def with_room(self, state: State, positions: int) -> State:
        missing = positions * self.settings.beam_size - tf.shape(state.past[0])[2]
        padding = [[0, 0], [0, 0], [0, missing], [0, 0]]
        return state._replace(past=[tf.pad(projection, padding) for projection in state.past])

    def advance(self, weights: Weights, state: State, first: tf.Tensor, end: tf.Tensor) -> State:
        """Chooses the ids from position `first` up to `end`, or until every input is settled."""

        def more(position: tf.Tensor, state: State) -> tf.Tensor:
            return (position < end) & ~tf.reduce_all(state.settled_B)

        def step(position: tf.Tensor, state: State) -> tuple[tf.Tensor, Any]:
            new_state = self._step(weights, state, position)
            shapes = tf.nest.map_structure(lambda tensor: tensor.shape, state)
            return position + 1, tf.nest.map_structure(tf.ensure_shape, new_state, shapes)

        final: State = tf.while_loop(more, step, (first, state), parallel_iterations=1)[1]
        return final

    def result(self, state: State) -> tf.Tensor:
        """Returns [B, L]: the best finished beam, zero after its EOS, or else the best live one."""
        finished_Bx1 = state.best_score_B[:, None] > IMPOSSIBLE
        if self.settings.unfinished_beams_compete:
            cut_off_Bx1 = self._scores(state.log_probs_BxM[:, :1])[:, -1:]
            finished_Bx1 &= state.best_score_B[:, None] >= cut_off_Bx1
        return tf.where(finished_Bx1, state.best_ids_BxL, state.ids_BxMxL[:, 0])

    def _step(self, weights: Weights, state: State, position: tf.Tensor) -> State:
        beams = self.settings.beam_size
        here_L = tf.range(self.settings.max_decode_len) == position
        ancestors_BxMxL = tf.where(here_L, tf.range(beams)[:, None], state.ancestors_BxMxL)
        slots = tf.shape(state.past[0])[2]
        visible = ancestors_BxMxL[:, :, : slots // beams, None] == tf.range(beams)
        past = Cache(state.past, tf.reshape(visible, [-1, beams, slots]))
        previous_BxM = tf.gather(state.ids_BxMxL, tf.maximum(position - 1, 0), axis=2)
        states, written = self.model.decode_next(
            weights, state.memory, past, previous_BxM, position
        )
        sums_BxC, parents_BxC, next_BxC = self._candidates(
            self.model.logits(weights, states), state, position
        )
        ids_BxCxL = tf.where(here_L, next_BxC[:, :, None], _take(state.ids_BxMxL, parents_BxC))

        # Those that end here have one length, so the likeliest of them scores best.
        ends_BxC = next_BxC == self.eos_id
        ended_Bx1, winner_Bx1 = tf.math.top_k(tf.where(ends_BxC, sums_BxC, IMPOSSIBLE), 1)
        score_B = tf.gather(self._scores(ended_Bx1), position, axis=1)
        better_B = score_B > state.best_score_B
        winner_BxL = _take(ids_BxCxL, winner_Bx1)[:, 0]
        best_score_B = tf.maximum(score_B, state.best_score_B)

        live_BxM, kept_BxM = tf.math.top_k(tf.where(ends_BxC, IMPOSSIBLE, sums_BxC), beams)
        # A sum only falls, so no beam will score more than the likeliest would by ending for free.
        later_L = tf.range(self.settings.max_decode_len) > position
        bound_B = tf.reduce_max(tf.where(later_L, self._scores(live_BxM[:, :1]), IMPOSSIBLE), 1)
        return state._replace(
            past=written,
            ancestors_BxMxL=_take(ancestors_BxMxL, _take(parents_BxC, kept_BxM)),
            ids_BxMxL=_take(ids_BxCxL, kept_BxM),
            log_probs_BxM=live_BxM,
            best_ids_BxL=tf.where(better_B[:, None], winner_BxL, state.best_ids_BxL),
            best_score_B=best_score_B,
            settled_B=best_score_B >= bound_B,
        )

    def _candidates(
        self, logits_NxV: tf.Tensor, state: State, position: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
        """Returns the summed log-probability, beam and id of the likeliest continuations."""
        beams = self.settings.beam_size
        # Twice the beams leaves enough that do not end. A lone beam ends when it chooses EOS.
        count = 2 * beams if beams > 1 else 1
        allowed_NxV, normalised_NxV = self._filtered(logits_NxV, state, position)
        # Each beam's own best come first, which spares the other ids all arithmetic.
        each = min(count, logits_NxV.shape[-1])
        best_NxC, ids_NxC = ranking.largest(allowed_NxV, each)
        if beams > 1:
            best_NxC -= tf.reduce_logsumexp(normalised_NxV, axis=1, keepdims=True)
            best_NxC += tf.reshape(state.log_probs_BxM, [-1, 1])
        else:  # It has no rival to be ranked with.
            best_NxC = tf.reshape(state.log_probs_BxM, [-1, 1])
        sums_BxC, chosen_BxC = tf.math.top_k(tf.reshape(best_NxC, [-1, beams * each]), count)
        ids_BxC = _take(tf.reshape(ids_NxC, [-1, beams * each]), chosen_BxC)
        return sums_BxC, chosen_BxC // each, ids_BxC

    def _filtered(
        self, logits_NxV: tf.Tensor, state: State, position: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns the logits to choose from, and those whose probabilities add up to one."""
        settings, allowed_NxV = self.settings, logits_NxV
        ids_NxL = tf.reshape(state.ids_BxMxL, [-1, settings.max_decode_len])
        if settings.min_decode_len:
            eos_Nx1 = tf.fill([tf.shape(ids_NxL)[0], 1], self.eos_id)
            early_Nx1 = tf.fill(tf.shape(eos_Nx1), position < settings.min_decode_len)
            allowed_NxV = filters.ban(allowed_NxV, eos_Nx1, early_Nx1)
        if 0 < settings.no_repeat_ngram_size < settings.max_decode_len:
            size = settings.no_repeat_ngram_size
            allowed_NxV = filters.ban_repeats(allowed_NxV, ids_NxL, position, size)
        if not (settings.top_k or settings.top_p or settings.temperature):
            return allowed_NxV, logits_NxV  # As in transformers, a ban makes no other id likelier.
        if settings.top_k:
            allowed_NxV = filters.top_k(allowed_NxV, settings.top_k)
        if 0 < settings.top_p < 1:
            allowed_NxV = filters.top_p(allowed_NxV, settings.top_p)
        if settings.temperature:
            shape = settings.beam_size, logits_NxV.shape[-1]
            allowed_NxV += settings.temperature * filters.gumbel_noise(
                state.keys_B, position, *shape
            )
        return allowed_NxV, allowed_NxV

    def _scores(self, sums_Bx1: tf.Tensor) -> tf.Tensor:
        """Returns [B, L]: what a beam with this sum would score by ending at each position."""
        settings = self.settings
        lengths = np.arange(1, settings.max_decode_len + 1)
        norms = ((settings.beam_start + lengths) / (settings.beam_start + 1)) ** settings.beam_alpha
        most = settings.beam_max if settings.beam_max > 0 else settings.max_decode_len
        outside = (lengths < settings.beam_min) | (lengths > most)
        scores_BxL = sums_Bx1 / norms.astype(np.float32) - outside * _OUT_OF_RANGE_PENALTY
        return tf.where(sums_Bx1 > IMPOSSIBLE / 2, scores_BxL, IMPOSSIBLE)


def _take(values_BxK: tf.Tensor, indices_BxC: tf.Tensor) -> tf.Tensor:
    return tf.gather(values_BxK, indices_BxC, batch_dims=1)
