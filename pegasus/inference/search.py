"""Beam search as pure functions. Greedy decoding and plain sampling are its case of one beam.

Shapes in names: B inputs, M beams, N = B * M, L `max_decode_len`, V ids, C continuations,
K results, I input slots, P ids of a prefix.
"""

import dataclasses
import math
from typing import Any, NamedTuple, Self

import numpy as np

from pegasus.backend import ops
from pegasus.backend.ops import Tensor
from pegasus.models.dropout import Dropout
from pegasus.models.interface import Cache, Model, Rows, Weights
from pegasus.params.schema import Params
from pegasus.text.vocabulary import SpecialIds

_OUT_OF_RANGE_PENALTY = 1000


@dataclasses.dataclass(frozen=True)
class SearchSettings:
    """The params that decide a summary's ids."""

    max_decode_len: int
    min_decode_len: int
    no_repeat_ngram_size: int
    repetition_penalty: float
    force_eos: bool
    search_rules: str
    beam_size: int
    beam_start: int
    beam_alpha: float
    beam_min: int
    beam_max: int
    unfinished_beams_compete: bool
    beam_early_stopping: str
    temperature: float
    top_k: int
    top_p: float
    seed: int

    @classmethod
    def from_params(cls, params: Params) -> Self:
        return cls(*(getattr(params, field.name) for field in dataclasses.fields(cls)))


class State(NamedTuple):
    """The state of a search. The first axis is always the input, so inputs can be dropped."""

    memory: Cache
    keys_B: Tensor  # int32, for sampling.
    # What the decoder continues: the start id, or a decoder-only model's prompt after -1s.
    prefix_BxP: Tensor
    # The past is never reordered. A beam notes whose slot it descends from at each position.
    past: list[Tensor]
    ancestors_BxMxL: Tensor
    ids_BxMxL: Tensor
    log_probs_BxM: Tensor
    # Only the best finished beams can become results, so no others are kept.
    best_ids_BxKxL: Tensor
    best_scores_BxK: Tensor
    finished_BxM: Tensor  # The best scores so far, for early stopping.
    settled_B: Tensor  # The best finished beams are the results.


_SMALL = slice(State._fields.index("past") + 1, None)


