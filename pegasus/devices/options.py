"""The flags about hardware that every verb shares."""

import dataclasses

from pegasus.errors import UserError, require_at_least


@dataclasses.dataclass(frozen=True)
class DeviceOptions:
    """Each field is the flag of the same name."""

    master: str = ""
    use_tpu: bool = False
    num_shards: int = 1
    iterations_per_loop: int = 1000
    xla: bool | None = None

    def __post_init__(self) -> None:
        if self.use_tpu:
            raise UserError("This version cannot use a TPU. Remove --use_tpu to use this machine.")
        if self.master not in ("", "local"):
            raise UserError(f"This version cannot use --master={self.master}. Remove --master.")
        require_at_least(self, num_shards=1, iterations_per_loop=1)
