"""Compiles what `benchmarks.gpu.export` wrote, for JAX's first device.

JAX has no public way to compile another framework's program. This one works with JAX 0.11.
"""

import gzip
import json
import pathlib
import time
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax._src import compiler
from jax._src.interpreters import mlir
from jax._src.lib import _jax, xla_client
from jax._src.lib.mlir import ir


class Program:
    def __init__(self, directory: pathlib.Path, name: str) -> None:
        self.name = name
        self.facts: dict[str, Any] = json.loads((directory / f"{name}.json").read_text())
        self.arrays: dict[str, np.ndarray] = dict(np.load(directory / f"{name}.npz"))
        self._hlo = gzip.decompress((directory / f"{name}.hlo.gz").read_bytes())
        device, began = jax.devices()[0], time.perf_counter()
        options = compiler.get_compile_options(1, 1, np.array([[device.id]]))
        with mlir.make_ir_context() as context:
            context.allow_unregistered_dialects = True
            # No argument is donated, since on a GPU the trainer assigns its variables outside XLA.
            module = ir.Module.parse(_jax.mlir.hlo_to_stablehlo(self._hlo))
            self.executable = device.client.compile_and_load(
                module, xla_client.DeviceList((device,)), options
            )
        self.compile_seconds = time.perf_counter() - began

    def __call__(self, *arguments: Any) -> list[Any]:
        """Takes arrays that are on the device, and does not wait for its results."""
        return list(self.executable.execute(arguments))

    def group(self, prefix: str) -> dict[str, np.ndarray]:
        """Returns the arrays named PREFIX/NAME, in the order that the program takes them."""
        named = (key.partition("/") for key in self.arrays)
        return {name: self.arrays[f"{head}/{name}"] for head, _, name in named if head == prefix}

    def feed(self, number: int, **changes: int) -> list[Any]:
        """Returns the arguments of a training step that follow the state."""
        fields = self.group("feed").items()
        return on_device([np.asarray(changes.get(k, v[number]), v.dtype) for k, v in fields])

    def peak_bytes(self) -> int:
        """As XLA plans it. The allocator's own peak counts the kernels tried out in compiling."""
        plan = self.executable.get_compiled_memory_stats()
        return int(
            plan.argument_size_in_bytes + plan.output_size_in_bytes + plan.temp_size_in_bytes
        )

    def flops(self) -> float:
        """By XLA's count before it optimises, which takes a loop's body once."""
        module = xla_client.XlaComputation(self._hlo).get_hlo_module()
        return float(_jax.hlo_module_cost_analysis(jax.devices("cpu")[0].client, module)["flops"])


def on_device(arrays: Sequence[np.ndarray]) -> list[Any]:
    return list(jax.device_put(arrays))
