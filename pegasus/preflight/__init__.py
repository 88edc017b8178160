"""Compiles a step for a TPU on a machine that has none, to learn whether it fits."""
