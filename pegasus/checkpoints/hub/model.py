"""Presents a model of transformers as a checkpoint of ours, with params that describe it."""

import contextlib
import logging
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from pegasus.checkpoints.hub import (
    ADAPTER_CONFIG,
    CONFIG,
    Repository,
    adapter,
    chat,
    generation,
    open_repository,
    tokenizer,
    weights,
)
from pegasus.errors import UserError
from pegasus.models import architectures
from pegasus.models.interface import StoredTensor, Unsupported, tensors_differ
from pegasus.params import overrides, resolver, saved
from pegasus.params.extensions import MODELS
from pegasus.params.fields import Value
from pegasus.params.schema import CHECKPOINT, INPUT_FORM, Params
from pegasus.text.vocabulary import Vocabulary

_log = logging.getLogger(__name__)

EXPORT_RECORD, EXPORT_VERSION = "export.json", 1
_LOGITS_BIAS = "final_logits_bias"
_NO_LIMIT = 10**6  # A tokenizer without one records a huge length.
# What transformers has no field for, or a coarser one, and an export's record therefore decides.
RECORDED = (
    *("layer_norm_epsilon", "vocab_convention"),
    *(name for name in INPUT_FORM if name != "chat_template"),
    *("max_input_len", "max_target_len", "bucket_decode_len", "task_id", "seed"),
)


def export_record(repository: Repository) -> dict[str, Any]:
    """Returns an empty record unless the files are an export of ours."""
    record = repository.json(EXPORT_RECORD)
    if record.get("export_version", 0) > EXPORT_VERSION:
        raise UserError(f"A newer release exported {repository.location}. Upgrade pegasus-trainer.")
    return record if "export_version" in record else {}


