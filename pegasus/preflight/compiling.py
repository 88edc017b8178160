"""Runs in the toolchain: has libtpu compile HLO for an absent TPU.

JAX has no public way to compile another framework's program, which is why its version is pinned.
"""

import json
import pathlib
import re
import sys
from typing import Any

import jax
import numpy as np
from jax._src import compiler
from jax._src.interpreters import mlir
from jax._src.lib import _jax, xla_client
from jax._src.lib.mlir import ir
from jax.experimental import topologies

# For all the buffers together, or for one that is too large by itself.
_NEEDED = re.compile(r"RESOURCE_EXHAUSTED.*?(?:temporaries \(|Allocation \(size=)([\d.]+)([GT]?)")
_UNITS = {"": 1, "G": 2**30, "T": 2**40}


def compile_for(hlo: bytes, topology: str, count: int, donated: int) -> Any:
    layout: dict[str, Any] = {}
    if topology.endswith(":1x1"):
        layout["chips_per_host_bounds"] = (1, 1, 1)
    if topology.startswith("v4"):
        # As in the cloud: a chip's two cores are one device.
        layout["chip_config_name"] = "megacore"
    devices = topologies.get_topology_desc(topology, "tpu", **layout).devices[:count]
    assignment = np.array([[device.id] for device in devices])
    options = compiler.get_compile_options(count, 1, assignment)
    with mlir.make_ir_context() as context:
        context.allow_unregistered_dialects = True
        module = ir.Module.parse(_jax.mlir.hlo_to_stablehlo(hlo))
        main = ir.SymbolTable(module.operation)["main"]
        # A real step updates its variables in place.
        donor = {"jax.buffer_donor": ir.BoolAttr.get(True)}
        numbers = range(len(main.regions[0].blocks[0].arguments))
        marks = [ir.DictAttr.get(donor if number < donated else {}) for number in numbers]
        main.attributes["arg_attrs"] = ir.ArrayAttr.get(marks)
        return devices[0].client.compile(module, xla_client.DeviceList(tuple(devices)), options)


def verdict(hlo: bytes, topology: str, count: int, donated: int) -> dict[str, Any]:
    try:
        program = compile_for(hlo, topology, count, donated)
    except _jax.JaxRuntimeError as error:
        if not (needed := _NEEDED.search(str(error))):
            raise
        # There is no compiled program to count, so count the one that it was given.
        module = xla_client.XlaComputation(hlo).get_hlo_module()
        flops = _jax.hlo_module_cost_analysis(jax.devices("cpu")[0].client, module)["flops"]
        return {
            "fits": False,
            "peak_bytes": round(float(needed[1]) * _UNITS[needed[2]]),
            "flops": flops,
        }
    peak = program.get_compiled_memory_stats().peak_memory_in_bytes
    return {"fits": True, "peak_bytes": peak, "flops": program.cost_analysis()["flops"]}


def main() -> None:
    request = json.load(sys.stdin)
    hlo = pathlib.Path(request["hlo"]).read_bytes()
    print(
        json.dumps(
            verdict(hlo, *(request[name] for name in ("topology", "compiled_devices", "donated")))
        )
    )


if __name__ == "__main__":
    main()
