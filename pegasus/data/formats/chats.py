"""Conversations: lists of turns, each with a role and a text, as chat models are trained on.

A role stands in a path like a field, so messages.user is what the user said.
"""

from collections.abc import Sequence
from typing import Any

ROLES = ("user", "assistant", "system")
_USUAL_COLUMNS = ("messages", "conversations", "conversation")
# The fields of a turn's role and text: OpenAI's, and ShareGPT's.
_FORMS = (("role", "content"), ("from", "value"))
_SYNONYMS = {"human": "user", "developer": "system"}
_SYNONYMS |= dict.fromkeys(("gpt", "model", "bot", "ai"), "assistant")


def with_roles(columns: Sequence[str]) -> list[str]:
    """Returns the columns, and a path for each role of each conversation among them."""
    lists = [
        name
        for role, text in _FORMS
        for column in columns
        if (name := column.removesuffix(f".{role}")) != column
        and {name, f"{name}.{text}"} <= set(columns)
    ]
    paths = dict.fromkeys(f"{name}.{role}" for name in lists for role in ROLES)
    return [*columns, *(path for path in paths if path not in columns)]


def usual_fields(columns: Sequence[str]) -> tuple[str, str] | None:
    """Returns the input and the target of a file of conversations. Pass it `with_roles`."""
    pairs = ((f"{name}.user", f"{name}.assistant") for name in _USUAL_COLUMNS)
    return next((pair for pair in pairs if set(pair) <= set(columns)), None)


def role_of(turn: Any) -> str:
    """Returns nothing for a value that is no turn."""
    if isinstance(turn, dict):
        for field, _ in _FORMS:
            if isinstance(role := turn.get(field), str):
                role = role.strip().lower()
                return _SYNONYMS.get(role, role)
    return ""


def said_by(role: str, turns: Sequence[Any]) -> Any:
    """The assistant's text is its closing turn, and the user's is all that it answers.

    Where that includes earlier answers, each turn is put on a line that names its role.
    """
    if role == "system":
        return [_text(turn) for turn in turns if role_of(turn) == role]
    spoken = [(role_of(turn), _text(turn)) for turn in turns if role_of(turn) != "system"]
    answer = spoken.pop()[1] if spoken and spoken[-1][0] == "assistant" else None
    if role == "assistant":
        return answer
    texts = [text for _, text in spoken if text is not None]
    if not all(isinstance(text, str) for text in texts):
        return texts  # The caller says what is wrong with them.
    if all(speaker == "user" for speaker, _ in spoken):
        return "\n".join(texts)
    return "\n".join(f"{speaker}: {text}" for speaker, text in spoken if text)


def _text(turn: Any) -> Any:
    fields = turn if isinstance(turn, dict) else {}
    content = next((fields[name] for _, name in _FORMS if name in fields), None)
    if isinstance(content, list):  # Parts, of which some may be pictures.
        parts = (part.get("text") if isinstance(part, dict) else part for part in content)
        return "\n".join(part for part in parts if isinstance(part, str))
    return content
