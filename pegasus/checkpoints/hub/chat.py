"""Finds how a published model is prompted, and which ids end its answer."""

import json
from collections.abc import Mapping
from typing import Any

from pegasus.checkpoints.hub import Repository, tokenizer
from pegasus.params.fields import Value
from pegasus.params.schema import PLAIN_TEMPLATE
from pegasus.text.chat_template import ChatFormat, self_contained
from pegasus.text.vocabulary.tokenizer_json import Json, steps

DEFAULT_PREFIX = "Summarize the following text."
_MOST_IDS = 256  # Of a summary. A chat model that has not been tuned writes long ones.
_MESSAGE_ALONE = "{{ messages[0]['content'] }}"


def prompt_params(
    repository: Repository, settings: Mapping[str, Any], ids: Mapping[str, Value]
) -> dict[str, Value]:
    """`settings` are the model's configs, and `ids` the special ids that those name."""
    of_tokenizer, file = repository.json(tokenizer.SETTINGS_FILE), repository.json(tokenizer.FILE)
    tokens = {
        name: token["content"] if isinstance(token, dict) else token
        for name, token in (repository.json(tokenizer.NAMES_FILE) | of_tokenizer).items()
        if name.endswith("_token") and isinstance(token, str | dict)
    }
    has_encoder = "encoder" in settings
    template = _own_template(repository) or _around(
        _MESSAGE_ALONE if has_encoder else PLAIN_TEMPLATE,
        tokenizer.as_its_class_splits(file, of_tokenizer),
    )
    template = self_contained(template, tokens)
    special = {t["content"]: t["id"] for t in file.get("added_tokens", ()) if t["special"]}
    after_answer = ChatFormat.of(template, {}).after_answer.lstrip()
    of_a_turn = [id_ for name, id_ in special.items() if after_answer.startswith(name)]
    named = [ids["eos_id"], *map(int, str(ids["other_eos_ids"]).split())]
    if settings.get("eos_token_id") is None:
        named = [special.get(tokens.get("eos_token", ""), *named)]
    eos, *others = dict.fromkeys([*of_a_turn[:1], *named])
    values = {"chat_template": template, "eos_id": eos, "other_eos_ids": " ".join(map(str, others))}
    for ours, theirs in (("pad_id", "pad_token_id"), ("start_id", "bos_token_id")):
        id_ = settings.get(theirs)
        values[ours] = id_ if isinstance(id_, int) and id_ >= 0 else eos
    return values


def with_room_for_a_summary(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Leaves out the lengths that count the prompt too, since they say nothing of a summary."""
    given = {name: value for name, value in settings.items() if value is not None}
    return {"max_new_tokens": _MOST_IDS} | given | {"max_length": None, "min_length": None}


def _own_template(repository: Repository) -> str:
    if tokenizer.TEMPLATE_FILE in repository.names:
        with repository.reading(tokenizer.TEMPLATE_FILE):
            return repository.fetch(tokenizer.TEMPLATE_FILE).read_text("utf-8-sig")
    found = repository.json(tokenizer.SETTINGS_FILE).get("chat_template") or ""
    if isinstance(found, list):
        return str(next((each["template"] for each in found if each["name"] == "default"), ""))
    return str(found)


def _around(template: str, file: Json) -> str:
    """Adds the special tokens that the tokenizer puts around any text, such as Llama's BOS."""
    # Such a tokenizer begins a text with a space, but not one that follows a special token.
    if any(step.get("prepend_scheme") == "first" for step in steps(file, "pre_tokenizer")):
        template = "{{ ' ' }}" + template
    for step in steps(file, "post_processor"):
        if step["type"] == "TemplateProcessing":
            return "".join(
                template
                if "Sequence" in part
                else f"{{{{ {json.dumps(part['SpecialToken']['id'])} }}}}"
                for part in step["single"]
            )
    return template
