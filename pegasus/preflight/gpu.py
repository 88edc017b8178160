"""Compiles the real step for GPUs that are not there, with the compiler in JAX's CUDA build."""

import contextlib
import dataclasses
import functools
import logging
import math
import os
from collections.abc import Iterator
from typing import Any, NamedTuple
from unittest import mock

from pegasus import environment
from pegasus.backend.jax import attention, jax, loop, use_platform
from pegasus.backend.peaks import peak_flops
from pegasus.errors import UserError
from pegasus.inference import decoders
from pegasus.inference.search import Search
from pegasus.models.architectures import build_model, decoding_signature, for_device, for_rows
from pegasus.models.trainable import count
from pegasus.params.fields import Value
from pegasus.params.schema import Params
from pegasus.preflight import Verdict, traffic
from pegasus.preflight.estimate import Estimate
from pegasus.preflight.gpu_types import GpuType

_log = logging.getLogger(__name__)

_GPUS_A_HOST = 8
_MOST_TRIES = 3
# What good kernels reach, as shares of the maker's figures.
_OF_THE_PEAK, _OF_THE_BANDWIDTH = 0.8, 0.9


class Compiled(NamedTuple):
    verdict: Verdict
    hlo: str
    traffic: traffic.Traffic
    attention: str
    estimated_seconds: float
    overflow_bytes: int  # What a step needs beyond the peak if it overflows one micro-batch.


@dataclasses.dataclass(frozen=True, kw_only=True)
class GpuCheck(Estimate):
    gpu: GpuType

    def compile(self, params: Params) -> Compiled:
        device, is_training = self.device(), self.step == "training"
        with _cudnn_answered_for(self.gpu) as options:
            lowered, trips, model = (self._training if is_training else self._decoding)(params)
            # With no device nothing is tuned, and Triton's products would get arbitrary tiles.
            program = loop.compiled(
                lowered, device.partitioner, xla_gpu_enable_triton_gemm=False, **options
            )
        sizes, hlo = program.memory_analysis(), program.as_text()
        peak = sizes.argument_size_in_bytes + sizes.temp_size_in_bytes
        peak += sizes.output_size_in_bytes - sizes.alias_size_in_bytes
        formula, overflow = self.memory(params), 0
        if not is_training and params.compute_type != "float32":
            peak += formula.state * 2 // 3  # The float32 weights stay beside their rounded copy.
        if is_training and trips == 1 and self.options.global_batch_size(params) > device.replicas:
            overflow = formula.gradients // 2  # Their sum.
        counted, flops = traffic.count(hlo, trips), self.flops(params)
        verdict = Verdict(
            peak + overflow <= self.room_bytes, peak, flops, count(model.weight_specs().values())
        )
        kernel = getattr(model, "attention_kernel", None)
        seconds = self._seconds(params, flops, counted)
        return Compiled(
            verdict, hlo, counted, kernel.name if kernel else "plain", seconds, overflow
        )

    def compiled_remedy(
        self, params: Params, failed: Compiled
    ) -> "tuple[Estimate, dict[str, Value], Verdict] | None":
        """Each try takes minutes, so the formula chooses them, corrected by the last one."""
        job, tried, tries = self, params, 0
        for other, changes in self.candidates(params):
            changed = params.replace(**changes)
            needed = failed.verdict.peak_bytes + failed.overflow_bytes
            expected = sum(other.memory(changed)) * needed / sum(job.memory(tried))
            if expected > self.room_bytes or tries == _MOST_TRIES:
                continue
            _log.info("Trying %s.", self.fix(other, changes))
            job, tried, tries = other, changed, tries + 1
            if (failed := job.compile(tried)).verdict.fits:
                return job, changes, failed.verdict
        return None

    def _training(self, params: Params) -> tuple[Any, int, Any]:
        step = self.training_step(params)
        replica = self.replica(step)
        traced = loop.traced_step(replica, self.device().partitioner, step.model_axes())
        return traced.lower(), replica.share_spec.starts.shape[0], step.model

    def _decoding(self, params: Params) -> tuple[Any, int, Any]:
        device = self.device()
        model = for_rows(for_device(build_model(params, self.num_ids), params, device), 1)
        search = decoders.whole_search(Search.from_params(model, params), device)
        split, specs = device.partitioner, model.weight_specs()
        weights = {
            name: jax.ShapeDtypeStruct(
                *spec, sharding=split.of_weight(specs[name].shape, specs[name].model_axis)
            )
            for name, spec in decoding_signature(model, params.compute_type).items()
        }
        rows = params.examples_at_once * device.replicas_in_a_call
        inputs = (
            jax.ShapeDtypeStruct(shape, "int32", sharding=split.sharding())
            for shape in ([rows, params.input_width], [rows], [rows])
        )
        lowered = device.jitted(search, params.matmul_precision).lower(weights, *inputs)
        return lowered, math.ceil(params.max_decode_len / decoders.IDS_AT_ONCE), model

    def _seconds(self, params: Params, flops: float, counted: traffic.Traffic) -> float:
        """Products take as long as their arithmetic or their bytes, and the rest as its bytes."""
        peak = (
            _OF_THE_PEAK
            * (peak_flops(self.gpu.name, params.matmul_precision) or 0)
            * len(self._devices())
        )
        speed, other = _OF_THE_BANDWIDTH * self.gpu.bytes_per_sec, counted.bytes_by_kind["other"]
        return max(flops / peak, (counted.bytes_moved - other) / speed) + other / speed

    def _devices(self) -> list[Any]:
        # Without sharding, each GPU decodes batches of its own.
        are_joined = self.step == "training" or self.options.is_sharded
        return _absent_gpus(self.gpu, self.devices if are_joined else 1)

    def _kernels(self) -> list[Any]:
        return attention.kernels_for(self._devices()[0])


