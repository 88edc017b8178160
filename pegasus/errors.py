"""The error for mistakes that a user can put right."""

import difflib
from collections.abc import Iterable


class UserError(ValueError):
    """Names a cause and its fix. The programs print it without a traceback."""


def suggest(wrong: str, names: Iterable[str]) -> str:
    """Returns a sentence that offers the name nearest to `wrong`."""
    names = sorted(names)
    # A name cut short, such as "xsum", is a better clue than overall likeness.
    longer = [name for name in names if wrong and name.startswith(wrong.lower())]
    (nearest,) = difflib.get_close_matches(wrong.lower(), longer or names, n=1, cutoff=0)
    return f'Did you mean "{nearest}"?'
