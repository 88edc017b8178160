"""Estimates a device's memory on JAX, with no compiler for the device.

The state is counted exactly, from how it is split. Activations come from a formula, which counts
what the gradient needs of each layer of a Transformer.
"""

import dataclasses
import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, Self, cast

import numpy as np

from pegasus.backend.jax import attention, jax, loop, use_platform
from pegasus.backend.jax.device import JaxDevice, ShardedDevice
from pegasus.backend.jax.sharding import Partitioner
from pegasus.backend.ops import Spec
from pegasus.backend.options import DeviceOptions
from pegasus.errors import UserError
from pegasus.models import loss
from pegasus.models.architectures import build_model, for_device
from pegasus.models.interface import Model, weight_signature
from pegasus.models.trainable import count, most_new_rows
from pegasus.params import overrides
from pegasus.params.fields import Value
from pegasus.params.schema import Params
from pegasus.preflight import Verdict, padded_layout
from pegasus.training.step import Replica, Step
from pegasus.training.teacher import teacher_for_device

_MOST_DEVICES = 2048


class Memory(NamedTuple):
    """Bytes on one device."""

    state: int
    gradients: int
    gathered_weights: int
    activations: int


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Simulated(JaxDevice):
    is_simulated = True
    has_bfloat16 = True  # Every TPU has it, and GPUs since 2020.
    memory_bytes: int = 0


class _SimulatedShards(_Simulated, ShardedDevice):
    pass


