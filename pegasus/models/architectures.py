"""Builds the model that `model_name` names, and readies it for a device."""

import contextlib
import dataclasses
import importlib
import logging
from typing import TypeGuard, cast

from pegasus.backend import ops
from pegasus.backend.attention import AttentionKernel, AttentionNeeds
from pegasus.backend.device import Device
from pegasus.backend.engines import check_tpu_params
from pegasus.backend.ops import Spec
from pegasus.errors import UserError
from pegasus.models import fusing
from pegasus.models.encoder_decoder import EncoderDecoder
from pegasus.models.interface import Converter, Model, Weights, weight_signature
from pegasus.models.trainable import KERNEL
from pegasus.params import extensions
from pegasus.params.schema import Params

_log = logging.getLogger(__name__)


def converters() -> dict[str, Converter]:
    """An architecture is a folder, with its model in __init__.py and a convert.py beside it."""
    modules = {
        name: entry.function.__module__ for name, entry in extensions.MODELS.built_in().items()
    }
    return {n: cast(Converter, importlib.import_module(f"{m}.convert")) for n, m in modules.items()}


def build_model(params: Params, num_ids: int) -> Model:
    entry = extensions.MODELS.find(params.model_name)
    if not extensions.MODELS.is_a_users(params.model_name):
        return cast(Model, entry.function.from_params(params, num_ids))
    with failures_blamed(params):
        model: Model = entry.given(params.values())(params, num_ids)
        model.weight_specs()
        # A subclass that is written for TensorFlow alone may count on TensorFlow's DType.
        if entry.engines == ("tensorflow",) and isinstance(model, EncoderDecoder):
            model = dataclasses.replace(model, dtype=ops.as_dtype(model.dtype))
    return model


def is_built_in(model: object) -> bool:
    """A user's subclass is not, since it may use a weight in ways that we do not know."""
    return any(type(model) is entry.function for entry in extensions.MODELS.built_in().values())


def is_on_gpu(model: Model) -> TypeGuard[EncoderDecoder]:
    return isinstance(model, EncoderDecoder) and model.on_gpu


def for_device(model: Model, params: Params, device: Device, *, training: bool = False) -> Model:
    """Refuses a model that the device's engine cannot run, and chooses how it computes there.

    Pass the result to `for_rows` before it is used.
    """
    engines = extensions.MODELS.find(params.model_name).engines
    if device.engine not in engines:
        alone = " on one host" if len(device.hosts) > 1 else ""
        raise UserError(
            f'The model "{params.model_name}" is registered for {engines[0]} alone. Pass '
            f"--engine={engines[0]}{alone}, or write it for both as docs/extending.md describes."
        )
    params = device.resolved(params)
    if not training:
        model = for_decoding(model, params, device.kind, device.engine)
    if isinstance(model, EncoderDecoder) and is_built_in(model):
        model = dataclasses.replace(
            model,
            without_xla=not device.xla,
            has_bfloat16_kernels=not device.xla and device.has_bfloat16,
            on_gpu=device.xla and device.kind == "GPU",
        )
    if params.attention == "plain":
        return model
    kernel = _attention_kernel(model, params, device, training)
    if isinstance(kernel, str) and params.attention == "fused":
        raise UserError(f"Attention cannot be fused: {kernel}. attention=auto works anywhere.")
    if training and device.attention_kernels and not device.is_simulated:
        how = f"plain: {kernel}" if isinstance(kernel, str) else f"fused, by {kernel.name}"
        _log.info("Attention is %s.", how)
    if isinstance(kernel, str) or not isinstance(model, EncoderDecoder):
        return model
    return dataclasses.replace(model, attention_kernel=kernel)


def for_rows(model: Model, examples_a_row: int) -> Model:
    """Returns the model for rows that hold up to so many examples."""
    if isinstance(model, EncoderDecoder) and (kernel := model.attention_kernel):
        return dataclasses.replace(model, attention_kernel=kernel.for_rows(examples_a_row))
    return model


def for_several_targets(model: Model) -> Model:
    assert isinstance(model, EncoderDecoder)
    return dataclasses.replace(model, several_targets=True)


def for_decoding(model: Model, params: Params, kind: str, engine: str) -> Model:
    if params.compute_type == "float32":
        return model
    if kind == "TPU":
        check_tpu_params(params)
    with ops.using(engine):
        return model.for_training(ops.as_dtype(params.compute_type), False)


def decoding_signature(model: Model, dtype: str) -> dict[str, Spec]:
    """Describes the weights, with the matrices that each product would round already rounded."""
    specs = weight_signature(model)
    is_wide = isinstance(model, EncoderDecoder) and model.has_wide_ffn(dtype)
    for name, spec in specs.items() if is_built_in(model) else ():
        if is_wide and name.endswith(f"/dense_1{KERNEL}"):
            continue
        if name.endswith(KERNEL) or (name in model.logits_weights() and len(spec.shape) == 2):
            specs[name] = Spec(spec.shape, dtype)
    return specs


def with_padded_table(model: Model, weights: Weights) -> Weights:
    """Pads the logits' table once, where each step of a search would pad it again."""
    if not is_on_gpu(model):
        return weights
    table = model.logits_weights()[0]
    return {**weights, table: model.padded_table(weights[table])}


def _attention_kernel(
    model: Model, params: Params, device: Device, training: bool
) -> AttentionKernel | str:
    """Returns a kernel that gives what plain attention gives, or the reason why there is none."""
    precision = params.matmul_precision
    if not isinstance(model, EncoderDecoder):
        return "the model has an attention of its own"
    if obstacle := model.fusing_obstacle():
        return obstacle
    if training and params.ranks and params.is_decoder_only:
        return "several targets continue each prompt"
    if params.attention == "auto" and precision == "float32":
        return "auto does not fuse it in float32"
    width = params.target_width if training else params.max_target_len
    needs = AttentionNeeds(
        model.num_heads,
        model.head_width,
        precision,
        params.attention_dropout_rate if training else 0.0,
        max(params.input_width, width) if model.has_attention_bias else 0,
    )
    return fusing.choose_kernel(device, needs, by_all_hosts=training or device.options.is_sharded)


def failures_blamed(params: Params) -> contextlib.AbstractContextManager[None]:
    if extensions.MODELS.is_a_users(params.model_name):
        return extensions.blamed(f'The model "{params.model_name}"')
    return contextlib.nullcontext()
