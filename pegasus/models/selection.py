"""Builds the model that `model_name` names."""

import contextlib

from pegasus.models.interface import Model
from pegasus.models.t5 import T5
from pegasus.models.transformer import Transformer
from pegasus.params import extensions
from pegasus.params.schema import Params

extensions.MODELS.register("transformer", built_in=True)(Transformer.from_params)
extensions.MODELS.register("t5", built_in=True)(T5.from_params)


def build_model(params: Params, num_ids: int) -> Model:
    build = extensions.MODELS.find(params.model_name).given(params.values())
    with failures_blamed(params):
        model: Model = build(params, num_ids)
        model.weight_specs()
    return model


def failures_blamed(params: Params) -> contextlib.AbstractContextManager[None]:
    if extensions.MODELS.is_a_users(params.model_name):
        return extensions.blamed(f'The model "{params.model_name}"')
    return contextlib.nullcontext()
