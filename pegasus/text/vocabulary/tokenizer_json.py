"""A tokenizer.json, which the `tokenizers` library runs."""

import functools
import itertools
import json
import re
import unicodedata
from collections.abc import Callable, Mapping
from typing import Any

from pegasus import environment
from pegasus.errors import UserError
from pegasus.params.schema import Params
from pegasus.text.vocabulary.interface import (
    NEWLINE,
    WORD_MASK,
    Vocabulary,
    pegasus_name,
    t5_name,
)

Json = dict[str, Any]

NEVER = -1000.0  # The score of a name that no text should be cut into.
END_OF_TEXT = {"Regex": r"\z"}
# Tokens that mean something to a model. Any other that was added stands for its own text.
BUILT_IN_TOKEN = re.compile(r"<(pad|/?s|unk|mask|(extra_id|mask|unk|unused)_\d+)>")
_PRIVATE_USE = 0xF0000
# A byte-level vocabulary spells the bytes that are no visible characters from U+0100 on.
_INVISIBLE_BYTES = [*range(33), *range(127, 161), 173]
_BYTE_LETTERS = {byte: 256 + at for at, byte in enumerate(_INVISIBLE_BYTES)}


class JsonVocabulary(Vocabulary):
    """Gives transformers' ids, except that a literal </s> or <mask> in a text stays text."""

    file_name = "vocab.tokenizer.json"

    def __init__(self, model: bytes, params: Params) -> None:
        super().__init__(model, params)
        # The file with the params' line feeds and added tokens.
        self.tokenizer: Json = json.loads(model) | {"truncation": None, "padding": None}
        self._tokens = names_in(self.tokenizer)
        pieces = len(self.tokenizer["model"]["vocab"])
        self._rows = params.vocab_rows or len(self._tokens)
        self._set_line_feeds()
        self._add_tokens()
        self._spell_added_tokens_in_bytes()
        added = self.tokenizer["added_tokens"]
        self._hidden = {token["id"] for token in added if token["special"]}
        self._hidden |= {i for i, name in enumerate(self._tokens) if BUILT_IN_TOKEN.fullmatch(name)}
        self._ids = {name: id_ for id_, name in enumerate(self._tokens)}
        self.unknown_id = self._ids.get(self.tokenizer["model"].get("unk_token") or "<unk>", -1)
        self._hidden.discard(self.unknown_id)
        first = next(filter(self.is_text, range(pieces)))
        self.text_ids = range(first, min([pieces, *(i for i in self._hidden if i > first)]))
        self._run, self._decoder = _compiled(self._reading_names_as_text())
        self._trailing_ids: list[int] = []
        if self.has_prompt:
            return
        bare, whole = self._encode("a"), self._run("a", add_special_tokens=True).ids
        self.leading_ids = tuple(whole[: whole.index(bare[0])])
        self._trailing_ids = whole[len(self.leading_ids) + len(bare) :]
        if not (self.leading_ids or self._trailing_ids):
            self.tokenizer["post_processor"] = None  # An export needs one that adds the EOS.

    def check(self, name: str) -> None:
        if (found := self._trailing_ids) and found != [self.eos_id]:
            raise UserError(
                f"{name} ends a text with the id {found[-1]}, not {self.eos_id}. Set "
                f"eos_id={found[-1]}, or use the model's own vocabulary."
            )
        if self._ids.get("<pad>", self.special.pad) != self.special.pad and not self.has_prompt:
            raise UserError(f"{name} has another pad. Set pad_id={self._ids['<pad>']}.")
        # bart-large-cnn has no row for its <mask>, which does no harm.
        needed = 1 + max(self.eos_id, *filter(self.is_text, range(len(self._tokens))))
        if needed > self.num_ids:
            raise self._too_few_rows(name, needed)
        if self.keeps_newlines and is_unigram(self.tokenizer) and not self.can_write("\n"):
            raise self._no_line_feed(name)

    def tokens(self) -> list[str]:
        spare = (f"<unused_{id_}>" for id_ in range(len(self._tokens), self.num_ids))
        return [*self._tokens[: self.num_ids], *spare]

    def is_text(self, id_: int) -> bool:
        return id_ < len(self._tokens) and id_ not in self._hidden

    def encode_following(self, text: str, max_len: int) -> list[int]:
        # In a byte-level vocabulary, a space is part of the word after it.
        return self.encode_bare(" " + text.strip(" "), max_len) if text.strip() else []

    def encode_part(self, text: str, max_len: int, follows_a_token: bool) -> list[int]:
        if follows_a_token and self._space_scheme == "first":
            return self.encode_continuing(text, max_len)
        return self.encode_bare(text, max_len)

    def encode_continuing(self, text: str, max_len: int) -> list[int]:
        return self.encode_bare(text, max_len, self._without_space if self._space_scheme else None)

    @functools.cached_property
    def _space_scheme(self) -> str:
        """Says where a space is put in front of a text: always, only first, or "" for nowhere."""
        if any(step["type"] == "Prepend" for step in steps(self.tokenizer, "normalizer")):
            return "always"
        schemes = (step.get("prepend_scheme") for step in steps(self.tokenizer, "pre_tokenizer"))
        return next((scheme for scheme in schemes if scheme in ("always", "first")), "")

    @functools.cached_property
    def _without_space(self) -> Callable[[str], list[int]]:
        tokenizer = self._reading_names_as_text()
        before = [step for step in steps(tokenizer, "normalizer") if step["type"] != "Prepend"]
        splits = [
            step | {"prepend_scheme": "never"} if step["type"] == "Metaspace" else step
            for step in steps(tokenizer, "pre_tokenizer")
        ]
        tokenizer["normalizer"] = {"type": "Sequence", "normalizers": before}
        tokenizer["pre_tokenizer"] = {"type": "Sequence", "pretokenizers": splits}
        run, _ = _compiled(tokenizer)
        return lambda text: list(run(text, add_special_tokens=False).ids)

    def _reserved_id(self, number: int) -> int | None:
        names = [pegasus_name(number), t5_name(number), *["<mask>"] * (number <= WORD_MASK)]
        found = (self._ids[name] for name in names if name in self._ids)
        return next((id_ for id_ in found if id_ < self._rows), None)

    def _encode(self, text: str) -> list[int]:
        return list(self._run(text, add_special_tokens=False).ids)

    def _decode(self, ids: list[int]) -> str:
        return self._decoder(ids)

    def _set_line_feeds(self) -> None:
        """Also takes out what an export of ours has put in."""
        tokenizer, piece = self.tokenizer, NEWLINE if is_unigram(self.tokenizer) else "\n"
        ours = ({"String": "\n"}, END_OF_TEXT)
        before = [s for s in steps(tokenizer, "normalizer") if s.get("pattern") not in ours]
        after = [s for s in steps(tokenizer, "decoder") if s != replace(NEWLINE, "\n")]
        if not self.keeps_newlines:
            before.insert(0, replace("\n", " "))
        elif piece == NEWLINE:
            before.insert(0, replace("\n", NEWLINE))
        if self.writes_newlines and piece == NEWLINE:
            after += [{"type": "Fuse"}] * ({"type": "Fuse"} not in after)
            after.append(replace(NEWLINE, "\n"))
        tokenizer["normalizer"] = {"type": "Sequence", "normalizers": before}
        tokenizer["decoder"] = {"type": "Sequence", "decoders": after}
        tokenizer.setdefault("added_tokens", [])

    def _add_tokens(self) -> None:
        tokenizer, names = self.tokenizer, self._tokens
        # Other vocabularies than unigram ones need no piece for a line feed.
        new = self._new_pieces(names if is_unigram(tokenizer) else [*names, NEWLINE])
        self.num_ids, size = self._rows, len(names)
        if not new:
            return
        names += [f"<unused_{id_}>" for id_ in range(size, self._rows)] + new
        self.num_ids = len(names)
        if not is_unigram(tokenizer):
            tokenizer["added_tokens"] += [
                added_token(id_, names[id_], special=names[id_] not in new)
                for id_ in range(size, len(names))
            ]
            return
        # As pieces, since the library would put a space after one of its `added_tokens`.
        pieces = tokenizer["model"]["vocab"]
        pieces += [[name, 0.0 if name in new else NEVER] for name in names[len(pieces) :]]
        normalizer = tokenizer["normalizer"]
        normalizer["normalizers"] = sparing(new, normalizer["normalizers"])

    def _spell_added_tokens_in_bytes(self) -> None:
        """Before its 1.0, the library's byte-level decoder takes an added token's ü for a byte."""
        tokenizer, decoders = self.tokenizer, steps(self.tokenizer, "decoder")
        if any(step["type"] == "ByteLevel" for step in decoders):
            added = self._tokens[len(tokenizer["model"]["vocab"]) :]
            spelling = [
                replace(
                    rf"\A{re.escape(token)}\z",
                    token.encode().decode("latin-1").translate(_BYTE_LETTERS),
                    "Regex",
                )
                for token in added
                if not token.isascii()
            ]
            others = [step for step in decoders if step not in spelling]
            tokenizer["decoder"]["decoders"] = [*spelling, *others]

    def _reading_names_as_text(self) -> Json:
        """Returns the tokenizer with only the built-in tokens special, and no piece for those."""
        model, special_ids = self.tokenizer["model"], {*self.special[:-1], self.unknown_id}
        if self.has_prompt:  # Any special token may mark a turn.
            special_ids = self._hidden | {self.unknown_id}

        def is_built_in(id_: int, name: str) -> bool:
            return id_ in special_ids or bool(BUILT_IN_TOKEN.fullmatch(name))

        added = [
            token | {"special": is_built_in(token["id"], token["content"])}
            for token in self.tokenizer["added_tokens"]
        ]
        if is_unigram(self.tokenizer):
            pieces = [
                [name, NEVER if is_built_in(id_, name) else score]
                for id_, (name, score) in enumerate(model["vocab"])
            ]
            model = model | {"vocab": pieces}
        return splitting_names(self.tokenizer | {"added_tokens": added, "model": model})


