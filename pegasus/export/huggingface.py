"""A directory as transformers' save_pretrained writes it."""

import errno
import logging
import pathlib
import re

import numpy as np
import safetensors.numpy

from pegasus.checkpoints.hub import CONFIG, generation, tokenizer
from pegasus.checkpoints.hub.weights import SAFETENSORS
from pegasus.checkpoints.trained import TrainedModel
from pegasus.export import consumers
from pegasus.models import architectures
from pegasus.params import overrides
from pegasus.params.schema import Params
from pegasus.text.vocabulary import Vocabulary

_log = logging.getLogger(__name__)


def check(params: Params, vocabulary: Vocabulary) -> None:
    consumers.check(params, vocabulary)
    architectures.converters()[params.model_name].config(params, vocabulary.num_ids)


def write(trained: TrainedModel, directory: pathlib.Path, name: str) -> None:
    params, vocabulary = trained.params, trained.vocabulary
    converter = architectures.converters()[params.model_name]

    def theirs(name: str) -> np.ndarray:
        value = np.asarray(trained.weights[name])
        return np.ascontiguousarray(value.T) if name.endswith("/kernel") else value

    tensors = converter.exported(
        params, {new: theirs(old) for old, new in converter.names(params).items()}
    )
    save_tensors(tensors, directory / SAFETENSORS)
    ids = generation.special_settings(params)
    task = {"summarization": {"prefix": consumers.prefix(params, vocabulary)}}
    config = converter.config(params, vocabulary.num_ids) | ids
    config.pop("forced_bos_token_id", None)  # transformers would refuse to save it there.
    config |= {"is_encoder_decoder": not params.is_decoder_only, "task_specific_params": task}
    consumers.write_json(directory / CONFIG, config)
    write_text_settings(trained, directory)


def save_tensors(tensors: dict[str, np.ndarray], path: pathlib.Path) -> None:
    try:
        safetensors.numpy.save_file(tensors, path, {"format": "pt"})
    except safetensors.SafetensorError as error:
        number = re.search(r"os error (\d+)", str(error))
        raise OSError(int(number[1]) if number else errno.EIO, str(error)) from error


def write_text_settings(trained: TrainedModel, directory: pathlib.Path) -> None:
    """Writes the tokenizer and the settings of `generate`."""
    params, vocabulary = trained.params, trained.vocabulary
    _say_if_the_search_differs(params)
    ids = generation.special_settings(params)
    decoding = generation.to_settings(params, vocabulary.eos_id)
    consumers.write_json(directory / generation.FILE, ids | decoding)
    names_are_text = consumers.write_tokenizer(params, vocabulary, directory)
    names = vocabulary.tokens()
    settings = {
        # The architecture's own class would rebuild the tokenizer, and lose the line feeds.
        "tokenizer_class": "PreTrainedTokenizerFast",
        "model_input_names": ["input_ids", "attention_mask"],
        "model_max_length": params.max_input_len,
        "pad_token": names[vocabulary.special.pad],
        "eos_token": names[vocabulary.eos_id],
        "unk_token": names[vocabulary.unknown_id] if vocabulary.unknown_id >= 0 else None,
        "split_special_tokens": names_are_text,
        "clean_up_tokenization_spaces": False,
    }
    if vocabulary.has_prompt:
        settings["bos_token"] = names[params.start_id]
    if params.is_decoder_only:  # `generate` goes on from the end of each row.
        settings["padding_side"] = "left"
    consumers.write_json(directory / tokenizer.SETTINGS_FILE, settings)


def _say_if_the_search_differs(params: Params) -> None:
    theirs = {k: v for k, v in generation.SEARCH.items() if getattr(params, k) != v}
    if theirs and params.beam_size > 1:
        _log.info(
            "transformers has another beam search than this model, so some summaries will differ. "
            "To score the export's own, run `pegasus evaluate` with --param_overrides=%s.",
            overrides.join(theirs),
        )
