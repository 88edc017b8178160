"""Architectures, as pure functions of their weights."""
