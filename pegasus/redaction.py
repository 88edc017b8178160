"""Keeps credentials out of what a run records. They are known by their name or their form."""

import os
import re

MARK = "[redacted]"

# A bare "token" ending would hide eos_token and mask_token.
_NAME = (
    r"(?:passw(?:or)?d|secret|credentials?|(?:api|access|private|secret)[_-]?key"
    r"|(?:access|api|auth|bearer|hub|hf|gh|github|refresh|session)[_-]?token|(?<![\w-])token)"
)
_ASSIGNED = re.compile(
    rf"""(?i)({_NAME}["']?(?:[ \t]*:[ \t]*str)?[ \t]*[=:][ \t]*)("[^"\n]*"|'[^'\n]*'|[^\s,&"']+)"""
)
_IN_A_URL = re.compile(r"(://[^\s/:@]*:)[^\s/@]+(?=@)")
_KNOWN_FORMS = re.compile(
    r"\b(?:AKIA[0-9A-Z]{16}|AIza[\w-]{35}|(?:gh[pousr]|hf|github_pat)_\w{30,}"
    r"|(?:sk-|xox[abp]-|glpat-|ya29\.)[\w.-]{20,})"
    r"|(?<=Bearer )[\w.~+/=-]{12,}"
    r"|-----BEGIN [A-Z ]*PRIVATE KEY-----(?s:.*?)(?:-----END [A-Z ]*PRIVATE KEY-----|\Z)"
)
_SECRET_VARIABLE = re.compile(r"(?i)KEY|TOKEN|SECRET|PASSW|CREDENTIAL")
# A shorter value, such as "true", would blank ordinary words.
_LEAST_SECRET_LENGTH = 8


def is_secret_name(name: str) -> bool:
    return bool(re.search(f"(?i){_NAME}$", name))


def without_passwords(text: str) -> str:
    """For a value that must otherwise stay usable, such as a pattern."""
    return _ASSIGNED.sub(rf"\1{MARK}", _IN_A_URL.sub(rf"\1{MARK}", text)) if "://" in text else text


def redacted(text: str) -> str:
    for name, value in os.environ.items():
        if _SECRET_VARIABLE.search(name) and len(value) >= _LEAST_SECRET_LENGTH:
            text = text.replace(value, MARK)
    text = _IN_A_URL.sub(rf"\1{MARK}", _KNOWN_FORMS.sub(MARK, text))
    return _ASSIGNED.sub(rf"\1{MARK}", text)
