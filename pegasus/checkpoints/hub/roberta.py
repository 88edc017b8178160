"""Presents the first layers of a published RoBERTa as the encoder of a BART, which they equal."""

from typing import NamedTuple, Self

import numpy as np

from pegasus.checkpoints.hub import CONFIG, open_repository, tokenizer, weights
from pegasus.errors import UserError
from pegasus.models.encoder_decoder import EMBEDDING
from pegasus.models.interface import our_activation
from pegasus.params.schema import Params
from pegasus.text.vocabulary import Vocabulary

# The layer that BERTScore's authors chose for the RoBERTa of each depth.
_BEST_LAYERS = {24: 17, 12: 10, 6: 5}
_MODULES = {
    "self_attention/q_proj": "attention.self.query",
    "self_attention/k_proj": "attention.self.key",
    "self_attention/v_proj": "attention.self.value",
    "self_attention/output_proj": "attention.output.dense",
    "self_attention/LayerNorm": "attention.output.LayerNorm",
    "ffn/dense": "intermediate.dense",
    "ffn/dense_1": "output.dense",
    "ffn/LayerNorm": "output.LayerNorm",
}


class Roberta(NamedTuple):
    params: Params
    vocabulary: Vocabulary
    weights: dict[str, np.ndarray]

    @classmethod
    def open(cls, location: str, layers: int) -> Self:
        """Reads so many layers. 0 means those that BERTScore uses."""
        repository = open_repository(location)
        config = repository.json(CONFIG)
        positions = config.get("position_embedding_type", "absolute")
        if (
            config.get("model_type") != "roberta"
            or positions != "absolute"
            or config.get("is_decoder")
        ):
            raise UserError(
                f"{location} is no RoBERTa. Name one such as hf:FacebookAI/roberta-base."
            )
        with repository.reading(CONFIG):
            depth, pad = config["num_hidden_layers"], config.get("pad_token_id", 1)
            if not 0 < (layers := layers or _BEST_LAYERS.get(depth, 0)) <= depth:
                raise UserError(
                    f"{location} has {depth} layers. Set bertscore_layer to one of them."
                )
            longest = config["max_position_embeddings"] - pad - 1  # Its positions follow the pad's.
            params = Params(
                model_name="bart",
                extra_biases=True,
                scale_embeddings=False,
                pad_id=pad,
                eos_id=config.get("eos_token_id", 2),
                learned_positions=longest,
                max_input_len=longest,
                vocab_convention="transformers",
                vocab_rows=config["vocab_size"],
                hidden_size=config["hidden_size"],
                filter_size=config["intermediate_size"],
                num_heads=config["num_attention_heads"],
                num_encoder_layers=layers,
                activation=our_activation(config["hidden_act"]),
                layer_norm_epsilon=config["layer_norm_eps"],
                precision="float32",
            )
        stored = {
            n.removeprefix("roberta."): t for n, t in weights.open_weights(repository).items()
        }

        def read(name: str) -> np.ndarray:
            if name not in stored:
                raise UserError(f"{location} lacks the weight {name}. Name a whole RoBERTa.")
            return stored[name].read()

        modules = {"encoder/LayerNorm": "embeddings.LayerNorm"}
        for n in range(layers):
            modules |= {
                f"encoder/layer_{n}/{a}": f"encoder.layer.{n}.{b}" for a, b in _MODULES.items()
            }
        tables = [
            read(f"embeddings.{k}_embeddings.weight") for k in ("word", "position", "token_type")
        ]
        # Every token is of the first type, so that one's row joins the positions.
        found = {EMBEDDING: tables[0], "encoder/positions": tables[1][pad + 1 :] + tables[2][0]}
        for ours, theirs in modules.items():
            weight, bias = ("gamma", "beta") if ours.endswith("LayerNorm") else ("kernel", "bias")
            found[f"{ours}/{weight}"] = np.ascontiguousarray(read(f"{theirs}.weight").T)
            found[f"{ours}/{bias}"] = read(f"{theirs}.bias")
        if not (vocabulary := tokenizer.open_vocabulary(repository, params)):
            raise UserError(f"{location} has no tokenizer. Copy its tokenizer.json there.")
        return cls(params, vocabulary, found)
