"""Lists the built-in architectures, and builds the model that `model_name` names."""

import contextlib
import dataclasses
import logging

from pegasus.backend import ops
from pegasus.backend.device import Device
from pegasus.backend.engines import check_tpu_params
from pegasus.backend.ops import Spec
from pegasus.errors import UserError
from pegasus.models.bart import Bart
from pegasus.models.bart import convert as bart_convert
from pegasus.models.encoder_decoder import EncoderDecoder
from pegasus.models.interface import Converter, Model, weight_signature
from pegasus.models.pegasus import Transformer
from pegasus.models.pegasus import convert as pegasus_convert
from pegasus.models.pegasus_x import PegasusX
from pegasus.models.pegasus_x import convert as pegasus_x_convert
from pegasus.models.t5 import T5
from pegasus.models.t5 import convert as t5_convert
from pegasus.models.trainable import KERNEL
from pegasus.params import extensions
from pegasus.params.schema import Params

_log = logging.getLogger(__name__)

# To add an architecture, give it a folder with its model and a convert.py, and a line here.
_BUILT_IN: list[tuple[type[EncoderDecoder], Converter]] = [
    (Transformer, pegasus_convert),
    (T5, t5_convert),
    (Bart, bart_convert),
    (PegasusX, pegasus_x_convert),
]
CONVERTERS = {model.built_in_name: converter for model, converter in _BUILT_IN}
# Ours, for each model_type of transformers'.
MODEL_NAMES = {kind: name for name, converter in CONVERTERS.items() for kind in converter.DEFAULTS}
for _model, _ in _BUILT_IN:
    extensions.MODELS.register(_model.built_in_name, built_in=True, engines=("tensorflow", "jax"))(
        _model.from_params
    )


def build_model(params: Params, num_ids: int) -> Model:
    entry = extensions.MODELS.find(params.model_name)
    with failures_blamed(params):
        model: Model = entry.given(params.values())(params, num_ids)
        model.weight_specs()
        # A subclass that is written for TensorFlow alone may count on TensorFlow's DType.
        if entry.engines == ("tensorflow",) and isinstance(model, EncoderDecoder):
            model = dataclasses.replace(model, dtype=ops.as_dtype(model.dtype))
    return model


def is_built_in(model: object) -> bool:
    """A user's subclass is not, since it may use a weight in ways that we do not know."""
    return type(model) in dict(_BUILT_IN)


def for_device(
    model: Model, params: Params, device: Device, *, training: bool = False, quietly: bool = False
) -> Model:
    """Refuses a model that the device's engine cannot run, and chooses how it computes there."""
    engines = extensions.MODELS.find(params.model_name).engines
    if device.engine not in engines:
        raise UserError(
            f'The model "{params.model_name}" is registered for {engines[0]} alone. Pass '
            f"--engine={engines[0]}, or write it for both as docs/extending.md describes."
        )
    params = params.on_device(device.has_bfloat16)
    if not training:
        model = for_decoding(model, params, device.kind, device.engine)
    if isinstance(model, EncoderDecoder) and is_built_in(model) and not device.xla:
        model = dataclasses.replace(
            model, without_xla=True, has_bfloat16_kernels=device.has_bfloat16
        )
    if params.attention == "plain":
        return model
    obstacle = _obstacle_to_fusing(model, params, device, training)
    if obstacle and params.attention == "fused":
        raise UserError(f"Attention cannot be fused: {obstacle}. attention=auto works anywhere.")
    if params.attention == "auto" and not (training and params.compute_type != "float32"):
        obstacle = obstacle or "auto fuses it only for training in 16 bits"
    if training and device.attention_kernel and not quietly:
        how = f"plain: {obstacle}" if obstacle else f"fused, by {device.attention_kernel.name}"
        _log.info("Attention is %s.", how)
    if obstacle or not isinstance(model, EncoderDecoder):
        return model
    return dataclasses.replace(model, attention_kernel=device.attention_kernel)


def for_decoding(model: Model, params: Params, kind: str, engine: str) -> Model:
    if params.decoding_type == "float32":
        return model
    if kind == "TPU":
        check_tpu_params(params)
    if params.decoding_type == "float16" and isinstance(model, T5):
        _log.warning("T5 can overflow float16, and then writes nonsense. Prefer precision=auto.")
    with ops.using(engine):
        return model.for_training(ops.as_dtype(params.decoding_type), False)


def decoding_signature(model: Model, dtype: str) -> dict[str, Spec]:
    """Describes the weights, with the matrices that each product would round already rounded."""
    specs = weight_signature(model)
    for name, spec in specs.items() if is_built_in(model) else ():
        if name.endswith(KERNEL) or (name in model.logits_weights() and len(spec.shape) == 2):
            specs[name] = Spec(spec.shape, dtype)
    return specs


def _obstacle_to_fusing(model: Model, params: Params, device: Device, training: bool) -> str:
    """Says why a kernel would not give what plain attention gives."""
    if not device.attention_kernel:
        return "it needs JAX, on a GPU from Ampere on or a TPU from v4 on"
    if not isinstance(model, EncoderDecoder):
        return "the model has an attention of its own"
    if model.has_attention_bias:
        return "no kernel takes T5's bias for distances"
    if training and params.attention_dropout_rate:
        return "no kernel drops attention weights, so set attention_dropout=0"
    return device.attention_kernel.obstacle(model.head_width)


def failures_blamed(params: Params) -> contextlib.AbstractContextManager[None]:
    if extensions.MODELS.is_a_users(params.model_name):
        return extensions.blamed(f'The model "{params.model_name}"')
    return contextlib.nullcontext()
