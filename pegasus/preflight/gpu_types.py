"""The GPUs that a step can be compiled for, as their maker and their driver describe them."""

from typing import NamedTuple

JAX_SHARE = 0.75  # Of a GPU's memory, unless XLA_PYTHON_CLIENT_MEM_FRACTION says otherwise.


class GpuType(NamedTuple):
    name: str
    capability: tuple[int, int]
    memory_bytes: int
    bytes_per_sec: int
    l2_bytes: int
    # The rest describes a streaming multiprocessor, which XLA calls a core.
    cores: int
    gigahertz: float
    fpus: int
    threads: int
    shared_kib: int

    def target_config(self) -> str:
        """Returns XLA's GpuTargetConfigProto, as text."""
        return f"""
            gpu_device_info {{
              cuda_compute_capability {{ major: {self.capability[0]} minor: {self.capability[1]} }}
              device_memory_size: {self.memory_bytes}  memory_bandwidth: {self.bytes_per_sec}
              l2_cache_size: {self.l2_bytes}  core_count: {self.cores}  fpus_per_core: {self.fpus}
              clock_rate_ghz: {self.gigahertz}  threads_per_core_limit: {self.threads}
              threads_per_warp: 32  threads_per_block_limit: 1024
              shared_memory_per_core: {self.shared_kib * 1024}  shared_memory_per_block: 49152
              shared_memory_per_block_optin: {(self.shared_kib - 1) * 1024}
              registers_per_core_limit: 65536  registers_per_block_limit: 65536
              block_dim_limit_x: 2147483647  block_dim_limit_y: 65535  block_dim_limit_z: 65535
            }}
            platform_name: "CUDA"
            dnn_version_info {{ major: 9 minor: 20 }}
            runtime_version {{ major: 13 }}
            device_description_str: "{self.name}"
        """


_GB, _MIB = 10**9, 2**20
GPU_TYPES = {
    "h100": GpuType(
        *("NVIDIA H100 80GB HBM3", (9, 0), 80_995 * _MIB, 3352 * _GB, 50 * _MIB),
        *(132, 1.98, 128, 2048, 228),
    ),
    "a100": GpuType(
        *("NVIDIA A100-SXM4-80GB", (8, 0), 81_158 * _MIB, 2039 * _GB, 40 * _MIB),
        *(108, 1.41, 64, 2048, 164),
    ),
    "l4": GpuType(
        *("NVIDIA L4", (8, 9), 22_478 * _MIB, 300 * _GB, 48 * _MIB),
        *(58, 2.04, 128, 1536, 100),
    ),
}
