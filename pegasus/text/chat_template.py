"""Renders a chat template as transformers does, to find the text around a user's message."""

import json
import re
from collections.abc import Mapping
from typing import Any, NamedTuple, NoReturn, Self

from pegasus.errors import UserError, in_brief

# Private-use characters, which no template has.
_MESSAGE, _ANSWER = "\ue000", "\ue001"
# transformers' own tag for the assistant's part. It changes no text.
_GENERATION_TAG = re.compile(r"(\{%-?\s*)(end)?generation(?=\s*-?%\})")
# What a template may read, and what is put in front of one that does.
_FIXED = {
    # A summary is wanted at once, and the training data holds no reasoning.
    "enable_thinking": "{% set enable_thinking = enable_thinking | default(false) %}",
    # With today's date, a model would get another prompt each day. This one is Llama 3's default.
    "strftime_now": "{% macro strftime_now(format) %}26 Jul 2024{% endmacro %}",
}


class ChatFormat(NamedTuple):
    """The prompt is `before + message + after`."""

    before: str
    after: str
    strips: bool  # The template strips white space from the message.
    before_answer: str  # What a whole chat has between the prompt and the answer.
    after_answer: str

    @classmethod
    def of(cls, template: str, tokens: Mapping[str, str]) -> Self:
        """`tokens` has variables such as bos_token."""
        user = {"role": "user", "content": f"\t{_MESSAGE}\t"}
        prompt = _rendered(template, **tokens, messages=[user], add_generation_prompt=True)
        strips = user["content"] not in prompt
        parts = prompt.split(_MESSAGE if strips else user["content"])
        if len(parts) != 2:
            raise UserError(
                "chat_template must write the user's message once, as {{ messages[0]['content'] }} "
                "does. Set another."
            )
        messages = [user, {"role": "assistant", "content": _ANSWER}]
        chat = _rendered(template, **tokens, messages=messages, add_generation_prompt=False)
        start, found, end = chat.partition(_ANSWER)
        gap = start.removeprefix(prompt) if found and start.startswith(prompt) else ""
        return cls(parts[0], parts[1], strips, gap if gap.isspace() else "", end)


def self_contained(template: str, tokens: Mapping[str, str]) -> str:
    """Returns a template that gives the same prompt on any day, and with any tokenizer's config."""
    lines = _FIXED | {n: f"{{% set {n} = {json.dumps(text)} %}}" for n, text in tokens.items()}
    # A line may be there already, in an export of ours. Its start says so, whatever it sets.
    added = "".join(
        line
        for name, line in lines.items()
        if name in template and line[: line.index(name) + len(name)] not in template
    )
    # Jinja drops a line feed after a tag, so this one keeps any that the template begins with.
    return f"{added}\n{template}" if added else template


def _rendered(template: str, **variables: Any) -> str:
    from jinja2 import sandbox  # Only here, since it is slow to import.

    def raise_exception(message: str) -> NoReturn:
        raise ValueError(message)

    environment = sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    source = _GENERATION_TAG.sub(lambda tag: tag[1] + ("endif" if tag[2] else "if true"), template)
    try:
        return environment.from_string(source).render(
            **variables, tools=None, documents=None, raise_exception=raise_exception
        )
    except Exception as error:  # A template can fail in any way that Python can.
        raise UserError(f"chat_template fails ({in_brief(error)}). Set another.") from None
