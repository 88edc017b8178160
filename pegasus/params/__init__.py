"""Typed params, their overrides and the registered sets."""
