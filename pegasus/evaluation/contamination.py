"""Counts the examples of an evaluation set whose input a run has trained on."""

import contextlib
import logging
from collections.abc import Mapping
from typing import Any

from pegasus.checkpoints.run_directory import RunDirectory
from pegasus.data import overlap, sources
from pegasus.data.overlap import LeftOut, TrainingData
from pegasus.data.sources.blocks import Source, read_index_cache
from pegasus.errors import Failure, UserError
from pegasus.params import saved
from pegasus.params.schema import Params

_log = logging.getLogger(__name__)


def count_trained_on(
    run: RunDirectory, params: Params, source: Source, fingerprint: str
) -> int | None:
    """Returns None if that cannot be known. `source` may be a sample of the fingerprint's set.

    A run stores none of its inputs, so its training data is read again, unless it kept this very
    set out. `params.train_pattern` says where that data is now.
    """
    facts = run.facts()
    if "data" not in facts:
        return None
    try:
        left_out = LeftOut.of_run(facts)
        if fingerprint in left_out.unseen_sets:
            return 0
        if left_out.data_has_changed:
            raise UserError("Its training data was replaced while it ran.")
        if facts["data"].get("examples", 0) > overlap.MOST_ROWS_REREAD:
            raise UserError("Its training data is too large to be read again.")
        return overlap.count_shared(source, _training_data(run, facts, params.train_pattern))
    except (UserError, Failure) as error:
        _log.info("How many of these inputs the run trained on is not known. %s", error)
        return None


def _training_data(run: RunDirectory, facts: Mapping[str, Any], given: str) -> Source:
    params = saved.restored(facts["params"])
    own, known = params.train_pattern, read_index_cache(run.data_index_file)
    params = params.replace(dev_share=params.held_out_share, dev_pattern="")
    for pattern in dict.fromkeys([given, own]):
        with contextlib.suppress(UserError):
            if sources.needs_no_download(pattern):
                whole = sources.open_quietly(pattern, params.replace(train_pattern=pattern), known)
                if data := TrainingData.as_recorded(whole, facts):
                    return data.source
    raise UserError(
        f"Its training data, {own}, is gone or has changed. If it was moved, set train_pattern."
    )