@dataclasses.dataclass(frozen=True)
class Estimate:
    kind: str  # GPU or TPU.
    devices: int
    room_bytes: int
    options: DeviceOptions
    step: str  # training or decoding.
    num_ids: int
    teacher: Params | None = None

    def __post_init__(self) -> None:
        if self.devices > _MOST_DEVICES:
            raise UserError(f"At most {_MOST_DEVICES:,} devices can be simulated. Name fewer.")
        if self.devices % self.options.model_shards:
            raise UserError(
                f"--model_shards={self.options.model_shards} must divide the {self.devices} "
                "devices. Change it."
            )

    def lower(self, params: Params) -> Any:
        """Lowers the training step for the devices, from shapes alone."""
        step, partitioner = self.training_step(params), self.device().partitioner
        if self.kind == "GPU":  # cuDNN's calls can be lowered only by JAX's CUDA build.
            step = self.training_step(params.replace(attention="plain"))
        traced = loop.traced_step(self.replica(step), partitioner, step.model_axes())
        return traced.lower(lowering_platforms=("tpu" if self.kind == "TPU" else "cuda",))

    def verdict(self, params: Params) -> Verdict:
        specs, peak = build_model(params, self.num_ids).weight_specs(), sum(self.memory(params))
        return Verdict(peak <= self.room_bytes, peak, self.flops(params), count(specs.values()))

    def flops(self, params: Params) -> float:
        """Counts those of a step on all devices, or of a batch decoded to the full length."""
        model, inputs = build_model(params, self.num_ids), np.array([float(params.input_width)])
        if self.step == "training":
            flops = model.forward_flops(inputs, np.array([float(params.target_width)]))
            return flops * (3 + params.remat) * self.options.global_batch_size(params)
        alone, one_beam = (
            model.forward_flops(inputs, np.array([n])) for n in (0.0, float(params.max_decode_len))
        )
        rows = params.examples_at_once * self.device().replicas_in_a_call
        return rows * (alone + params.beam_size * (one_beam - alone))

    def memory(self, params: Params) -> Memory:
        partitioner, step = self.device().partitioner, self.training_step(params)
        axes, shards = step.model_axes(), self.options.model_shards

        def on_a_device(specs: Mapping[str, Spec]) -> int:
            shapes = {name: cast(tuple[int, ...], spec.shape) for name, spec in specs.items()}
            return sum(
                math.prod(partitioner.of_weight(shape, axes.get(name)).shard_shape(shape))
                * np.dtype(specs[name].dtype).itemsize
                for name, shape in shapes.items()
            )

        largest = max(math.prod(spec.shape) for spec in step.model.weight_specs().values())
        gathered = 4 * largest // shards if partitioner.fsdp else 0
        if self.step == "decoding":
            state = on_a_device(weight_signature(step.model))
            state += state // 2 * (params.compute_type != "float32")  # The rounded copy.
            return Memory(state, 0, gathered, self._decoding_bytes(params))
        replica = self.replica(step)
        # Their sum, and those of one micro-batch. The largest weight has a whole gradient too.
        gradients = 2 * on_a_device(replica.totals_spec[1])
        activations = self._training_bytes(params, step.model)
        return Memory(on_a_device(replica.state_spec), gradients, 2 * gathered, activations)

    def remedy(self, params: Params) -> "tuple[Estimate, dict[str, Value], Verdict] | None":
        for job, changes in self.candidates(params):
            tried = job.verdict(params.replace(**changes))
            if tried.fits:
                return job, changes, tried
        return None

    def flag_for(self, other: "Estimate") -> str:
        return "--sharding=fsdp" if other.options != self.options else ""

    def fix(self, other: "Estimate", changes: dict[str, Value]) -> str:
        return " and ".join(filter(None, (self.flag_for(other), overrides.join(changes))))

    def candidates(self, params: Params) -> Iterator[tuple[Self, dict[str, Value]]]:
        """What changes no result comes first, and of that, what costs the least time."""
        fsdp = dataclasses.replace(self, options=dataclasses.replace(self.options, sharding="fsdp"))
        jobs = [self] if self.devices == self.options.model_shards else [self, fsdp]
        halves = range((params.examples_at_once - 1).bit_length() - 1, -1, -1)
        sizes: list[dict[str, Value]] = [{}, *({"micro_batch_size": 2**n} for n in halves)]
        savings: list[dict[str, Value]] = [{}]
        if self.step == "training" and not params.remat:
            savings.append({"remat": True})
        if self.step == "training" and params.compute_type == "float32":
            savings.append(savings[-1] | {"precision": "bfloat16"})
        for saving in savings:
            yield from ((job, size | saving) for job in jobs for size in sizes)

    def device(self) -> JaxDevice:
        devices, options = self._devices(), self.options
        return (_SimulatedShards if options.is_sharded else _Simulated)(
            kind=self.kind,
            xla=True,
            options=options,
            devices=devices,
            partitioner=Partitioner.of(devices, options.model_shards, options.sharding == "fsdp"),
            attention_kernels=self._kernels(),
            memory_bytes=self.room_bytes,
        )

    def training_step(self, params: Params) -> Step:
        device, teacher = self.device(), None
        if self.teacher:
            teacher = build_model(self.teacher, self.num_ids)
            teacher = teacher_for_device(teacher, self.teacher, params, device)
        model = for_device(build_model(params, self.num_ids), params, device, training=True)
        size = self.options.global_batch_size(params)
        return Step(model, params, size, teacher, most_new_rows(model, params))

    def replica(self, step: Step) -> Replica:
        replicas = self.devices // self.options.model_shards
        layout = padded_layout(step.params, step.global_batch_size, replicas)
        return Replica(step, layout, replicas, memory_bytes=self.room_bytes)

    def _devices(self) -> list[Any]:
        use_platform("cpu", self.devices)
        return list(jax.devices("cpu")[: self.devices])

    def _kernels(self) -> list[Any]:
        return [attention.Splash() if self.kind == "TPU" else attention.Cudnn(by_offsets=False)]

    def _training_bytes(self, params: Params, model: Model) -> int:
        inputs, targets, hidden = params.input_width, params.target_width, params.hidden_size
        narrow = 4 if params.compute_type == "float32" else 2
        split = narrow / self.options.model_shards
        joined = params["head_size"] * params.num_heads or hidden
        norm = (4 + narrow) * hidden  # Its output in float32, and as the next product takes it.
        kernel = getattr(model, "attention_kernel", None)

        def attending(queries: int, keys: int) -> float:
            is_whole = not (kernel or getattr(model, "queries_at_once", 0))
            copies = is_whole * (2 if params.attention_dropout_rate else 1)
            scores = copies * params.num_heads * queries * keys
            return queries * norm + split * (2 * (queries + keys) * joined + scores)

        is_gated = params["gated_ffn"] or params.reads("rope_theta")
        inner = 4 if is_gated else 1 if params.activation == "relu" else 2
        feed_forward = norm + split * inner * params.filter_size
        encoder = attending(inputs, inputs) + inputs * feed_forward
        decoder = attending(targets, targets) + attending(targets, inputs)
        decoder += targets * feed_forward
        depths = params.num_encoder_layers, params.num_decoder_layers
        whole = inputs + targets if params.is_decoder_only else targets
        if params.is_decoder_only:
            encoder, decoder = 0, attending(whole, whole) + whole * feed_forward
        kept = depths[0] * encoder + depths[1] * decoder
        if params.remat:  # Each layer's input.
            kept = 4 * hidden * (depths[0] * inputs + depths[1] * whole)
        # The layer at work holds its gradients too, and the loss its logits three times over.
        slots = params.examples_at_once * targets
        logits = 4 * slots * self.num_ids / loss.pieces_for(slots, self.num_ids, self.room_bytes)
        layers = params.examples_at_once * (kept + 2 * max(encoder, decoder))
        return round(layers + 3 * logits / self.options.model_shards)

    def _decoding_bytes(self, params: Params) -> int:
        inputs, beams = params.input_width, params.beam_size
        width = params["head_size"] or params.hidden_size // params.num_heads
        joined = width * (params["num_kv_heads"] or params.num_heads)
        cache = 2 * params.num_decoder_layers * joined * (inputs + beams * params.max_decode_len)
        encoder = inputs * 2 * (params.num_heads * min(inputs, 1024) + params.filter_size)
        values = params.examples_at_once * (cache + encoder + 3 * beams * self.num_ids)
        return (4 if params.compute_type == "float32" else 2) * values // self.options.model_shards
