"""The options that choose the engine and the devices."""

import dataclasses
import logging
import math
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
        "A step has batch_size times this many examples. It is also the most GPUs to use.",
        at_least=1,
    )
    iterations_per_loop: int = option(
        1000, "Most steps, of training or of decoding, in one call to the device.", at_least=1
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
        "`auto` takes JAX if it has the GPU or TPU that is asked for, and otherwise TensorFlow.",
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
    def takes_gpus(self) -> bool:
        return not self.use_tpu and self.device != "cpu" and self.cpu_replicas == 1

    def gpus_to_use(self, gpus: Sequence[Any], hosts: int) -> list[Any]:
        """Returns one for each of this host's shards, and warns of those that are left."""
        used = list(gpus[: math.ceil(self.num_shards / hosts)]) if self.takes_gpus else []
        if used and len(used) < len(gpus):
            _log.warning(
                f"{len(gpus) - len(used)} of {len(gpus)} GPUs are left idle. "
                f"Set --num_shards={len(gpus) * hosts} to use them all."
            )
        return used

    @property
    def is_remote(self) -> bool:
        return self.master not in ("", "local")

    @property
    def names_a_tpu(self) -> bool:
        return self.is_remote and not self.master.startswith("grpc://")
