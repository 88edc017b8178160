"""Train, evaluate and use abstractive summarizers. docs/api.md lists the public names."""

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pegasus.inference.summarizer import Summarizer

__all__ = ["load"]


def load(
    model_dir: str | os.PathLike[str],
    *,
    best: bool = False,
    averaged: bool | None = None,
    params: str | None = None,
    param_overrides: str | Mapping[str, Any] | None = None,
    device: str = "auto",
    engine: str = "auto",
) -> "Summarizer":
    """Opens a run or a checkpoint. Each argument means what the summarize flag of its name does."""
    # Late, because input workers and `--help` import this package and need none of this.
    from pegasus.backend.engines import open_device
    from pegasus.backend.options import DeviceOptions
    from pegasus.evaluation.selector import CheckpointSelector
    from pegasus.inference.summarizer import Summarizer

    selector = CheckpointSelector(os.fspath(model_dir), params, param_overrides, best, averaged)
    params_at = selector.params_at(place := selector.find())
    opened = open_device(DeviceOptions(device=device, engine=engine), params=params_at)
    return Summarizer(selector.open(place, opened), opened)
