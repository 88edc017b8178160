"""Makes a user's text safe to show on a terminal."""

import json
import re

# Control characters but tab and line feed. They could move the cursor or give the terminal orders.
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    return _CONTROL.sub(lambda match: f"\\x{ord(match[0]):02x}", text)


def one_line(text: str) -> str:
    return printable(" ".join(text.split()))


def json_line(value: object) -> str:
    """Escapes only what gives a terminal orders, or what some readers take for a line's end."""
    text = json.dumps(value, ensure_ascii=False)
    return re.sub("[\x7f-\x9f\u2028\u2029]", lambda match: f"\\u{ord(match[0]):04x}", text)
