"""The options that choose the engine and the devices."""

import dataclasses
import logging
import math
import os
import re
from collections.abc import Sequence
from typing import Any

from pegasus.errors import UserError
from pegasus.params.fields import Options, option
from pegasus.params.schema import Params

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class DeviceOptions(Options):
    master: str = option(
        "", "The TPU: empty or `local` on a TPU VM, or else its name or grpc://HOST:PORT."
    )
    use_tpu: bool = option(False, "Use a TPU.")
    num_shards: int = option(
        1,
        "A training step has batch_size times this many examples. It is also the most replicas "
        "on GPUs.",
        at_least=1,
    )
    iterations_per_loop: int = option(
        1000,
        "Most steps in one call to the device: of training, or of decoding without XLA.",
        at_least=1,
    )
    sharding: str = option(
        "replicated",
        "`fsdp` splits the weights and the optimizer state over the replicas. It needs JAX.",
        choices=("replicated", "fsdp"),
    )
    model_shards: int = option(
        1,
        "Devices to a replica, which split its heads, feed-forward width and vocabulary. Above 1 "
        "it needs JAX.",
        at_least=1,
    )
    xla: bool | None = option(
        None, "Compile with XLA. If not given: always, except with TensorFlow on a CPU."
    )
    device: str = option(
        "auto", "`auto` takes GPUs if there are any.", choices=("auto", "cpu", "gpu")
    )
    cpu_replicas: int = option(
        1, "Split the CPU into this many devices, to rehearse a distributed run.", at_least=1
    )
    tpu_zone: str = option("", "The zone of a named TPU. If not given: this VM's.")
    gcp_project: str = option("", "The project of a named TPU. If not given: this VM's.")
    connect_timeout_secs: float = option(
        600,
        "How long to wait for a named TPU to be healthy, or for the other hosts to start.",
        at_least=1,
    )
    engine: str = option(
        "auto",
        "`auto` takes JAX for several hosts or if it has the GPU or TPU that is asked for, and "
        "otherwise TensorFlow.",
        choices=("auto", "tensorflow", "jax"),
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        clashes = {
            f"--use_tpu and --device={self.device}": self.use_tpu and self.device != "auto",
            "--use_tpu and --cpu_replicas": self.use_tpu and self.cpu_replicas > 1,
            "--use_tpu and --noxla": self.use_tpu and self.xla is False,
            "--device=gpu and --cpu_replicas": self.device == "gpu" and self.cpu_replicas > 1,
            "--engine=jax and --noxla": self.engine == "jax" and self.xla is False,
        }
        for flags, clash in clashes.items():
            if clash:
                raise UserError(f"{flags} exclude each other. Remove one.")
        if self.is_sharded and (self.engine == "tensorflow" or self.is_remote or self.xla is False):
            raise UserError(
                "--sharding=fsdp and --model_shards need JAX. Pass --engine=jax, with neither "
                "--master nor --noxla."
            )
        if self.is_remote and not self.use_tpu:
            raise UserError(
                f"--master={self.master} names a TPU. Add --use_tpu, or remove --master. "
                "Several CPU or GPU hosts find each other through TF_CONFIG."
            )
        if self.is_remote and self.engine == "jax":
            raise UserError(
                "JAX uses the TPU of the machine that it runs on. Run there without --master, or "
                "pass --engine=tensorflow."
            )
        if (self.tpu_zone or self.gcp_project) and not self.names_a_tpu:
            raise UserError("--tpu_zone and --gcp_project find a TPU by name. Set --master=NAME.")

    def global_batch_size(self, params: Params) -> int:
        return params.batch_size * self.num_shards

    @property
    def is_sharded(self) -> bool:
        """Whether a device holds only a part of the weights."""
        return self.sharding != "replicated" or self.model_shards > 1

    @property
    def takes_gpus(self) -> bool:
        return not self.use_tpu and self.device != "cpu" and self.cpu_replicas == 1

    def gpus_to_use(self, gpus: Sequence[Any], hosts: int = 1) -> list[Any]:
        """Returns one for each of this host's shards, and warns of those that are left."""
        wanted = math.ceil(self.num_shards / hosts) * self.model_shards
        used = list(gpus[:wanted]) if self.takes_gpus else []
        if used and len(used) < len(gpus):
            _log.warning(
                f"{len(gpus) - len(used)} of {len(gpus)} GPUs are left idle. "
                f"Set --num_shards={len(gpus) * hosts // self.model_shards} to use them all."
            )
        return used

    @property
    def is_remote(self) -> bool:
        return self.master not in ("", "local")

    @property
    def names_a_tpu(self) -> bool:
        return self.is_remote and not self.master.startswith("grpc://")


@dataclasses.dataclass(frozen=True)
class HostOptions(Options):
    """Names the hosts of a run, where their environment does not."""

    coordinator_address: str = option(
        "", "HOST:PORT at which the first of several hosts listens. It needs JAX."
    )
    num_processes: int | None = option(
        None, "How many hosts there are. A 1 alone keeps Slurm's tasks separate runs.", at_least=1
    )
    process_id: int | None = option(None, "This host's number, from 0.", at_least=0)

    def __post_init__(self) -> None:
        super().__post_init__()
        address, count, number = self.coordinator_address, self.num_processes, self.process_id
        if (address, count or 1, number) == ("", 1, None):
            return
        if not (is_address(address) and count and number in range(count)):
            raise UserError(
                "Give all of --coordinator_address=HOST:PORT, --num_processes and a --process_id "
                "below that, or none of them."
            )

    @property
    def joins_slurm(self) -> bool:
        return not self.num_processes and slurm_tasks() > 1


def is_address(text: str) -> bool:
    """Tells whether it has the form HOST:PORT."""
    port = re.fullmatch(r".+:([0-9]{1,5})", text)
    return bool(port and 0 < int(port[1]) < 2**16)


def slurm_tasks() -> int:
    """Counts the processes that `srun` has started with this one."""
    count = os.environ.get("SLURM_STEP_NUM_TASKS", "")
    return int(count) if count.isdecimal() and count == os.environ.get("SLURM_NTASKS") else 1
