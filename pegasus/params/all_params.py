"""Importing this registers every built-in param set."""

from pegasus.params import presets, pretrain_params, public_params

__all__ = ["presets", "pretrain_params", "public_params"]
