"""Makes a user's text safe to show on a terminal."""

import re

# Control characters but tab and line feed. They could move the cursor or give the terminal orders.
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    return _CONTROL.sub(lambda match: f"\\x{ord(match[0]):02x}", text)


def one_line(text: str) -> str:
    return printable(" ".join(text.split()))
