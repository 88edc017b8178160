"""What the exports for transformers and CTranslate2 share: the tokenizer, and its prefix."""

import json
import pathlib
from collections.abc import Mapping
from typing import Any

from pegasus.checkpoints.hub import tokenizer
from pegasus.errors import UserError
from pegasus.params import extensions
from pegasus.params.schema import Params
from pegasus.text.prompt import Prompt
from pegasus.text.vocabulary import InputPrefix, Vocabulary, convert, tokenizer_json
from pegasus.text.vocabulary.sentence_piece import SentencePieceVocabulary


def check(params: Params, vocabulary: Vocabulary) -> None:
    if extensions.MODELS.is_a_users(params.model_name):
        raise UserError(
            f'This format cannot hold your model "{params.model_name}". Use saved_model.'
        )
    convert.check_for_json(vocabulary)
    _check_the_search(params.for_evaluation())


def _check_the_search(params: Params) -> None:
    """Refuses a rule for beams that the export would lose. One beam follows none of these."""
    if params.beam_size == 1:
        return
    if params.beam_min or params.beam_max > 0:
        raise UserError(
            "This format has no beam_min or beam_max, so it would write other summaries. Set "
            "beam_min=0,beam_max=-1 and use min_decode_len and max_decode_len, or use saved_model."
        )
    if (params.top_k or params.top_p) and not params.temperature:
        raise UserError(
            "This format has top_k and top_p only for sampling, so it would write other summaries. "
            "Set top_k=0,top_p=0 or a temperature, or use saved_model."
        )


def prefix(params: Params, vocabulary: Vocabulary) -> str:
    """Returns the text that gives the ids in front of an input, within any chat template."""
    if vocabulary.has_prompt:
        return Prompt.from_params(params, vocabulary).prefix
    names, words = vocabulary.tokens(), params.input_prefix.strip(" ")
    return "".join(names[id_] for id_ in _markers(params, vocabulary)) + (words and words + " ")


def write_tokenizer(params: Params, vocabulary: Vocabulary, directory: pathlib.Path) -> bool:
    """Returns whether the names of its special tokens, such as </s>, are text in an input."""
    cut = {"direction": "Right", "strategy": "LongestFirst", "stride": 0}
    whole = convert.to_json(vocabulary, _markers(params, vocabulary))
    # A cut would take the end of a prompt's template away.
    whole["truncation"] = (
        None if vocabulary.has_prompt else cut | {"max_length": params.max_input_len}
    )
    special = {token["id"]: token["content"] for token in whole["added_tokens"] if token["special"]}
    own = {id_ for id_, name in special.items() if tokenizer_json.BUILT_IN_TOKEN.fullmatch(name)}
    if tokenizer_json.is_unigram(whole) and not vocabulary.follows_the_original:
        pieces = [
            [name, tokenizer_json.NEVER if id_ in own else score]
            for id_, (name, score) in enumerate(whole["model"]["vocab"])
        ]
        whole["model"] = whole["model"] | {"vocab": pieces}
    write_json(directory / tokenizer.FILE, whole, indent=None)
    # Whoever reads spiece.model would miss the added tokens.
    if isinstance(vocabulary, SentencePieceVocabulary) and not vocabulary.added_tokens:
        (directory / tokenizer.SENTENCEPIECE_FILE).write_bytes(vocabulary.model)
    if vocabulary.has_prompt:
        (directory / tokenizer.TEMPLATE_FILE).write_bytes(params.prompt_template.encode())
        return False
    # The switch is one for all special tokens, and those that a user has added must stay tokens.
    return vocabulary.follows_the_original or own == special.keys()


def write_json(path: pathlib.Path, record: Mapping[str, Any], indent: int | None = 2) -> None:
    path.write_text(json.dumps(record, indent=indent, ensure_ascii=False), encoding="utf-8")


def _markers(params: Params, vocabulary: Vocabulary) -> list[int]:
    if vocabulary.has_prompt:
        return []
    return InputPrefix.from_params(params, vocabulary).markers(params.task_id, params.asked_length)
