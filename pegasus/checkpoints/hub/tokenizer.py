"""Finds a repository's tokenizer, in whichever files transformers has saved it."""

import json
from typing import Any

from pegasus.checkpoints.hub import Repository
from pegasus.params import saved
from pegasus.params.schema import Params
from pegasus.text.vocabulary import Vocabulary, convert, parse_vocabulary, tokenizer_json

FILE, SETTINGS_FILE, SENTENCEPIECE_FILE = "tokenizer.json", "tokenizer_config.json", "spiece.model"
_PIECES_FILE, _MERGES_FILE, _ADDED_FILE = "vocab.json", "merges.txt", "added_tokens.json"


def keeps_newlines(repository: Repository) -> bool:
    if tokenizer := repository.json(FILE):
        with repository.reading(FILE):
            return tokenizer_json.keeps_newlines(tokenizer)
    return _MERGES_FILE in repository.names


def open_vocabulary(repository: Repository, params: Params) -> Vocabulary | None:
    """Prefers spiece.model, unless tokens have been added that it does not know."""
    name, tokenizer = f"The vocabulary of {repository.location}", repository.json(FILE)
    with repository.reading(FILE if tokenizer else SETTINGS_FILE):
        added = tokenizer.get("added_tokens") or _added_tokens(repository)
        added = [t for t in added if not tokenizer_json.BUILT_IN_TOKEN.fullmatch(t["content"])]
    if SENTENCEPIECE_FILE in repository.names:
        model = repository.read(SENTENCEPIECE_FILE)
        plain = parse_vocabulary(model, saved.restored(params.values() | {"add_tokens": ""}), name)
        if {token["content"] for token in added} <= set(plain.pieces()):
            return parse_vocabulary(model, params, name)
        older = None if tokenizer else convert.to_json(plain)
    elif not tokenizer and _MERGES_FILE in repository.names:
        with repository.reading(_MERGES_FILE):
            merges, pieces = repository.read(_MERGES_FILE).decode(), repository.json(_PIECES_FILE)
        spaced = bool(repository.json(SETTINGS_FILE).get("add_prefix_space"))
        with repository.reading(_PIECES_FILE):
            older = convert.from_merges(pieces, merges, spaced)
    else:
        older = None
    if older:
        tokens = {token["id"]: token for token in (*older["added_tokens"], *added)}
        older["added_tokens"] = [tokens[id_] for id_ in sorted(tokens)]
        if tokenizer_json.is_unigram(older):  # Its spare ids are among its pieces.
            for token in added:
                older["model"]["vocab"][token["id"]][0] = token["content"]
        return parse_vocabulary(json.dumps(older).encode(), params, name)
    return parse_vocabulary(repository.read(FILE), params, name) if tokenizer else None


def _added_tokens(repository: Repository) -> list[dict[str, Any]]:
    """Reads those that transformers 4 saved without a tokenizer.json."""
    described = repository.json(SETTINGS_FILE).get("added_tokens_decoder", {})
    tokens = {id_: {"content": content} for content, id_ in repository.json(_ADDED_FILE).items()}
    tokens |= {int(id_): token for id_, token in described.items()}
    return [tokenizer_json.added_token(id_, "", False) | token for id_, token in tokens.items()]
