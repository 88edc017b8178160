"""Presents a model of transformers as a checkpoint of ours, with params that describe it."""

import contextlib
import logging
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from pegasus.checkpoints.hub import CONFIG, open_repository, tokenizer_json, weights
from pegasus.errors import UserError
from pegasus.models import architectures
from pegasus.models.interface import Converter, Unsupported, tensors_differ
from pegasus.params import overrides, saved
from pegasus.params.fields import Value
from pegasus.params.schema import INPUT_FORM, Params
from pegasus.text.vocabulary import Vocabulary

_log = logging.getLogger(__name__)

EXPORT_RECORD, EXPORT_VERSION = "export.json", 1
# A file may hold the embedding under any of these, the first of which we use.
_EMBEDDINGS = (
    "shared.weight",
    "encoder.embed_tokens.weight",
    "decoder.embed_tokens.weight",
    "lm_head.weight",
)
_NO_LIMIT = 10**6  # A tokenizer without one records a huge length.
# What transformers has no field for, or a coarser one, and an export's record therefore decides.
RECORDED = (
    *("layer_norm_epsilon", "vocab_convention", *INPUT_FORM),
    *("max_input_len", "max_target_len", "bucket_decode_len", "task_id", "seed"),
)


class HubModel:
    """A model of transformers. Its `params` give its architecture, input prefix and decoding."""

    def __init__(self, location: str) -> None:
        self._repository = repository = open_repository(location)
        self._config, self._tokenizer = (
            repository.json(CONFIG),
            repository.json(tokenizer_json.FILE),
        )
        with self._understood():
            self._converter = self._find_converter()
            self._tensors = weights.open_weights(repository)
            self._share_embeddings()
            self.params = saved.restored(self._values())
            self.params.validate()
        self._names = self._converter.names(self.params)
        if missing := [name for name in self._names.values() if name not in self._tensors]:
            raise UserError(
                f"{self} lacks {len(missing)} of the weights that its {CONFIG} calls for, such as "
                f"{missing[0]}. Name a whole encoder-decoder."
            )
        self.shapes = {name: self._shape(name) for name in self._names}

    def __str__(self) -> str:
        return self._repository.location

    @property
    def facts(self) -> dict[str, Any]:
        """Describes the model as a run's run.json would."""
        source = {"location": str(self), "revision": self._repository.revision}
        return {"params": self.params.values(), "published": source}

    def read(self, name: str) -> np.ndarray:
        value = self._tensors[self._names[name]].read()
        value = value.T if name.endswith("/kernel") else value
        return np.ascontiguousarray(
            self._converter.imported(name, value, self.params, self._config)
        )

    def vocabulary(self, params: Params) -> Vocabulary | None:
        if tokenizer_json.SENTENCEPIECE_FILE in self._repository.names:
            model = self._repository.read(tokenizer_json.SENTENCEPIECE_FILE)
        elif self._tokenizer:
            with self._understood(tokenizer_json.FILE):
                model = tokenizer_json.to_sentencepiece(self._tokenizer, params.vocab_convention)
        else:
            return None
        vocabulary = Vocabulary.parse(model, params, f"The vocabulary of {self}")
        with self._understood(tokenizer_json.FILE):
            foreign = tokenizer_json.foreign_tokens(self._tokenizer, vocabulary)
        if foreign:
            _log.warning(
                f"{self} has {len(foreign)} added tokens, such as {foreign[0]!r:.40}. Here they "
                "are read as plain text, and left out of summaries."
            )
        return vocabulary

    def _find_converter(self) -> Converter:
        if (made_as := self._record().get("format", "huggingface")) != "huggingface":
            raise UserError(
                f"{self} is a {made_as} export. Only a huggingface one can be imported."
            )
        self._repository.fetch(CONFIG)
        kind = self._config.get("model_type")
        if kind not in architectures.CONVERTERS_BY_MODEL_TYPE:
            raise Unsupported(f"the architecture {kind!r:.40}")
        for name, id_ in SPECIAL_IDS.items():
            if self._config.get(name) not in (id_, [id_], None):
                raise Unsupported(f"{name}={self._config[name]!r:.40}")
        if "quantization_config" in self._config:
            raise Unsupported("quantized weights")
        return architectures.CONVERTERS_BY_MODEL_TYPE[kind]

    def _share_embeddings(self) -> None:
        present = [name for name in _EMBEDDINGS if name in self._tensors]
        if not present:
            raise UserError(f"{self} has no {_EMBEDDINGS[0]}. Name a whole encoder-decoder.")
        embedding = self._tensors.setdefault(_EMBEDDINGS[0], self._tensors[present[0]])
        if any(tensors_differ(self._tensors, name, _EMBEDDINGS[0]) for name in _EMBEDDINGS[1:3]):
            raise Unsupported("different embeddings in its encoder and decoder")
        if self._config.get("tie_word_embeddings") is not False:
            self._tensors.setdefault(_EMBEDDINGS[-1], embedding)

    def _values(self) -> dict[str, Value]:
        config, repository = self._config, self._repository
        limits = [
            repository.json(tokenizer_json.SETTINGS_FILE).get("model_max_length"),
            config.get("max_position_embeddings"),
        ]
        task = (config.get("task_specific_params") or {}).get("summarization", {})
        newlines = tokenizer_json.keeps_newlines(self._tokenizer)
        recorded = self._record().get("params", {})
        decoding = self._decoding(recorded)
        self._tell_of_the_task(task, decoding)
        return {
            **decoding,
            "rouge_sentence_end": "punctuation",
            "max_input_len": min(
                (int(n) for n in limits if n and n < _NO_LIMIT), default=Params.max_input_len
            ),
            "input_prefix": (task.get("prefix") or config.get("prefix") or "").strip(" "),
            "encoder_type": "sentencepiece_newline" if newlines else "sentencepiece",
            "model_name": self._converter.MODEL_NAME,
            **self._converter.architecture(config, self._tensors),
            **{name: recorded[name] for name in RECORDED if name in recorded},
        }

    def _tell_of_the_task(self, task: Mapping[str, Any], used: Mapping[str, Value]) -> None:
        """`generate` leaves these settings out too. Only transformers' pipeline applied them."""
        if not task.keys() - {"prefix"}:
            return
        suggested = _generation_params(task)
        del suggested["max_target_len"]
        if "max_length" not in task and "max_new_tokens" not in task:
            del suggested["max_decode_len"]
        if any(used.get(name) != value for name, value in suggested.items()):
            _log.info(
                "Of the task_specific_params of %s, only the prefix is used. To decode as they "
                "suggest, pass --param_overrides=%s.",
                self,
                overrides.join(suggested),
            )

    def _decoding(self, recorded: dict[str, Value]) -> dict[str, Value]:
        settings = self._repository.json(GENERATION_FILE) or self._config
        if ignored := _ignored_settings(settings):
            _log.warning("%s sets %s, which decoding here ignores.", self, ", ".join(ignored))
        ours = {name: recorded[name] for name in GENERATION_PARAMS if name in recorded}
        # The record says more, but holds only until someone edits transformers' own file.
        if ours and generation_config(saved.restored(ours)).items() <= settings.items():
            return ours
        return _generation_params(settings)

    def _record(self) -> dict[str, Any]:
        record = self._repository.json(EXPORT_RECORD)
        if record.get("export_version", 0) > EXPORT_VERSION:
            raise UserError(f"A newer release exported {self}. Upgrade pegasus-trainer.")
        return record if "export_version" in record else {}

    def _shape(self, name: str) -> tuple[int, ...]:
        shape = self._tensors[self._names[name]].shape
        return shape[::-1] if name.endswith("/kernel") else shape[-1:] if "/bias" in name else shape

    @contextlib.contextmanager
    def _understood(self, name: str = CONFIG) -> Iterator[None]:
        try:
            with self._repository.reading(name):
                yield
        except Unsupported as what:
            raise UserError(
                f"{self} has {what}, which is not supported. Name a PEGASUS, T5 or FLAN-T5 model."
            ) from None
        except UserError as error:
            if str(self) in str(error):
                raise
            raise UserError(f"{self}: {error}") from error