class HubModel:
    """A model of transformers. Its `params` give its architecture, input prefix and decoding."""

    def __init__(self, location: str) -> None:
        self._repository = repository = adapter.with_its_base(open_repository(location))
        with self._understood():
            self._model_name, self._config = self._read_config()
            self._converter = architectures.converters()[self._model_name]
            self._tensors = weights.open_weights(repository)
            self._complete_weights()
            self._tensors |= adapter.merged(repository, self._tensors, self._converter.TABLES)
            self.params = resolver.within_context(saved.restored(self._values(), CHECKPOINT))
            self.params.validate()
        self._names = self._converter.names(self.params)
        if missing := [name for name in self._names.values() if name not in self._tensors]:
            raise UserError(
                f"{self} lacks {len(missing)} of the weights that its {CONFIG} calls for, such as "
                f"{missing[0]}. Name a whole model."
            )
        used = {*self._names.values(), *self._converter.TABLES, _LOGITS_BIAS}
        # Such as a classifier's head. Older files of transformers' also hold the rotary angles.
        if self._is_prompted and (
            unused := [n for n in self._tensors.keys() - used if "rotary" not in n]
        ):
            raise UserError(
                f"{self} has the weight {min(unused)}, which its {CONFIG} does not call for. Name "
                "a model that writes text."
            )
        self.shapes = {name: self._shape(name) for name in self._names}

    def __str__(self) -> str:
        return self._repository.location

    @property
    def facts(self) -> dict[str, Any]:
        """Describes the model as a run's run.json would."""
        repository = self._repository
        source = {"location": str(self), "revision": repository.revision, "card": repository.card}
        return {"params": self.params.values(), "published": source}

    @property
    def is_on_the_hub(self) -> bool:
        """Tells whether transformers can download these very weights by name."""
        return bool(self._repository.revision) and ADAPTER_CONFIG not in self._repository.names

    def read(self, name: str) -> np.ndarray:
        value = self._tensors[self._names[name]].read()
        return np.ascontiguousarray(self._converted(name, value))

    def is_rescaled(self, name: str) -> bool:
        """Tells whether our values of a matrix are a multiple of those in the file."""
        return bool((self._converted(name, np.ones((3, 1))) != 1).any())

    def vocabulary(self, params: Params) -> Vocabulary | None:
        with self._understood():
            return tokenizer.open_vocabulary(self._repository, params)

    def log_unused_decoding(self) -> None:
        """Names the model's decoding settings that `params` lack. A new run takes none of them."""
        settings, task, eos_id = self._generation_settings(), self._task(), self.params.eos_id
        if ignored := generation.ignored(settings, eos_id):
            _log.warning("%s sets %s, which decoding here ignores.", self, ", ".join(ignored))
        # `generate` leaves the task's settings out too. Only transformers' pipeline applied them.
        if not task.keys() - {"prefix"}:
            return
        # An export of ours counts its lengths in new tokens, which would overrule the task's.
        others = {
            k: v for k, v in settings.items() if k.replace("new_tokens", "length") not in task
        }
        with self._understood():
            found, used = generation.to_params(others | task, eos_id), self.params.values()
        if suggested := {k: v for k, v in found.items() if k in generation.PARAMS and used[k] != v}:
            _log.info(
                "Of the task_specific_params of %s, only the prefix is used. To decode as they "
                "suggest, pass --param_overrides=%s.",
                self,
                overrides.join(suggested),
            )

    def _read_config(self) -> tuple[str, dict[str, Any]]:
        """Returns our model_name, and the config with its defaults."""
        made_as = export_record(self._repository).get("format", "huggingface")
        if made_as not in ("huggingface", "peft"):
            raise UserError(
                f"{self} is a {made_as} export. Only a huggingface or peft one can be imported."
                + " To run it, leave hf: out." * made_as.startswith("ctranslate2")
            )
        self._repository.fetch(CONFIG)
        config = self._repository.json(CONFIG)
        kind, converters = config.get("model_type"), architectures.converters()
        if not (name := next((n for n, each in converters.items() if kind in each.DEFAULTS), "")):
            raise Unsupported(f"the architecture {kind!r:.40}")
        if "quantization_config" in config:
            raise Unsupported("quantized weights")
        return name, converters[name].DEFAULTS[str(kind)] | config

    def _complete_weights(self) -> None:
        """Adds those that transformers leaves out of a file, since it can make them itself."""
        tables = self._converter.TABLES
        present = [name for name in tables if name in self._tensors]
        if not present:
            raise UserError(f"{self} has no {tables[0]}. Name a whole model.")
        embedding = self._tensors.setdefault(tables[0], self._tensors[present[0]])
        if any(tensors_differ(self._tensors, name, tables[0]) for name in tables[1:-1]):
            raise Unsupported("different embeddings in its encoder and decoder")
        if self._config.get("tie_word_embeddings") is not False:
            self._tensors.setdefault(tables[-1], embedding)
        zeros = np.zeros((1, embedding.shape[0]), np.float32)
        self._tensors.setdefault(_LOGITS_BIAS, StoredTensor(zeros.shape, lambda: zeros))

    def _values(self) -> dict[str, Value]:
        config, repository = self._config, self._repository
        limits = [
            repository.json(tokenizer.SETTINGS_FILE).get("model_max_length"),
            config.get("max_position_embeddings"),
        ]
        recorded = export_record(self._repository).get("params", {})
        settings = self._generation_settings()
        # With a file of its own for them, `generate` forces nothing that only the config names.
        given = {name: value for name, value in settings.items() if value is not None}
        ids = generation.special_ids(config | {"forced_bos_token_id": None} | given)
        prefix = self._task().get("prefix") or config.get("prefix") or ""
        if self._is_prompted:
            ids |= chat.prompt_params(repository, config | given, ids)
            prefix = (prefix or chat.DEFAULT_PREFIX).strip()
        return {
            **ids,
            **self._decoding(settings, recorded, ids["eos_id"]),
            "rouge_sentence_end": "punctuation",
            "precision": "float32",  # As in transformers.
            "max_input_len": min(
                (int(n) for n in limits if n and n < _NO_LIMIT), default=Params.max_input_len
            ),
            "input_prefix": prefix.strip(" "),
            "model_name": self._model_name,
            **self._converter.architecture(config, self._tensors),
            **{name: recorded[name] for name in RECORDED if name in recorded},
            "encoder_type": tokenizer.encoder_type(repository, recorded),
        }

    @property
    def _is_prompted(self) -> bool:
        return bool(MODELS.built_in()[self._model_name].function.is_prompted)

    def _generation_settings(self) -> dict[str, Any]:
        settings = self._repository.json(generation.FILE) or self._config
        return chat.with_room_for_a_summary(settings) if self._is_prompted else settings

    def _task(self) -> dict[str, Any]:
        return dict((self._config.get("task_specific_params") or {}).get("summarization", {}))

    def _decoding(
        self, settings: Mapping[str, Any], recorded: dict[str, Value], eos_id: Any
    ) -> dict[str, Value]:
        theirs = generation.to_params(settings, eos_id)
        ours = {name: recorded[name] for name in generation.PARAMS if name in recorded}
        # The record says more, but holds only until someone edits transformers' own file.
        written = generation.to_settings(saved.restored(ours), eos_id)
        return ours if ours and generation.to_params(written, eos_id) == theirs else theirs

    def _shape(self, name: str) -> tuple[int, ...]:
        stand_in = np.broadcast_to(np.float32(0), self._tensors[self._names[name]].shape)
        return self._converted(name, stand_in).shape

    def _converted(self, name: str, value: np.ndarray) -> np.ndarray:
        value = value.T if name.endswith("/kernel") else value
        return self._converter.imported(name, value, self.params, self._config)

    @contextlib.contextmanager
    def _understood(self, name: str = CONFIG) -> Iterator[None]:
        try:
            with self._repository.reading(name):
                yield
        except Unsupported as what:
            raise UserError(
                f"{self} has {what}, which is not supported. Name a BART, PEGASUS, PEGASUS-X, "
                "T5, mT5, T5Gemma, Llama, Qwen2 or Qwen3 model."
            ) from None
        except UserError as error:
            if str(self) in str(error):
                raise
            raise UserError(f"{self}: {error}") from error
