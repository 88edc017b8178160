"""The errors that a user can act on."""

import difflib
from collections.abc import Iterable


class UserError(ValueError):
    """Names a cause and its fix. The programs print it without a traceback."""


class Failure(RuntimeError):
    """The machine's fault, such as a full disk. The same command may succeed later."""


class Outage(Failure):
    """A service or a network disk does not answer. That says nothing about what it holds."""


class LostContact(Failure):
    """Another host has gone."""


class NotThereYet(UserError):
    """What was asked for is missing, but a run that is under way may still make it."""


def in_brief(error: BaseException) -> str:
    """Returns the start of a library's error on one line, for a message of ours."""
    return f"{type(error).__name__}: {' '.join(str(error).split())[:400]}"


def suggest(wrong: str, names: Iterable[str]) -> str:
    """Returns a sentence that offers the name nearest to `wrong`."""
    wrong, names = wrong.lower(), sorted(names)
    spelled_out = [name for name in names if "".join(w[:1] for w in name.split("_")) == wrong]
    # Better clues than overall likeness, best first: "xsum", "lr", a slip, "cnn_dm".
    candidates = (
        [name for name in names if name.startswith(wrong)]
        # People shorten long names, so "lr" is "learning_rate" and not "lora_rank".
        or sorted(spelled_out, key=len)[-1:]
        or difflib.get_close_matches(wrong, names, cutoff=0.7)
        or [name for name in names if name.split("_")[0] == wrong.split("_")[0]]
        or names
    )
    (nearest,) = difflib.get_close_matches(wrong, candidates, n=1, cutoff=0)
    return f'Did you mean "{nearest}"?'


def require_at_least(options: object, **minimums: float) -> None:
    """Checks the attributes of `options` that hold flags, unless they are None."""
    for name, minimum in minimums.items():
        value = getattr(options, name)
        if value is not None and not value >= minimum:
            raise UserError(f"--{name} must be at least {minimum}, not {value}.")
