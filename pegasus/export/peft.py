"""A LoRA adapter as PEFT saves it. A base that is not on the hub goes with it."""

import dataclasses
import logging
import pathlib

import numpy as np

from pegasus import files
from pegasus.backend.checkpoints import AVERAGE
from pegasus.checkpoints import store
from pegasus.checkpoints.hub import ADAPTER_CONFIG, adapter, name_in
from pegasus.checkpoints.hub.weights import ADAPTER_SAFETENSORS
from pegasus.checkpoints.trained import TrainedModel
from pegasus.errors import UserError
from pegasus.export import consumers, huggingface
from pegasus.models import architectures
from pegasus.models.trainable import NEW_ROWS, lora_names
from pegasus.params.schema import Params
from pegasus.text.vocabulary import Vocabulary

_log = logging.getLogger(__name__)

_NO_ADAPTER = "The format peft is for a run that has lora_rank above 0. Use huggingface."


def check(params: Params, vocabulary: Vocabulary) -> None:
    if not params.lora_rank:
        raise UserError(_NO_ADAPTER)
    consumers.check(params, vocabulary)


def write(trained: TrainedModel, directory: pathlib.Path, name: str) -> None:
    bundle = store.Bundle(trained.place) if isinstance(trained.place, files.Path) else None
    if not (bundle and store.LORA_SCALE in bundle.shapes):
        raise UserError(_NO_ADAPTER)
    converter = architectures.converters()[trained.params.model_name]
    suffix, tensors, modules, rank = AVERAGE * trained.averaged, {}, [], 0
    for kernel, theirs in (names := converter.names(trained.params)).items():
        if (pair := lora_names(kernel))[0] in bundle.shapes:
            modules.append(converter.MODULE_PREFIX + theirs.removesuffix(".weight"))
            rank = bundle.shapes[pair[0]][1]
            for ours, ending in zip(pair, adapter.ENDINGS, strict=True):
                value = np.ascontiguousarray(bundle.read(ours + suffix).T)
                tensors[adapter.NAME_PREFIX + modules[-1] + ending] = value
    grown = {n: np.asarray(trained.weights[n]) for n in names if n + NEW_ROWS in bundle.shapes}

    facts, saved_whole = trained.run.facts(), []
    base: dict[str, str | None] = {"base_model_name_or_path": None}
    if facts.get("base_is_published"):
        location, revision = (facts["published"][key] for key in ("location", "revision"))
        base = {"base_model_name_or_path": name_in(location)}
        base["revision"] = revision
        huggingface.write_text_settings(trained, directory)
        # PEFT resizes the base to fit the tokenizer, and transformers then ties even an untied
        # output layer. So the new rows alone would not do, and that layer needs its own module.
        for ours, table in grown.items():
            is_head = names[ours] == converter.TABLES[-1]
            tensors[adapter.NAME_PREFIX + converter.MODULE_PREFIX * (not is_head) + names[ours]] = (
                table
            )
            saved_whole += ["lm_head"] * is_head
    else:
        _log.info("The adapter's base model is not on the hub, so the export holds that too.")
        weights = {name: bundle.read(name) for name in trained.weights} | grown
        huggingface.write(dataclasses.replace(trained, weights=weights), directory, name)
    huggingface.save_tensors(tensors, directory / ADAPTER_SAFETENSORS)
    # transformers would take the prefix from the base's config.json.
    prefix = consumers.prefix(trained.params, trained.vocabulary)
    consumers.write_json(directory / "summarize.json", {"prefix": prefix})
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM" if trained.params.is_decoder_only else "SEQ_2_SEQ_LM",
        "inference_mode": True,
        "r": rank,
        "lora_alpha": float(bundle.read(store.LORA_SCALE)) * rank,
        "target_modules": modules,
        "modules_to_save": saved_whole or None,
    }
    consumers.write_json(directory / ADAPTER_CONFIG, base | config)
