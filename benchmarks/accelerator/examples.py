"""Random ids at a job's lengths, the same for both sides."""

import numpy as np

from benchmarks.accelerator.job import Job

# For each percentile, the ids in an input and in a target, EOS included. They are of AESLC's
# training set in a vocabulary of 8,000 pieces, cut at 1,024. The two lengths are all but unrelated.
_AESLC = {
    0: (31, 2),
    1: (37, 2),
    10: (50, 3),
    20: (62, 4),
    30: (74, 4),
    40: (89, 5),
    50: (109, 6),
    60: (135, 7),
    70: (169, 9),
    80: (227, 11),
    85: (274, 12),
    90: (354, 14),
    93: (433, 15),
    96: (588, 18),
    98: (831, 21),
    99: (1024, 24),
    100: (1024, 45),
}
EOS = 1


def draw(job: Job) -> list[tuple[np.ndarray, np.ndarray]]:
    """Returns inputs and targets. Their percentiles are evenly spaced, so even few are typical."""
    values, rng = job.values, np.random.default_rng(job.values["seed"])
    count = job.batches * values["batch_size"]
    percentiles = 100 * (np.arange(count) + 0.5) / count

    def side(column: int, limit: int) -> list[np.ndarray]:
        lengths = np.full(count, limit)
        if job.lengths == "aeslc":
            usual = np.interp(percentiles, list(_AESLC), [row[column] for row in _AESLC.values()])
            lengths = rng.permutation(np.minimum(usual.round().astype(int), limit))
        rows = (rng.integers(EOS + 1, values["vocab_rows"], length - 1) for length in lengths)
        return [np.append(row, EOS).astype(np.int32) for row in rows]

    inputs, targets = side(0, values["max_input_len"]), side(1, values["max_target_len"])
    return list(zip(inputs, targets, strict=True))