@dataclasses.dataclass(frozen=True)
class Search:
    model: Model
    settings: SearchSettings
    special: SpecialIds
    candidates: int = 0  # Above 0, this many results are wanted, with their scores.
    ids_at_once: int = 1  # How many positions are chosen before the next look at whether to stop.
    may_overflow: bool = False  # If so, a beam whose logits are not numbers becomes impossible.
    is_decoder_only: bool = False

    @classmethod
    def from_params(cls, model: Model, params: Params, candidates: int = 0) -> Self:
        settings = SearchSettings.from_params(params)
        special, may_overflow = SpecialIds.from_params(params), params.compute_type == "float16"
        return cls(model, settings, special, candidates, 1, may_overflow, params.is_decoder_only)

    @property
    def results(self) -> int:
        """How many results one search gives."""
        return min(max(self.candidates, 1), self.settings.beam_size)

    @property
    def _as_transformers(self) -> bool:
        return self.settings.search_rules == "transformers"

    def whole(self, weights: Weights, ids_BxI: Tensor, lengths_B: Tensor, keys_B: Tensor) -> Tensor:
        """Returns [B, L], the best result for each input."""
        return self.ranked(weights, ids_BxI, lengths_B, keys_B)[0][:, 0]

    def ranked(
        self, weights: Weights, ids_BxI: Tensor, lengths_B: Tensor, keys_B: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Runs the whole search on padded inputs. Its shapes are static, as XLA needs."""
        length = self.settings.max_decode_len
        memory = self.encode_inputs(weights, ids_BxI, lengths_B)
        state = self.with_room(self.start(memory, ids_BxI, lengths_B, keys_B), length)
        return self.result(self.advance(weights, state, ops.asarray(0), ops.asarray(length)))

    def encode_inputs(self, weights: Weights, ids_BxI: Tensor, lengths_B: Tensor) -> Cache:
        positions = ops.broadcast_to(ops.arange(ops.shape(ids_BxI)[1]), ops.shape(ids_BxI))
        real_BxI = positions < lengths_B[:, None]
        inputs = Rows(ids_BxI, ops.cast(real_BxI, "int32"), positions)
        memory = self.model.encode(weights, inputs, Dropout())
        # The first step reads a prompt's last id, so the memory must not show that too.
        visible_BxI = positions < lengths_B[:, None] - int(self.is_decoder_only)
        return Cache(self.model.project_memory(weights, memory, inputs), visible_BxI[:, None])

    def start(self, memory: Cache, ids_BxI: Tensor, lengths_B: Tensor, keys_B: Tensor) -> State:
        """Returns the first state. Its cache is empty until `with_room` has been called."""
        count = ops.shape(keys_B)[0]
        beams, length = self.settings.beam_size, self.settings.max_decode_len
        prefix_BxP = ops.full([count, 1], self.special.start)
        if self.is_decoder_only:
            places_BxP = lengths_B[:, None] + ops.arange(-ops.shape(ids_BxI)[1], 0)
            prefix_BxP = ops.take_in_rows(ids_BxI, ops.maximum(places_BxP, 0))
            prefix_BxP = ops.where(places_BxP < 0, -1, prefix_BxP)
        return State(
            memory,
            keys_B,
            prefix_BxP,
            past=[projection[:, :, :0] for projection in memory.projections],
            ancestors_BxMxL=ops.full([count, beams, length], -1),
            ids_BxMxL=ops.zeros([count, beams, length], "int32"),
            log_probs_BxM=ops.tile(ops.asarray([[0.0] + [IMPOSSIBLE] * (beams - 1)]), [count, 1]),
            best_ids_BxKxL=ops.zeros([count, self.results, length], "int32"),
            best_scores_BxK=ops.full([count, self.results], IMPOSSIBLE),
            finished_BxM=ops.full([count, beams], IMPOSSIBLE),
            settled_B=ops.zeros([count], "bool"),
        )

    def with_room(self, state: State, positions: int) -> State:
        missing = positions * self.settings.beam_size - ops.shape(state.past[0])[2]
        padding = [[0, 0], [0, 0], [0, missing], [0, 0]]
        return state._replace(past=[ops.pad(projection, padding) for projection in state.past])

    def advance(self, weights: Weights, state: State, first: Tensor, end: Tensor) -> State:
        """Chooses the ids from position `first` up to `end`, or until every input is settled."""

        def more(position: Tensor, state: State) -> Tensor:
            return (position < end) & ~ops.all(state.settled_B)

        def step(position: Tensor, state: State) -> tuple[Tensor, State]:
            return position + 1, self._step(weights, state, position)

        def within(number: Tensor, position: Tensor, state: State) -> tuple[Any, ...]:
            """A step beyond the end changes only the cache, which nothing reads after it."""
            new = self._step(weights, state, ops.minimum(position, end - 1))
            kept = (
                ops.where(position < end, x, old)
                for x, old in zip(new[_SMALL], state[_SMALL], strict=True)
            )
            return number + 1, position + 1, State._make([*new[: _SMALL.start], *kept])

        def steps(position: Tensor, state: State) -> Any:
            # The compiler knows this loop's length, so the device runs it without the host.
            first = 0, position, state
            return ops.while_loop(lambda number, *_: number < self.ids_at_once, within, first)[1:]

        body = steps if self.ids_at_once > 1 else step
        final: State = ops.while_loop(more, body, (first, state))[1]
        return final

    def result(self, state: State) -> tuple[Tensor, Tensor]:
        """Returns [B, K, L] ids, zero after an EOS, and [B, K] scores.

        The finished beams come first, best first. Live ones make up the number.
        """
        finished_BxK = state.best_scores_BxK > IMPOSSIBLE
        count_Bx1 = ops.sum(ops.cast(finished_BxK, "int32"), axis=1)[:, None]
        live_BxK = ops.maximum(ops.arange(self.results) - count_Bx1, 0)
        live_BxKxL = ops.take_in_rows(state.ids_BxMxL, live_BxK)
        scores_BxK = self._scores(ops.take_in_rows(state.log_probs_BxM, live_BxK))[:, :, -1]
        return (
            ops.where(finished_BxK[:, :, None], state.best_ids_BxKxL, live_BxKxL),
            ops.where(finished_BxK, state.best_scores_BxK, scores_BxK),
        )

    def _logits(self, weights: Weights, state: State, position: Tensor) -> tuple[Tensor, State]:
        """Returns those of each beam's next id, and the state with this position in its cache."""
        beams = self.settings.beam_size
        here_L = ops.arange(self.settings.max_decode_len) == position
        ancestors_BxMxL = ops.where(here_L, ops.arange(beams)[:, None], state.ancestors_BxMxL)
        slots = ops.shape(state.past[0])[2]
        visible = ancestors_BxMxL[:, :, : slots // beams, None] == ops.arange(beams)
        past = Cache(state.past, ops.reshape(visible, [-1, beams, slots]))
        previous_BxM = ops.take(state.ids_BxMxL, ops.maximum(position - 1, 0), axis=2)
        previous_BxM = ops.where(position > 0, previous_BxM, state.prefix_BxP[:, -1:])
        states, written = self.model.decode_next(
            weights, state.memory, past, previous_BxM, position
        )
        state = state._replace(past=written, ancestors_BxMxL=ancestors_BxMxL)
        return self.model.logits(weights, states), state

    def _step(self, weights: Weights, state: State, position: Tensor) -> State:
        beams = self.settings.beam_size
        here_L = ops.arange(self.settings.max_decode_len) == position
        logits_NxV, state = self._logits(weights, state, position)
        sums_BxC, parents_BxC, next_BxC = self._candidates(logits_NxV, state, position)
        for other in self.special.ends[1:]:
            next_BxC = ops.where(next_BxC == other, self.special.eos, next_BxC)
        ids_BxCxL = ops.where(
            here_L, next_BxC[:, :, None], ops.take_in_rows(state.ids_BxMxL, parents_BxC)
        )

        ends_BxC = next_BxC == self.special.eos
        if self.settings.unfinished_beams_compete:
            ends_BxC |= position == self.settings.max_decode_len - 1
        # transformers drops a candidate that ends unless it is among the first M.
        counted = ends_BxC[:, :beams] if self._as_transformers else ends_BxC
        ended_BxM, winners_BxM = ops.top_k(
            ops.where(counted, sums_BxC[:, : counted.shape[1]], IMPOSSIBLE), beams
        )
        # They have one length, so the likeliest of them scores best.
        scores_BxM = ops.take(self._scores(ended_BxM), position, axis=2)
        # Of two equal scores the earlier stays, since `top_k` takes the first.
        new_BxK = ops.where(state.settled_B[:, None], IMPOSSIBLE, scores_BxM[:, : self.results])
        best_scores_BxK, best_BxK = ops.top_k(
            ops.concatenate([state.best_scores_BxK, new_BxK], 1), self.results
        )
        new_BxKxL = ops.take_in_rows(ids_BxCxL, winners_BxM[:, : self.results])
        rivals = ops.concatenate([state.best_ids_BxKxL, new_BxKxL], 1)
        finished_BxM = ops.top_k(ops.concatenate([state.finished_BxM, scores_BxM], 1), beams)[0]

        live_BxM, kept_BxM = ops.top_k(ops.where(ends_BxC, IMPOSSIBLE, sums_BxC), beams)
        stops_B = self._stops(best_scores_BxK[:, -1], finished_BxM[:, -1], live_BxM[:, 0], position)
        return state._replace(
            ancestors_BxMxL=ops.take_in_rows(
                state.ancestors_BxMxL, ops.take_in_rows(parents_BxC, kept_BxM)
            ),
            ids_BxMxL=ops.take_in_rows(ids_BxCxL, kept_BxM),
            log_probs_BxM=live_BxM,
            best_ids_BxKxL=ops.take_in_rows(rivals, best_BxK),
            best_scores_BxK=best_scores_BxK,
            finished_BxM=finished_BxM,
            settled_B=state.settled_B | stops_B,
        )

    def _stops(self, best_B: Tensor, worst_B: Tensor, live_B: Tensor, position: Tensor) -> Tensor:
        """Takes the scores of the Kth and the Mth finished beam, and the best live one's sum."""
        settings, live_BxL = self.settings, self._scores(live_B)
        # A sum only falls, so no beam will score more than the likeliest would by ending for free.
        later_L = ops.arange(settings.max_decode_len) > position
        stops_B = best_B >= ops.max(ops.where(later_L, live_BxL, IMPOSSIBLE), 1)
        if settings.beam_early_stopping == "always":
            stops_B |= worst_B > IMPOSSIBLE
        elif settings.beam_early_stopping == "heuristic":
            stops_B |= (worst_B > IMPOSSIBLE) & (worst_B >= ops.take(live_BxL, position, axis=1))
        return stops_B

    def _candidates(
        self, logits_NxV: Tensor, state: State, position: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Returns the summed log-probability, beam and id of the best continuations, in order."""
        beams = self.settings.beam_size
        # So many leave enough that do not end. A lone beam ends when it chooses EOS.
        count = (1 + len(self.special.ends)) * beams if beams > 1 else 1
        # Each beam's own best come first, which spares the other ids all arithmetic.
        each = min(count, logits_NxV.shape[-1])
        ids_NxC, *values = self._choices(logits_NxV, state, position, each)
        if beams == 1 and self.candidates:  # The model's own odds, whatever noise chose the id.
            values = [ops.take_in_rows(ops.log_softmax(logits_NxV), ids_NxC)]
        elif beams == 1:  # A lone beam is ranked against nothing, so its score is not needed.
            values = [ops.zeros_like(value) for value in values]
        for forced, at in self._forced():
            free_C = ops.where(ops.arange(each) == 0, 0.0, IMPOSSIBLE)
            ids_NxC = ops.where(position == at, forced, ids_NxC)
            values = [ops.where(position == at, free_C, value) for value in values]
        so_far_Nx1, together = ops.reshape(state.log_probs_BxM, [-1, 1]), [-1, beams * each]
        if self.may_overflow:  # An overflow reaches every logit, so the first one shows it.
            is_number_Nx1 = logits_NxV[:, :1] == logits_NxV[:, :1]
            values = [ops.where(is_number_Nx1, value, IMPOSSIBLE) for value in values]
        ranks, *unperturbed = (ops.reshape(value + so_far_Nx1, together) for value in values)
        sums_BxC, chosen_BxC = ops.top_k(ranks, count)
        if unperturbed:
            sums_BxC, order_BxC = ops.top_k(ops.take_in_rows(unperturbed[0], chosen_BxC), count)
            chosen_BxC = ops.take_in_rows(chosen_BxC, order_BxC)
        ids_BxC = ops.take_in_rows(ops.reshape(ids_NxC, together), chosen_BxC)
        return sums_BxC, chosen_BxC // each, ids_BxC

    def _forced(self) -> list[tuple[int, int]]:
        """Lists the ids that are forced, at no cost, each with its position."""
        first, last = self.special.forced_first, self.settings.max_decode_len - 1
        return [(first, 0)] * (first >= 0) + [(self.special.eos, last)] * self.settings.force_eos

    def _choices(
        self, logits_NxV: Tensor, state: State, position: Tensor, count: int
    ) -> tuple[Tensor, ...]:
        """Returns each beam's `count` best ids, and the log-probabilities that they are ranked by.

        Where noise is in those but not in a beam's sum, the ones without it follow.
        """
        settings, beams = self.settings, self.settings.beam_size
        # As in transformers, a ban or a penalty makes no other id likelier.
        norm_Nx1 = ops.logsumexp(logits_NxV, axis=1, keepdims=True) if beams > 1 else 0.0
        allowed_NxV = self._restricted(logits_NxV, norm_Nx1, state, position)
        if settings.temperature:
            noise_NxV = gumbel_noise(state.keys_B, position, beams, logits_NxV.shape[-1])
        if settings.temperature and self._as_transformers:
            tempered_NxV = ops.maximum((allowed_NxV - norm_Nx1) / settings.temperature, IMPOSSIBLE)
            allowed_NxV = self._likeliest(tempered_NxV, least=min(beams, 2))
            noisy_NxC, ids_NxC = largest(allowed_NxV + noise_NxV, count)
            return ids_NxC, noisy_NxC, ops.take_in_rows(allowed_NxV, ids_NxC)
        if settings.top_k or settings.top_p or settings.temperature:
            allowed_NxV = self._likeliest(allowed_NxV, least=1)
            if settings.temperature:
                allowed_NxV += settings.temperature * noise_NxV
            if beams > 1:
                norm_Nx1 = ops.logsumexp(allowed_NxV, axis=1, keepdims=True)
        best_NxC, ids_NxC = largest(allowed_NxV, count)
        return ids_NxC, best_NxC - norm_Nx1

    def _restricted(
        self, logits_NxV: Tensor, norm_Nx1: Tensor, state: State, position: Tensor
    ) -> Tensor:
        """Applies the rules against repeats, and against ending too soon."""
        settings = self.settings
        ids_NxL, length = ops.reshape(state.ids_BxMxL, [-1, settings.max_decode_len]), position
        one_Nx1 = ops.ones_like(ids_NxL[:, :1])
        if self._as_transformers:  # There the prefix counts as ids that the summary has had.
            width = ops.shape(state.prefix_BxP)[1]
            prefix_NxP = ops.reshape(
                ops.tile(state.prefix_BxP, [1, settings.beam_size]), [-1, width]
            )
            ids_NxL, length = ops.concatenate([prefix_NxP, ids_NxL], 1), length + width
        if settings.repetition_penalty != 1:
            logits_NxV = penalize(
                logits_NxV, norm_Nx1, ids_NxL, length, settings.repetition_penalty
            )
        if settings.min_decode_len:
            ends_NxK = one_Nx1 * ops.asarray(self.special.ends)
            early_NxK = ops.ones_like(ends_NxK) * position < settings.min_decode_len
            logits_NxV = ban(logits_NxV, ends_NxK, early_NxK)
        if settings.no_repeat_ngram_size:
            logits_NxV = ban_repeats(logits_NxV, ids_NxL, length, settings.no_repeat_ngram_size)
        return logits_NxV

    def _likeliest(self, logits_NxV: Tensor, least: int) -> Tensor:
        if self.settings.top_k:
            logits_NxV = keep_top_k(logits_NxV, max(self.settings.top_k, least))
        if 0 < self.settings.top_p < 1:
            logits_NxV = keep_top_p(logits_NxV, self.settings.top_p, least)
        return logits_NxV

    def _scores(self, sums: Tensor) -> Tensor:
        """Adds an axis L: what a beam with each sum would score by ending at each position."""
        settings, sums = self.settings, sums[..., None]
        lengths = np.arange(1, settings.max_decode_len + 1)
        norms = ((settings.beam_start + lengths) / (settings.beam_start + 1)) ** settings.beam_alpha
        most = settings.beam_max if settings.beam_max > 0 else settings.max_decode_len
        outside = (lengths < settings.beam_min) | (lengths > most)
        penalties = outside * np.float32(_OUT_OF_RANGE_PENALTY)
        scores = sums / norms.astype(np.float32) - penalties
        return ops.where(sums > IMPOSSIBLE / 2, scores, IMPOSSIBLE)


# Finite, so that sums and differences of it stay numbers.
IMPOSSIBLE = -1e30


def ban(logits_NxV: Tensor, ids_NxK: Tensor, banned_NxK: Tensor) -> Tensor:
    bounds_NxK = ops.where(banned_NxK & (ids_NxK >= 0), IMPOSSIBLE, -IMPOSSIBLE)
    return ops.minimum_at(logits_NxV, ops.maximum(ids_NxK, 0), bounds_NxK)


def ban_repeats(logits_NxV: Tensor, ids_NxL: Tensor, position: Tensor, size: int) -> Tensor:
    """Bans each id that, at `position`, would end a run of `size` ids that the row has had."""
    ends_L = ops.arange(ops.shape(ids_NxL)[1])
    repeats_NxL = ops.broadcast_to((size - 1 <= ends_L) & (ends_L < position), ops.shape(ids_NxL))
    for back in range(1, size):
        latest_N = ops.take(ids_NxL, ops.maximum(position - back, 0), axis=1)
        earlier_NxL = ops.pad(ids_NxL, [[0, 0], [back, 0]])[:, :-back]
        repeats_NxL &= earlier_NxL == latest_N[:, None]
    return ban(logits_NxV, ids_NxL, repeats_NxL)


def penalize(
    logits_NxV: Tensor, norm_Nx1: Tensor, ids_NxL: Tensor, length: Tensor, penalty: float
) -> Tensor:
    """For a row's first `length` ids, scales logit - norm down by `penalty`, whatever its sign."""
    is_past_NxL = (ops.arange(ops.shape(ids_NxL)[1]) < length) & (ids_NxL >= 0)
    ids_NxL, sign = ops.maximum(ids_NxL, 0), 1.0 if penalty > 1 else -1.0
    old_NxL = ops.take_in_rows(logits_NxV, ids_NxL) - norm_Nx1
    new_NxL = ops.where(old_NxL < 0, old_NxL * penalty, old_NxL / penalty) + norm_Nx1
    bounds_NxL = ops.where(is_past_NxL, sign * new_NxL, -IMPOSSIBLE)
    return sign * ops.minimum_at(sign * logits_NxV, ids_NxL, bounds_NxL)


def keep_top_k(logits_NxV: Tensor, k: int) -> Tensor:
    kept_NxK = largest(logits_NxV, min(k, logits_NxV.shape[-1]))[0]
    return _at_least(logits_NxV, kept_NxK[:, -1:])


def keep_top_p(logits_NxV: Tensor, mass: float, least: int) -> Tensor:
    """Keeps `least` ids, and any other unless the likelier ones hold more than `mass`."""
    ranked_NxV = -ops.sort(-logits_NxV)
    ahead_NxV = ops.exclusive_cumsum(ops.softmax(ranked_NxV))
    beyond_NxV = (ahead_NxV > mass) & (ops.arange(logits_NxV.shape[-1]) >= least)
    kept_NxV = ops.where(beyond_NxV, -IMPOSSIBLE, ranked_NxV)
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


_BLOCK = 64


def largest(values_NxV: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Returns what `ops.top_k` does, ties included, in a third of the time or less.

    The winners lie in the blocks with the largest maxima, and a maximum is cheap to find.
    """
    rows, size = ops.shape(values_NxV)[0], values_NxV.shape[1]
    blocks = math.ceil(size / _BLOCK)
    if count == 1 or blocks <= 2 * count:
        values_NxC, ids_NxC = ops.top_k(values_NxV, count)
        return values_NxC, ids_NxC
    filler = ops.full([rows, blocks * _BLOCK - size], -math.inf)
    in_blocks = ops.reshape(ops.concatenate([values_NxV, filler], 1), [-1, blocks, _BLOCK])
    blocks_NxC = ops.sort(ops.top_k(ops.max(in_blocks, 2), count)[1])
    rivals = ops.reshape(ops.take_in_rows(in_blocks, blocks_NxC), [-1, count * _BLOCK])
    values_NxC, places_NxC = ops.top_k(rivals, count)
    ids_NxC = ops.take_in_rows(blocks_NxC, places_NxC // _BLOCK) * _BLOCK
    # Only among NaNs can the filler win.
    return values_NxC, ops.minimum(ids_NxC + places_NxC % _BLOCK, size - 1)
