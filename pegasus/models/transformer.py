"""The public import path of the PEGASUS model, for users who subclass it."""

from pegasus.models.pegasus import Transformer

__all__ = ["Transformer"]
