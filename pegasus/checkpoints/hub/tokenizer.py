"""Finds a repository's tokenizer, in whichever files transformers has saved it."""

import contextlib
import json
from collections.abc import Mapping
from typing import Any

from pegasus.checkpoints.hub import CONFIG, Repository
from pegasus.errors import UserError
from pegasus.params.schema import Params
from pegasus.text.vocabulary import Vocabulary, convert, parse_vocabulary, tokenizer_json
from pegasus.text.vocabulary.interface import RESERVED, SPACE_MARK, pegasus_name
from pegasus.text.vocabulary.tokenizer_json import BUILT_IN_TOKEN, Json, is_unigram, steps

FILE, SETTINGS_FILE, SENTENCEPIECE_FILE = "tokenizer.json", "tokenizer_config.json", "spiece.model"
_PIECES_FILE, _MERGES_FILE, _ADDED_FILE = "vocab.json", "merges.txt", "added_tokens.json"
TEMPLATE_FILE, NAMES_FILE = "chat_template.jinja", "special_tokens_map.json"
FILES = frozenset(
    {FILE, SETTINGS_FILE, SENTENCEPIECE_FILE, _PIECES_FILE, _MERGES_FILE, _ADDED_FILE}
    | {TEMPLATE_FILE, NAMES_FILE}
)
# These classes run a tokenizer.json as it is. The others rebuild it from their settings.
_PLAIN_CLASSES = ("PreTrainedTokenizerFast", "TokenizersBackend")
# Unlike the byte-level step's own setting, this puts no space after each added token.
_PREFIX_SPACE = {"type": "Metaspace", "replacement": " ", "prepend_scheme": "first", "split": False}


def keeps_newlines(repository: Repository) -> bool:
    if tokenizer := repository.json(FILE):
        with repository.reading(FILE):
            return tokenizer_json.keeps_newlines(tokenizer)
    return _MERGES_FILE in repository.names


def encoder_type(repository: Repository, recorded: Mapping[str, Any]) -> str:
    """Says what becomes of line feeds. `recorded` has the params of an export of ours."""
    if keeps_newlines(repository):
        return "sentencepiece_newline"  # The record lacks that, if the line feed was added.
    # transformers reads a line feed as a space, and leaves the <n> of a PEGASUS to the user.
    is_pegasus = repository.json(CONFIG).get("model_type") in ("pegasus", "pegasus_x")
    usual = "sentencepiece_newline_output" if is_pegasus else "sentencepiece"
    return str(recorded.get("encoder_type", usual))


def open_vocabulary(repository: Repository, params: Params) -> Vocabulary | None:
    """Gives transformers' ids. SentencePiece runs spiece.model, where that gives the same."""
    name, settings = f"The vocabulary of {repository.location}", repository.json(SETTINGS_FILE)
    with repository.reading(SETTINGS_FILE):
        added = _added_tokens(repository)
        offset = len(RESERVED) if params.vocab_convention == "t5" else _offset(settings)
    model = repository.read(SENTENCEPIECE_FILE) if SENTENCEPIECE_FILE in repository.names else None
    if FILE in repository.names:
        tokenizer, is_plain = repository.json(FILE), False
        # transformers would not read spiece.model, so it does no harm if that is damaged.
        with contextlib.suppress(UserError), repository.reading(FILE):
            is_plain = bool(model and _is_same(tokenizer, _plain(model, params, name)))
    elif model is not None:
        is_usual = offset == len(RESERVED)
        plain = _plain(model, params if is_usual else Params(vocab_convention="transformers"), name)
        pieces = set(plain.pieces())
        added = [token for token in added if token["content"] not in pieces]
        is_plain = is_usual and not added
        tokenizer = {} if is_plain else _with_added(_with_offset(plain, offset), added)
    elif _MERGES_FILE in repository.names:
        with repository.reading(_MERGES_FILE):
            merges, ids = repository.read(_MERGES_FILE).decode(), repository.json(_PIECES_FILE)
        with repository.reading(_PIECES_FILE):
            tokenizer, is_plain = _with_added(convert.from_merges(ids, merges), added), False
    elif offset != len(RESERVED):
        raise UserError(f"{name} has offset={offset}. Copy its {SENTENCEPIECE_FILE} there.")
    else:
        return None
    if model and is_plain:
        return parse_vocabulary(model, params, name)
    if settings and settings.get("tokenizer_class") not in _PLAIN_CLASSES:
        with repository.reading(FILE):
            tokenizer = as_its_class_splits(tokenizer, settings)
            tokenizer = _with_prefix_space(tokenizer, bool(settings.get("add_prefix_space")))
    return parse_vocabulary(json.dumps(tokenizer).encode(), params, name)


def _plain(model: bytes, params: Params, name: str) -> Vocabulary:
    """Reads spiece.model with no added tokens."""
    layout = {key: getattr(params, key) for key in ("vocab_convention", "vocab_rows")}
    return parse_vocabulary(model, Params(encoder_type="sentencepiece", **layout), name)


