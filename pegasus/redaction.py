"""Keeps users' text and credentials out of what a run records.

Credentials are known by their name or their form.
"""

import logging
import os
import re

MARK = "[redacted]"
# The `extra` of a log line that quotes users' text. log.txt keeps it only with --store_samples.
QUOTES_DATA = {"quotes_data": True}

_SURE_NAME = re.compile(
    r"(?i)(passw(or)?d|secret|credentials?|(api|access|private|secret)[_-]?key"
    r"|(access|api|auth|bearer|refresh)[_-]?token)$"
)
# These also name eos_token and sort_key, so the value has to look the part.
_LIKELY_NAME = re.compile(r"(?i)(token|key|sig|signature)$")
_RANDOM_LOOKING = re.compile(r"(?=.*\d)[\w%+/=.~-]{16,}")
# Code puts spaces around its =, and is left alone unless the value is a literal.
_ASSIGNED = re.compile(
    r"""(?x) (?<![\w-]) (?P<name> [\w-]{1,60} ) ["']?
    (?: (?: [ \t]*:[ \t]*str )? [ \t]*[=:][ \t]*
        (?P<quote>["']) (?P<quoted> [^\n]{1,4096}? ) (?P=quote)
      | (?: = | :[ \t] ) (?P<plain> [^\s,&;"'=()\[\]]++ =* ) (?![(\[]) )"""
)
_IN_A_URL = re.compile(r"(://[^\s/:@]*:)[^\s,@]{1,256}(?:@[^\s,/@]+)*(?=@)|(://)[\w-]{16,}(?=@)")
_KNOWN_FORMS = re.compile(
    r"\b(?:AKIA[0-9A-Z]{16}|AIza[\w-]{35}|(?:gh[pousr]|hf)_[A-Za-z0-9]{30,}|github_pat_\w{30,}"
    r"|sk-[\w-]{0,12}[A-Za-z0-9]{20}[\w-]*|(?:xox[abp]-|glpat-|ya29\.)[\w.-]{20,})"
    r"|(?<=Bearer )[\w.~+/=-]{12,}"
    r"|-----BEGIN [A-Z ]*PRIVATE KEY-----(?s:.*?)(?:-----END [A-Z ]*PRIVATE KEY-----|\Z)"
)
_SECRET_VARIABLE = re.compile(r"(?i)(^|_)(KEY|TOKEN|SECRET|PASSW(OR)?D|PASS|CREDENTIALS?)(_|$)")
# A shorter value, such as "true", would blank ordinary words.
_LEAST_SECRET_LENGTH = 8


def quotes_data(record: logging.LogRecord) -> bool:
    return getattr(record, "quotes_data", False)


def is_secret(name: str, value: object) -> bool:
    if not isinstance(value, str):
        return False
    return _is_named_so(name, value) or redacted(value) == MARK


def redacted(text: str) -> str:
    for name, value in os.environ.items():
        is_long = len(value) >= _LEAST_SECRET_LENGTH
        if is_long and _SECRET_VARIABLE.search(name) and not os.path.exists(value):
            text = text.replace(value, MARK)
    text = _IN_A_URL.sub(rf"\1\2{MARK}", _KNOWN_FORMS.sub(MARK, text))
    return _without_assigned(text)


def _is_named_so(name: str, value: str) -> bool:
    return bool(
        _SURE_NAME.search(name) or (_LIKELY_NAME.search(name) and _RANDOM_LOOKING.fullmatch(value))
    )


def _without_assigned(text: str) -> str:
    parts, done, at = [], 0, 0
    while found := _ASSIGNED.search(text, at):
        group = "quoted" if found["quoted"] else "plain"
        name, value = found["name"], found[group]
        # As in f(api_key=api_key) and api_key: str.
        is_code = group == "plain" and (value.endswith(name) or value in ("str", "None"))
        at = found.start(group)  # A value may hold assignments of its own.
        if _is_named_so(name, value) and not is_code:
            parts += [text[done:at], MARK]
            done = at = found.end(group)
    return "".join([*parts, text[done:]])