def _compiled(tokenizer: Json) -> tuple[Callable[..., Any], Callable[[list[int]], str]]:
    """Returns functions that encode and decode, with `tokenizers` before or after its 1.0."""
    library = environment.require_extra("tokenizers", "hub", "Reading a tokenizer.json")
    loaded = library.Tokenizer.from_str(json.dumps(tokenizer))
    if hasattr(loaded, "compile"):
        loaded = loaded.compile()
        encode = functools.partial(loaded.encode, encode_special_tokens=True)
    else:
        loaded.encode_special_tokens, encode = True, loaded.encode
    return encode, functools.partial(loaded.decode, skip_special_tokens=False)


def names_in(tokenizer: Mapping[str, Any]) -> list[str]:
    """Returns the name of each id."""
    pieces = tokenizer["model"]["vocab"]
    if is_unigram(tokenizer):
        names = {id_: name for id_, (name, _) in enumerate(pieces)}
    else:
        names = {id_: name for name, id_ in pieces.items()}
    names |= {token["id"]: token["content"] for token in tokenizer.get("added_tokens", ())}
    return [names.get(id_, f"<unused_{id_}>") for id_ in range(max(names) + 1)]


def is_unigram(tokenizer: Mapping[str, Any]) -> bool:
    return isinstance(tokenizer["model"]["vocab"], list)  # Old files name no type.


