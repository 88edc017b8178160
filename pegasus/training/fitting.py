"""Chooses a new run's added tokens, lengths and decoding from its data, for `fit_to_data`."""

import itertools
import logging
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from pegasus import terminal
from pegasus.checkpoints.hub.generation import with_transformers_search
from pegasus.data.formats import Document, TextPair
from pegasus.data.inspection import STRAY_LINE_FEEDS
from pegasus.data.sources.blocks import Source
from pegasus.data.tokenizing import ExampleEncoder
from pegasus.errors import UserError
from pegasus.params import overrides
from pegasus.params.fields import Value
from pegasus.params.schema import DATA, Params
from pegasus.text.vocabulary import Vocabulary, missing_tokens, parse_vocabulary, spell_tokens
from pegasus.training.teacher import teacher_params

_log = logging.getLogger(__name__)

_SAMPLE_ROWS = 4000
_COVERED = 0.995  # So that 99% of all rows are covered, despite the error of the sample.
_LENGTH_STEP = 16
_LONGEST = 1024  # For a model with no limit of its own. Attention's cost grows with the square.
# The share of the references that the limit on repeats must allow.
_ALLOWED = 0.98
# Below 3, a name could not come twice. Above 32, a loop is long before it is stopped.
_NGRAM_SIZES = range(3, 33)


def fit(
    params: Params, source: Source, vocabulary: Vocabulary, facts: Mapping[str, Any]
) -> tuple[Params, Vocabulary]:
    """Fills in what the user left unset. `facts` are those of the checkpoint to start from."""
    before = facts.get("params", {})
    if "published" in facts:
        params = with_transformers_search(params, before)
    with terminal.busy("measuring the data"):
        rows = list(source.sample(_SAMPLE_ROWS, params.seed).texts())
        if any(isinstance(row, Document) for row in rows):
            raise UserError("fit_to_data is for data with targets. Set it to false to pre-train.")
        if tokens := _needed_tokens(params, source, rows, vocabulary):
            params = params.replace(DATA, add_tokens=spell_tokens([*params.added_tokens, *tokens]))
            vocabulary = parse_vocabulary(vocabulary.model, params, "The vocabulary")
        # A hub model's own limit is the length that it was trained on.
        its_limit = before["max_input_len"] if "published" in facts else _LONGEST
        most_input = params["learned_positions"] or max(its_limit, params.max_input_len)
        most_target = params["learned_positions"] or _LONGEST
        targets = [vocabulary.encode(row.targets, most_target) for row in rows]
        longest = _covering(list(map(len, targets)), params.max_target_len, most_target)
        found: dict[str, Value] = {"max_target_len": longest}
        most_input = min(params.fill(DATA, found).longest_input or most_input, most_input)
        # `generate` counts a decoder-only model's prompt among the ids that must not repeat.
        counts_prompt = params.is_decoder_only and params.search_rules == "transformers"
        prompts: list[list[int]] = [[]] * len(rows)
        if params.is_unset("max_input_len") or counts_prompt:
            encoder = ExampleEncoder.from_params(
                params.fill(DATA, {"max_input_len": most_input}), vocabulary, masks=False
            )
            inputs = [encoder.encode_input(row.inputs, 0)[0] for row in rows]
            lengths = [len(ids) - params.global_slots for ids in inputs]
            found["max_input_len"] = _covering(lengths, params.max_input_len, most_input)
            prompts = [ids.tolist() for ids in inputs] if counts_prompt else prompts
        found["no_repeat_ngram_size"] = _ngram_size(list(zip(prompts, targets, strict=True)))
    found["max_decode_len"] = _decode_len(params.fill(DATA, found))
    chosen = {name: found[name] for name in sorted(found) if params.is_unset(name)}
    if chosen:
        _log.info("Chosen from the data: %s.", overrides.join(chosen))
    if tokens:
        reason = "the teacher has" if params.teacher else "the targets need"
        _log.info("Adding the tokens that %s: %.200s", reason, spell_tokens(tokens))
    return params.fill(DATA, chosen), vocabulary


def _needed_tokens(
    params: Params, source: Source, sample: Sequence[TextPair], vocabulary: Vocabulary
) -> list[str]:
    if "add_tokens" in params.assigned and not params.add_tokens:
        return []
    if params.teacher:  # A student needs its teacher's vocabulary, and no more.
        own = params.added_tokens
        return [token for token in teacher_params(params).added_tokens if token not in own]
    tokens = missing_tokens(vocabulary, (row.targets for row in source.texts()))
    wants_spaces = "encoder_type" in params.assigned and params.encoder_type == "sentencepiece"
    # Its token would also stand between the lines of every input, where the model knows a space.
    is_stray = np.mean(["\n" in row.targets.strip() for row in sample]) <= STRAY_LINE_FEEDS
    return [token for token in tokens if token != "\n" or not (wants_spaces or is_stray)]


def _covering(lengths: Sequence[int], least: int, most: int) -> int:
    """Rows are packed, so a limit below the preset's would save nothing."""
    needed = int(np.quantile(lengths, _COVERED, method="inverted_cdf"))
    return min(max(-(-needed // _LENGTH_STEP) * _LENGTH_STEP, least), most)


def _decode_len(params: Params) -> int:
    params = params.for_evaluation()
    # To summarize in parts, two summaries must fit into an input.
    most = params.max_input_len // 2 if params.long_inputs == "chunk" else params.max_target_len
    return max(min(params.max_target_len, most), params.max_decode_len)


def _ngram_size(examples: Sequence[tuple[list[int], list[int]]]) -> int:
    """Returns the smallest size at which nearly every reference could be written, or else 0.

    Each reference comes after the ids that count as written before it.
    """
    most = (1 - _ALLOWED) * len(examples)
    for size in _NGRAM_SIZES:
        examples = [(before, ids) for before, ids in examples if _repeats(before, ids, size)]
        if len(examples) <= most:
            return size
    return 0


def _repeats(before: list[int], ids: list[int], size: int) -> bool:
    whole = before + ids
    ngrams = list(zip(*(itertools.islice(whole, at, None) for at in range(size)), strict=False))
    old = max(len(before) - size + 1, 0)
    return len(set(ngrams[old:]).difference(ngrams[:old])) < len(ngrams) - old
