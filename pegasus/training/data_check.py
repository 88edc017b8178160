"""Looks at a sample of a new run's data, and says what is seriously wrong with it."""

import logging
from collections.abc import Sequence

from pegasus.data import patterns
from pegasus.data.blocks import Source
from pegasus.data.examples import ExampleEncoder
from pegasus.data.survey import Survey
from pegasus.errors import UserError
from pegasus.evaluation.sets import EvalSet
from pegasus.params.pretrain_params import PretrainParams
from pegasus.params.schema import Params
from pegasus.text.vocabulary import Vocabulary

_log = logging.getLogger(__name__)


def check(
    source: Source, datasets: Sequence[EvalSet], params: Params, vocabulary: Vocabulary
) -> None:
    encoder = ExampleEncoder.from_params(params, vocabulary)
    for dataset in datasets:
        if not any(encoder.kept_items(dataset.source)):
            raise UserError(
                f"No document of {dataset.name} gives an example. Lower "
                "pretrain_target_filter_min, or give it more data."
            )
    survey = Survey.of_a_sample(source, encoder, params.seed)
    if survey.documents:
        _log.info(
            f"Of {survey.documents:,} sampled documents, {survey.one_sentence:,} have one "
            f"sentence, {survey.unpunctuated:,} no punctuation, and {survey.filtered:,} give "
            "no example."
        )
    elif isinstance(params, PretrainParams):
        _log.warning(
            "The data has targets, so no gaps are made. To pre-train on its inputs, set "
            "input_field and no target_field."
        )
    overlaps, own_files = [], {part.file.name for part in source.parts}
    for dataset in datasets:
        if dataset.name != "train" and not dataset.pattern.startswith(patterns.HELD_OUT):
            # The sample would miss most of a file that train_pattern's glob takes in.
            shared = [
                p for p in dataset.source.parts if p.file.name in own_files and not p.file.stamp
            ]
            some = dataset.source.first(1000)
            share = len(Source(shared)) / len(dataset.source)
            overlaps.append((dataset.name, max(share, survey.overlap(some) / len(some))))
    for warning in survey.warnings(overlaps):
        _log.warning("%s `pegasus data` tells more.", warning)
