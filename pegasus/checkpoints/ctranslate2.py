"""Reads what is needed to run a CTranslate2 export of ours: its params and its vocabulary."""

import contextlib
import hashlib
import json

from pegasus import files
from pegasus.checkpoints.hub import CONFIG, Repository, tokenizer
from pegasus.checkpoints.hub.model import EXPORT_RECORD, export_record
from pegasus.errors import UserError
from pegasus.params import saved
from pegasus.params.schema import Params
from pegasus.text.vocabulary import Vocabulary

WEIGHTS, _TOKENS = "model.bin", "shared_vocabulary.json"
_PRECISIONS = {"ctranslate2": "float32", "ctranslate2_int8": "int8"}


def is_export(location: str) -> bool:
    with contextlib.suppress(OSError):  # Looking for a checkpoint there explains it.
        return all((files.user_path(location) / n).exists() for n in (EXPORT_RECORD, WEIGHTS))
    return False


class CTranslate2Export:
    def __init__(self, location: str) -> None:
        self.repository = repository = Repository(location, files.user_path(location))
        record = export_record(repository)
        for name in {CONFIG, _TOKENS, tokenizer.FILE} - repository.names:
            raise UserError(f"{location} has no {name}. Copy the whole export.")
        with repository.reading(_TOKENS):
            self.tokens: list[str] = json.loads(repository.read(_TOKENS))
        with repository.reading(EXPORT_RECORD):
            self.precision, self.step = _PRECISIONS[record["format"]], int(record["step"])
            self.averaged = record["weights"] == "averaged"
            values = record["params"] | {"rouge_sentence_end": "punctuation"}
            if values.get("add_tokens"):  # Its tokenizer.json has them already.
                values |= {"add_tokens": "", "vocab_rows": len(self.tokens)}
                if tokenizer.keeps_newlines(repository):
                    values["encoder_type"] = "sentencepiece_newline"
            self.params = saved.restored(values)

    def __str__(self) -> str:
        return self.repository.location

    def open(self, params: Params, averaged: bool | None) -> tuple[Params, Vocabulary]:
        """Returns the params with the export's architecture, and its vocabulary."""
        if averaged not in (None, self.averaged):
            raise UserError(f"{self} has only one set of weights. Leave --averaged out.")
        if params.vocab_filename and "vocab_filename" in params.assigned:
            raise UserError(f"{self} has its own vocabulary. Remove vocab_filename.")
        params = saved.adopted(params, self.params.values(), str(self))
        vocabulary = tokenizer.open_vocabulary(self.repository, params)
        assert vocabulary
        return params, vocabulary

    def directory(self) -> str:
        """Returns a local directory with what CTranslate2 reads."""
        paths = [self.repository.fetch(name) for name in (WEIGHTS, CONFIG, _TOKENS)]
        return str(paths[0].parent)

    def checksum(self) -> int:
        with self.repository.fetch(WEIGHTS).open("rb") as file:
            return int.from_bytes(hashlib.file_digest(file, "sha256").digest())
