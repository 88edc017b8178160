"""How a flag names a published model."""

PREFIX = "hf:"


def is_published(location: str) -> bool:
    return location.startswith(PREFIX)
