"""Typed params, their overrides and the registered presets."""