GENERATION_FILE = "generation_config.json"
SPECIAL_IDS = {"pad_token_id": 0, "eos_token_id": 1, "decoder_start_token_id": 0}
GENERATION_PARAMS = (
    *("max_decode_len", "min_decode_len", "no_repeat_ngram_size", "temperature", "top_k", "top_p"),
    *("beam_size", "beam_start", "beam_alpha", "beam_min", "beam_max", "unfinished_beams_compete"),
)
# The settings that we have no param for, each with the value at which it does nothing.
_UNSUPPORTED = {
    "repetition_penalty": 1,
    "encoder_repetition_penalty": 1,
    "encoder_no_repeat_ngram_size": 0,
    "num_beam_groups": 1,
    "typical_p": 1,
    **dict.fromkeys(["bad_words_ids", "suppress_tokens", "begin_suppress_tokens"], None),
    **dict.fromkeys(["forced_bos_token_id", "sequence_bias", "min_p"], None),
}


def _ignored_settings(settings: Mapping[str, Any]) -> list[str]:
    return [name for name, idle in _UNSUPPORTED.items() if settings.get(name) not in (None, idle)]


def _generation_params(settings: Mapping[str, Any]) -> dict[str, Value]:
    given = {name: value for name, value in settings.items() if value is not None}
    values: dict[str, Value] = {
        "beam_size": given.get("num_beams", 1),
        "beam_start": 0,  # This makes our length penalty equal theirs.
        "unfinished_beams_compete": True,
        "beam_alpha": given.get("length_penalty", 1.0),
        "no_repeat_ngram_size": given.get("no_repeat_ngram_size", 0),
    }
    # Their lengths count the id that the decoder starts from, and an EOS that is forced.
    most = given.get("max_new_tokens", given.get("max_length", 1) - 1)
    most = max(most - ("forced_eos_token_id" in given), 0) or Params.max_decode_len
    least = given.get("min_new_tokens", max(given.get("min_length", 0) - 1, 0))
    values |= {"max_target_len": most, "max_decode_len": most, "min_decode_len": min(least, most)}
    if given.get("do_sample"):
        top_p = given.get("top_p", 1.0) % 1
        values |= {"temperature": given.get("temperature", 1.0), "top_p": top_p}
        values["top_k"] = 0 if top_p else given.get("top_k", 50)
    return values


def generation_config(params: Params) -> dict[str, Any]:
    settings: dict[str, Any] = SPECIAL_IDS | {
        "max_new_tokens": params.max_decode_len,
        "min_new_tokens": params.min_decode_len,
        "no_repeat_ngram_size": params.no_repeat_ngram_size,
        "num_beams": params.beam_size,
    }
    if params.beam_size > 1:
        # "never" goes on until no live beam can win, as our search does.
        settings |= {"length_penalty": params.beam_alpha, "early_stopping": "never"}
    if params.temperature:
        settings |= {"do_sample": True, "temperature": params.temperature, "top_k": params.top_k}
        settings["top_p"] = params.top_p or 1.0
    return settings