def keeps_newlines(tokenizer: Mapping[str, Any]) -> bool:
    if is_unigram(tokenizer):
        return replace("\n", NEWLINE) in steps(tokenizer, "normalizer")
    return replace("\n", " ") not in steps(tokenizer, "normalizer")


def steps(tokenizer: Mapping[str, Any], part: str) -> list[Json]:
    """Lists the steps of the normalizer, pre_tokenizer, post_processor or decoder."""
    whole = tokenizer.get(part)
    key = "processors" if part == "post_processor" else f"{part.replace('_', '')}s"
    return list(whole.get(key, [whole])) if whole else []


def splitting_names(tokenizer: Json) -> Json:
    """Splits a built-in token's name after its <, since an unknown < scores even below NEVER."""
    pattern = {"Regex": f"<(?={BUILT_IN_TOKEN.pattern.removeprefix('<')})"}
    split = {"type": "Split", "pattern": pattern, "behavior": "MergedWithPrevious", "invert": False}
    before = steps(tokenizer, "pre_tokenizer")
    if split in before or not is_unigram(tokenizer):
        return tokenizer
    return tokenizer | {"pre_tokenizer": {"type": "Sequence", "pretokenizers": [*before, split]}}


def sparing(tokens: list[str], normalizers: list[Json]) -> list[Json]:
    """Hides tokens such as ² from the normalizers, which would change them."""
    changed = [token for token in tokens if not unicodedata.is_normalized("NFKC", token)]
    # An export of ours has taken some marks for the tokens that its own run added.
    taken = {step.get("content") for step in normalizers}
    free = (mark for mark in map(chr, itertools.count(_PRIVATE_USE)) if mark not in taken)
    marks = dict(zip(sorted(changed, key=len)[::-1], free, strict=False))
    hide = [replace(token, mark) for token, mark in marks.items()]
    return [*hide, *normalizers, *(replace(mark, token) for token, mark in marks.items())]


def replace(old: str, new: str, kind: str = "String") -> Json:
    return {"type": "Replace", "pattern": {kind: old}, "content": new}


def added_token(id_: int, content: str, special: bool) -> Json:
    plain = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    return {"id": id_, "content": content, "special": special, **plain}
