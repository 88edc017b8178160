"""Reads a request of the Hugging Face hub's summarization protocol, within the server's limits."""

import json
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from pegasus.checkpoints.hub import generation
from pegasus.errors import UserError, suggest
from pegasus.params import overrides, resolver
from pegasus.params.fields import Value
from pegasus.params.schema import Params

MOST_BODY_BYTES = 2 * 2**20
MOST_TEXTS = 64
# A request may ask for this much, or for what the model has if that is more.
_MOST = {"beam_size": 8, "max_decode_len": 512, "no_repeat_ngram_size": 32, "top_k": 1000}
_COUNTS = (
    *("max_new_tokens", "min_new_tokens", "max_length", "min_length"),
    *("num_beams", "no_repeat_ngram_size", "top_k"),
)
_KINDS: dict[str, tuple[type, ...]] = {
    **dict.fromkeys(_COUNTS, (int,)),
    **dict.fromkeys(("length_penalty", "repetition_penalty", "temperature", "top_p"), (int, float)),
    "do_sample": (bool,),
}
_NAMES = {int: "a whole number from 0 up", float: "a number", bool: "true or false"}
_TRUNCATIONS = ("longest_first", "only_first", "do_not_truncate")
_EXAMPLE = 'Send {"inputs": "The text."}, or a list of texts as inputs.'

# The decoding params that differ from the model's, in order.
Decoding = tuple[tuple[str, Value], ...]


class Refusal(Exception):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class Request(NamedTuple):
    texts: list[str]
    decoding: Decoding
    may_truncate: bool


def parse(body: bytes, params: Params) -> Request:
    try:
        given = json.loads(body)
    except (ValueError, RecursionError) as error:
        cause = str(error) if isinstance(error, json.JSONDecodeError) else type(error).__name__
        raise Refusal(400, f"The body is not JSON in UTF-8 ({cause}). {_EXAMPLE}") from None
    try:
        return _request(given, params)
    except UserError as error:
        raise Refusal(422, str(error)) from None


def _request(given: object, params: Params) -> Request:
    if not isinstance(given, dict) or "inputs" not in given:
        raise UserError(f"The body has no inputs. {_EXAMPLE}")
    # Clients send `options` about the hub's cache and loading, which have no counterpart here.
    for name in given.keys() - {"inputs", "parameters", "options"}:
        raise UserError(f"The body has {name!r:.40}. Put any setting under parameters.")
    texts = given["inputs"] if isinstance(given["inputs"], list) else [given["inputs"]]
    if len(texts) > MOST_TEXTS:
        raise Refusal(413, f"inputs has {len(texts):,} texts. Send at most {MOST_TEXTS} at once.")
    for number, text in enumerate(texts, 1):
        if not isinstance(text, str):
            raise UserError(f"Input {number} is not a string. {_EXAMPLE}")
        if re.search("[\ud800-\udfff]", text):
            raise UserError(f"Input {number} holds half of a surrogate pair. Remove it.")
    settings = _object(given, "parameters")
    settings |= _object(settings, "generate_parameters")
    settings.pop("generate_parameters", None)
    truncation = settings.pop("truncation", True)
    if truncation not in (True, False, *_TRUNCATIONS):
        raise UserError(f"truncation must be one of {', '.join(_TRUNCATIONS)}.")
    if settings.pop("clean_up_tokenization_spaces", False):
        raise UserError("This server changes no spaces. Remove clean_up_tokenization_spaces.")
    decoding = _decoding(settings, params) if settings else ()
    return Request(texts, decoding, truncation not in (False, "do_not_truncate"))


def _object(outer: Mapping[str, Any], name: str) -> dict[str, Any]:
    inner = {} if outer.get(name) is None else outer[name]
    if not isinstance(inner, dict):
        raise UserError(f"{name} must be an object.")
    return {key: value for key, value in inner.items() if value is not None}


def _decoding(settings: dict[str, Any], params: Params) -> Decoding:
    """Takes settings of transformers' `generate`."""
    for name, value in settings.items():
        if name not in _KINDS:
            raise UserError(f"There is no parameter {name!r:.40}. {suggest(name[:40], _KINDS)}")
        least = 0 if name in _COUNTS else -(2**31)
        if type(value) not in _KINDS[name] or not least <= value < 2**31:
            raise UserError(f"{name} must be {_NAMES[_KINDS[name][-1]]}.")
    own = generation.to_settings(params, params.eos_id)
    own |= {"length_penalty": params.beam_alpha}
    asked = own | settings
    for old, new in ("max_length", "max_new_tokens"), ("min_length", "min_new_tokens"):
        if old in settings and params.is_decoder_only:
            raise UserError(f"{old} would count this model's prompt. Send {new}.")
        if old in settings and new not in settings:  # It counts the id that a decoder starts from.
            asked[new] = max(settings[old] - 1, 0)
    if not asked["max_new_tokens"]:
        raise UserError("That leaves no room for a summary. Raise max_new_tokens.")
    has_least = settings.keys() & {"min_new_tokens", "min_length"}
    if has_least and asked["min_new_tokens"] > asked["max_new_tokens"]:
        raise UserError(f"The least length is above the most, {asked['max_new_tokens']}.")
    for name in () if asked["do_sample"] else settings.keys() & {"temperature", "top_k", "top_p"}:
        raise UserError(f"{name} is for sampling. Send do_sample, or remove it.")
    if not 0 < asked.get("top_p", 1) <= 1:
        raise UserError("top_p must be above 0 and at most 1.")
    before, after = (generation.to_params(each, params.eos_id) for each in (own, asked))
    if not asked["do_sample"] and params.temperature:
        after |= {"temperature": 0.0, "top_k": 0, "top_p": 0.0}
    changes = {n: v for n, v in after.items() if n in generation.PARAMS and v != before.get(n)}
    changed = resolver.override(params, overrides.parse(changes))
    for name, most in _MOST.items():
        if changed[name] > (most := max(most, params[name])):
            raise UserError(f"That sets {name} to {changed[name]}. Ask for at most {most}.")
    changed.validate()
    return tuple((name, changed[name]) for name in sorted(changes))
