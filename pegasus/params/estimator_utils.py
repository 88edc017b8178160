"""The import path that programs written for the original PEGASUS use for their estimator."""

from pegasus.training.estimator import create_estimator

__all__ = ["create_estimator"]
