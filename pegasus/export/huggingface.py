"""A directory as transformers' save_pretrained writes it."""

import errno
import logging
import pathlib
import re

import numpy as np
import safetensors.numpy

from pegasus.checkpoints.trained import TrainedModel
from pegasus.export import consumers
from pegasus.hub import generation, pegasus_port, ports, tokenizer_json
from pegasus.hub.repository import CONFIG
from pegasus.hub.weight_files import SAFETENSORS

_log = logging.getLogger(__name__)

check = consumers.check


def write(trained: TrainedModel, directory: pathlib.Path, name: str) -> None:
    params, vocabulary = trained.params, trained.vocabulary
    port = ports.BY_MODEL_NAME[params.model_name]
    consumers.warn_of_the_search(params)
    if port is pegasus_port and params.layer_norm_epsilon > pegasus_port.EPSILON:
        _log.warning("transformers will use layer_norm_epsilon=%g.", pegasus_port.EPSILON)

    def theirs(name: str) -> np.ndarray:
        value = np.asarray(trained.weights[name])
        return np.ascontiguousarray(value.T) if name.endswith("/kernel") else value

    tensors = port.exported(params, {new: theirs(old) for old, new in port.names(params).items()})
    try:
        safetensors.numpy.save_file(tensors, directory / SAFETENSORS, {"format": "pt"})
    except safetensors.SafetensorError as error:
        number = re.search(r"os error (\d+)", str(error))
        raise OSError(int(number[1]) if number else errno.EIO, str(error)) from error

    config = port.config(params, vocabulary.num_ids) | generation.IDS
    task = {"summarization": {"prefix": consumers.prefix(params, vocabulary)}}
    config |= {"model_type": port.MODEL_TYPE, "is_encoder_decoder": True}
    consumers.write_json(directory / CONFIG, config | {"task_specific_params": task})
    consumers.write_json(directory / generation.FILE, generation.from_params(params))
    consumers.write_tokenizer(params, vocabulary, directory)
    names = tokenizer_json.tokens(vocabulary)
    settings = {
        # The architecture's own class would rebuild the tokenizer, and lose the line feeds.
        "tokenizer_class": "PreTrainedTokenizerFast",
        "model_input_names": ["input_ids", "attention_mask"],
        "model_max_length": params.max_input_len,
        "pad_token": names[vocabulary.pad_id],
        "eos_token": names[vocabulary.eos_id],
        "unk_token": names[vocabulary.unknown_id],
        "split_special_tokens": vocabulary.follows_the_original,
        "clean_up_tokenization_spaces": False,
    }
    consumers.write_json(directory / tokenizer_json.SETTINGS_FILE, settings)
