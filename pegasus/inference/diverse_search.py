"""Diverse beam search (Vijayakumar et al., 2016), with groups of one beam as BRIO has them.

The beams choose in turn, and each pays for an id that an earlier one took at the same position.
Shapes in names are those of search.py.
"""

import dataclasses

from pegasus.backend import ops
from pegasus.backend.ops import Tensor
from pegasus.inference.search import IMPOSSIBLE, Search, State
from pegasus.models.interface import Cache, Weights


@dataclasses.dataclass(frozen=True)
class DiverseSearch(Search):
    """Every beam is a result, and the first is the greedy one. It does not sample."""

    penalty: float = 0.0

    def start(self, memory: Cache, ids_BxI: Tensor, lengths_B: Tensor, keys_B: Tensor) -> State:
        state = super().start(memory, ids_BxI, lengths_B, keys_B)
        return state._replace(log_probs_BxM=ops.zeros_like(state.log_probs_BxM))

    def result(self, state: State) -> tuple[Tensor, Tensor]:
        return state.ids_BxMxL, state.log_probs_BxM

    def _step(self, weights: Weights, state: State, position: Tensor) -> State:
        beams, length = self.settings.beam_size, self.settings.max_decode_len
        logits_NxV, state = self._logits(weights, state, position)
        # The earlier beams cannot have taken all of so many ids.
        count = min(beams, logits_NxV.shape[-1])
        ids_BxMxC, values_BxMxC = (
            ops.reshape(x, [-1, beams, count])
            for x in self._choices(logits_NxV, state, position, count)
        )
        is_live_BxM = state.finished_BxM <= IMPOSSIBLE
        chosen: list[Tensor] = []
        values = []
        for beam in range(beams):
            ids_BxC, merits_BxC = ids_BxMxC[:, beam], values_BxMxC[:, beam]
            for earlier, taken_Bx1 in enumerate(chosen):
                is_taken_BxC = (ids_BxC == taken_Bx1) & is_live_BxM[:, earlier, None]
                merits_BxC -= self.penalty * ops.cast(is_taken_BxC, "float32")
            best_Bx1 = ops.argmax(merits_BxC, 1)[:, None]
            chosen.append(ops.take_in_rows(ids_BxC, best_Bx1))
            values.append(ops.take_in_rows(values_BxMxC[:, beam], best_Bx1))
        next_BxM, values_BxM = ops.concatenate(chosen, 1), ops.concatenate(values, 1)
        for other in self.special.ends[1:]:
            next_BxM = ops.where(next_BxM == other, self.special.eos, next_BxM)
        for forced, at in self._forced():
            next_BxM = ops.where(position == at, forced, next_BxM)
        is_written_BxMxL = (ops.arange(length) == position) & is_live_BxM[:, :, None]
        is_over_BxM = ~is_live_BxM | (next_BxM == self.special.eos) | (position == length - 1)
        return state._replace(
            ids_BxMxL=ops.where(is_written_BxMxL, next_BxM[:, :, None], state.ids_BxMxL),
            log_probs_BxM=state.log_probs_BxM + ops.where(is_live_BxM, values_BxM, 0.0),
            finished_BxM=ops.where(is_over_BxM, 0.0, state.finished_BxM),
            settled_B=ops.all(is_over_BxM, 1),
        )
