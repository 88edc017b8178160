"""Train, evaluate and use abstractive summarizers. docs/api.md lists the public names."""

import os
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pegasus.decoding.summarizer import Summarizer

__all__ = ["load"]


def load(
    model_dir: str | os.PathLike[str],
    *,
    best: bool = False,
    averaged: bool | None = None,
    params: str | None = None,
    param_overrides: str | None = None,
    device: str = "auto",
    engine: str = "auto",
) -> "Summarizer":
    """Opens a run or a checkpoint. Each argument means what the summarize flag of its name does."""
    # Late, because input workers and `--help` import this package and need none of this.
    from pegasus.backend.options import DeviceOptions
    from pegasus.backend.selection import open_device
    from pegasus.decoding.summarizer import Summarizer
    from pegasus.evaluation.choice import ModelChoice

    choice = ModelChoice(os.fspath(model_dir), params, param_overrides, best, averaged)
    opened = open_device(DeviceOptions(device=device, engine=engine))
    return Summarizer(choice.open(choice.find(), opened), opened)
