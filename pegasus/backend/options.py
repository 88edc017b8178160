"""The flags about hardware that every verb shares."""

import dataclasses
import logging
import math
from collections.abc import Sequence
from typing import Any

from pegasus.errors import UserError, require_at_least
from pegasus.params.schema import Params

_log = logging.getLogger(__name__)

DEVICES = ("auto", "cpu", "gpu")
ENGINES = ("auto", "tensorflow", "jax")


@dataclasses.dataclass(frozen=True)
class DeviceOptions:
    """Each field is the flag of the same name."""

    master: str = ""
    use_tpu: bool = False
    num_shards: int = 1
    iterations_per_loop: int = 1000
    xla: bool | None = None
    device: str = "auto"
    cpu_replicas: int = 1
    tpu_zone: str = ""
    gcp_project: str = ""
    connect_timeout_secs: float = 600
    engine: str = "auto"

    def __post_init__(self) -> None:
        require_at_least(
            self, num_shards=1, iterations_per_loop=1, cpu_replicas=1, connect_timeout_secs=1
        )
        for name, choices in (("device", DEVICES), ("engine", ENGINES)):
            if (value := getattr(self, name)) not in choices:
                raise UserError(f"--{name} must be one of {', '.join(choices)}, not {value!r}.")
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
