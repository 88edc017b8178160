"""Reads what is needed to run a CTranslate2 export of ours: its params and its vocabulary."""

import dataclasses
import functools
import hashlib
import json
import pathlib
from typing import Self

from pegasus import files
from pegasus.checkpoints.hub import CONFIG, Repository, tokenizer
from pegasus.checkpoints.hub.model import EXPORT_RECORD, export_record
from pegasus.checkpoints.trained import OpenModel
from pegasus.errors import UserError
from pegasus.params import overrides, resolver, saved
from pegasus.params.schema import CHECKPOINT, Params
from pegasus.text.vocabulary import Vocabulary, load_vocabulary

WEIGHTS = "model.bin"
_PRECISIONS = {"ctranslate2": "float32", "ctranslate2_int8": "int8"}
# What CTranslate2 has no setting for, by the value that is nearest to what it does.
_AS_IT_RUNS = {
    "beam_start": 0,
    "beam_min": 0,
    "beam_max": -1,
    "beam_early_stopping": "always",
    "unfinished_beams_compete": True,
    "search_rules": "transformers",
    "attention": "plain",
}
_WITHOUT_SAMPLING = {"top_k": 0, "top_p": 0}


def is_export(location: str) -> bool:
    return all((files.user_path(location) / name).exists() for name in (EXPORT_RECORD, WEIGHTS))


class CTranslate2Export:
    def __init__(self, location: str) -> None:
        self.repository = repository = Repository(location, files.user_path(location))
        record = export_record(repository)
        is_decoder_only = record.get("params", {}).get("num_encoder_layers") == 0
        self._tokens_file = "vocabulary.json" if is_decoder_only else "shared_vocabulary.json"
        for name in {CONFIG, self._tokens_file, tokenizer.FILE} - repository.names:
            raise UserError(f"{location} has no {name}. Copy the whole export.")
        with repository.reading(self._tokens_file):
            self.tokens: list[str] = json.loads(repository.read(self._tokens_file))
        with repository.reading(EXPORT_RECORD):
            self.precision, self.step = _PRECISIONS[record["format"]], int(record["step"])
            self.averaged = record["weights"] == "averaged"
            values = record["params"] | {"rouge_sentence_end": "punctuation"}
            if values.get("add_tokens"):  # Its tokenizer.json has them already.
                values |= {"add_tokens": "", "vocab_rows": len(self.tokens)}
                if tokenizer.keeps_newlines(repository):
                    values["encoder_type"] = "sentencepiece_newline"
            self.params = saved.restored(values, CHECKPOINT)

    def __str__(self) -> str:
        return self.repository.location

    def open(self, params: Params, averaged: bool | None) -> "ExportedModel":
        if averaged not in (None, self.averaged):
            raise UserError(f"{self} has only one set of weights. Leave --averaged out.")
        params = self.as_it_runs(resolver.with_published(params, self.params.values(), str(self)))
        vocabulary = tokenizer.open_vocabulary(self.repository, params)
        assert vocabulary
        if vocabulary.num_ids != len(self.tokens):
            raise UserError(f"{self} cannot take more tokens. Remove add_tokens.")
        if "vocab_filename" in params.assigned and params.vocab_filename:
            named = load_vocabulary(files.user_path(params.vocab_filename), params).pieces()
            if named != vocabulary.pieces()[: len(named)]:
                raise UserError(f"{self} has another vocabulary. Remove vocab_filename.")
        return ExportedModel(params, vocabulary, self.averaged, self, self.step)

    def as_it_runs(self, params: Params) -> Params:
        """Returns params that say what CTranslate2 does, and refuses a wish for anything else."""
        facts = _AS_IT_RUNS | ({} if params.temperature else _WITHOUT_SAMPLING)
        for name, fact in (facts | {"precision": self.precision}).items():
            value, harmless = getattr(params, name), (fact, getattr(self.params, name), "auto")
            if name in params.assigned and value not in harmless:
                other = "set a temperature" if name in _WITHOUT_SAMPLING else "name the run"
                raise UserError(
                    f"{name}={overrides.spell(value)} would do nothing, since CTranslate2 runs "
                    f"{self}. Remove it, or {other}."
                )
        return params.replace(**_AS_IT_RUNS)

    @functools.cached_property
    def directory(self) -> pathlib.Path:
        """A local one, with what CTranslate2 reads."""
        paths = [self.repository.fetch(name) for name in (WEIGHTS, CONFIG, self._tokens_file)]
        return paths[0].parent


@dataclasses.dataclass(frozen=True)
class ExportedModel(OpenModel):
    params: Params
    vocabulary: Vocabulary
    averaged: bool
    place: CTranslate2Export
    step: int

    def with_params(self, params: Params) -> Self:
        params.validate()
        return dataclasses.replace(self, params=self.place.as_it_runs(params))

    def checksum(self) -> int:
        with (self.place.directory / WEIGHTS).open("rb") as file:
            return int.from_bytes(hashlib.file_digest(file, "sha256").digest())