def _is_same(tokenizer: Json, plain: Vocabulary) -> bool:
    """Tells whether a tokenizer.json was made from this SentencePiece model, and not changed."""
    if not is_unigram(tokenizer):
        return False
    own, names = convert.to_json(plain), tokenizer_json.names_in(tokenizer)
    span = slice(plain.text_ids.start, plain.text_ids.stop)
    others = (*names[: span.start], *names[span.stop :])
    scores = zip(own["model"]["vocab"][span], tokenizer["model"]["vocab"][span], strict=False)
    ours, theirs = (
        [step for step in steps(each, "normalizer") if step["type"] not in ("Replace", "Strip")]
        for each in (own, tokenizer)
    )
    return (
        names[span] == plain.pieces()
        and all(map(BUILT_IN_TOKEN.fullmatch, others))
        and all(abs(a - b) < 1e-4 or BUILT_IN_TOKEN.fullmatch(n) for (n, a), (_, b) in scores)
        and ours == theirs
    )


def _offset(settings: Mapping[str, Any]) -> int:
    """Returns how many ids a PEGASUS tokenizer reserves before its pieces."""
    offset = settings.get("offset", len(RESERVED))
    if type(offset) is not int or not 0 <= offset <= 10**6:
        raise ValueError(f"its offset is {offset!r:.40}")
    return offset


def _with_offset(plain: Vocabulary, offset: int) -> Json:
    """Returns the tokenizer with so many reserved ids between the EOS and the first piece."""
    tokenizer = convert.to_json(plain)
    if offset != len(RESERVED):
        pieces, reserved = tokenizer["model"]["vocab"], range(2, 2 + offset)
        pieces[RESERVED.start : RESERVED.stop] = [
            [pegasus_name(id_), tokenizer_json.NEVER] for id_ in reserved
        ]
        tokenizer["model"]["unk_id"] += offset - len(RESERVED)
        special = 0, 1, *reserved, tokenizer["model"]["unk_id"]
        tokenizer["added_tokens"] = [
            tokenizer_json.added_token(id_, pieces[id_][0], special=True) for id_ in special
        ]
    return tokenizer


def _with_added(tokenizer: Json, added: list[Json]) -> Json:
    tokens = {token["id"]: token for token in (*tokenizer["added_tokens"], *added)}
    tokenizer["added_tokens"] = [tokens[id_] for id_ in sorted(tokens)]
    for token in added if is_unigram(tokenizer) else ():
        if token["id"] < len(pieces := tokenizer["model"]["vocab"]):  # Its spare ids are pieces.
            pieces[token["id"]][0] = token["content"]
    return tokenizer


def as_its_class_splits(tokenizer: Json, settings: Mapping[str, Any]) -> Json:
    """These classes of transformers' have their own way to split a text, whatever the file says."""
    kind = str(settings.get("tokenizer_class")).removesuffix("Fast")
    by_bytes = [step for step in steps(tokenizer, "pre_tokenizer") if step["type"] == "ByteLevel"]
    if kind == "GPT2Tokenizer" and by_bytes:
        return tokenizer | {"pre_tokenizer": by_bytes[0] | {"use_regex": True}}
    if kind == "LlamaTokenizer" and tokenizer.get("model", {}).get("byte_fallback"):
        scheme = "always" if settings.get("legacy") else "first"
        scheme = "never" if settings.get("add_prefix_space") is False else scheme
        spaces = _PREFIX_SPACE | {"replacement": SPACE_MARK, "prepend_scheme": scheme}
        return tokenizer | {"normalizer": None, "pre_tokenizer": spaces}
    return tokenizer


def _with_prefix_space(tokenizer: Json, is_wanted: bool) -> Json:
    """For a byte-level vocabulary, tokenizer_config.json overrules the file."""
    step = tokenizer.get("pre_tokenizer") or {}
    if step.get("type") != "ByteLevel":
        return tokenizer
    # A model with added tokens of its own has learned the space that follows each.
    names = (token["content"] for token in tokenizer.get("added_tokens", ()))
    is_first_only = is_wanted and all(map(BUILT_IN_TOKEN.fullmatch, names))
    step = step | {"add_prefix_space": is_wanted and not is_first_only}
    if is_first_only:
        step = {"type": "Sequence", "pretokenizers": [_PREFIX_SPACE, step]}
    return tokenizer | {"pre_tokenizer": step}


def _added_tokens(repository: Repository) -> list[Json]:
    """Reads those that transformers 4 saved without a tokenizer.json."""
    described = repository.json(SETTINGS_FILE).get("added_tokens_decoder", {})
    tokens = {id_: {"content": content} for content, id_ in repository.json(_ADDED_FILE).items()}
    tokens |= {int(id_): token for id_, token in described.items()}
    return [
        tokenizer_json.added_token(id_, "", False) | token
        for id_, token in tokens.items()
        if not BUILT_IN_TOKEN.fullmatch(token["content"])
    ]
