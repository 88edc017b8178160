"""PEGASUS's position signal, as the original computes it and as transformers does."""

import numpy as np

from pegasus.params.schema import Params

_USUAL_ROWS = 1024


def frequencies(depth: int, form: str) -> np.ndarray:
    half = depth // 2
    span = max(half - 1, 1) if form == "pegasus" else half
    return np.power(10000.0, -np.arange(half) / span)


def table(positions: int, depth: int, form: str) -> np.ndarray:
    """Returns [positions, depth]: all the sines, then all the cosines."""
    angles = np.arange(positions)[:, None] * frequencies(depth, form)
    return np.concatenate([np.sin(angles), np.cos(angles)], axis=1).astype(np.float32)


def rows_to_store(params: Params) -> int:
    """For a consumer that looks positions up. It may count the id that the decoder starts from."""
    longest = max(params.max_input_len, params.max_target_len, params.max_decode_len + 1)
    return params.learned_positions or max(longest, _USUAL_ROWS)