@functools.cache
def _absent_gpus(gpu: GpuType, number: int) -> list[Any]:
    from jax.experimental import topologies  # noqa: TID251

    if not environment.is_installed("jax_plugins"):
        raise UserError(
            "--gpu_type needs JAX's CUDA build, but no GPU. In a clone of pegasus-trainer, run "
            "`pip install '.[jax-cuda]'`. Without it, --gpu_memory_gib gives an estimate."
        )
    os.environ["JAX_SKIP_CUDA_CONSTRAINTS_CHECK"] = "1"  # It would ask the driver.
    use_platform("cpu")
    a_host = math.gcd(number, _GPUS_A_HOST) if number > _GPUS_A_HOST else number
    topology = topologies.get_topology_desc(
        platform="cuda",
        target_config=gpu.target_config(),
        topology=f"1x{number // a_host}x{a_host}",
    )
    return list(topology.devices)


@contextlib.contextmanager
def _cudnn_answered_for(gpu: GpuType) -> Iterator[dict[str, Any]]:
    """Gives JAX the answers that it would ask a real GPU for. Yields options for the compiler.

    cuDNN builds its kernels only where there is a driver, so here they stay calls that are not
    built. From 0.12 on JAX insists on building them, unless it does not know them by name.
    """
    from jax._src.cudnn import fused_attention_stablehlo as cudnn  # noqa: TID251

    def is_at_least(capability: str) -> bool:
        return gpu.capability >= tuple(map(int, capability.split(".")))

    name, suffix = cudnn.get_custom_call_name, "$unbuilt" * (jax.__version_info__ >= (0, 12))
    with mock.patch.multiple(
        cudnn,
        check_compute_capability=is_at_least,
        is_cuda_compute_capability_equal=lambda capability: False,
        get_custom_call_name=lambda *given, **named: name(*given, **named) + suffix,
    ):
        yield {"xla_gpu_mock_custom_calls": True} if suffix else {}
