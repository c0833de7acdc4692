"""Recognise credentials, and keep them out of messages, descriptions and checkpoints."""

import dataclasses
import logging
import os
import re
from argparse import Namespace
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

MASK = "***"

_PASSWORD = re.compile(r"(?i)passw|passphrase|secret|credential|authorization|(?<![a-z])(auth|pwd|cookies?)(?![a-z])")
# These words may also mean a dict's key or a token of a text, so the value has to look like a code as well.
_KEY = re.compile(r"(?i:(?<![a-z])(api|access|auth)?(key|token)s?(?![a-z]))|(?<=[a-z])(Key|Token)s?(?![a-z])")
_CODE_WORD = re.compile(r"[\w+/=.:-]{12,}\Z|(?=.*\d)[\w+/=.:-]{6,}\Z|-----BEGIN")
_WORDS = re.compile(r"(?!hf_)[a-z]+([_/.][a-z]+)+\Z")  # such as the name of a column or a metric
# Each pattern's first group is the text that leads up to a credential.
_IN_TEXT = [
    re.compile(pattern, re.IGNORECASE)
    for pattern in (
        r'(://)[^\s/:@"]{0,200}:(?!:)[^\s"]{0,2000}(?=@)',  # a user and a password, which may hold a slash
        r'(://)[^\s/:"]{0,200}:[^\s/"]{0,2000}(?=@)',  # the same, where the user is an email address
        r'(https?://)[^\s/"]{1,2000}(?=@)',  # a token in place of a user
        r"""([?&][\w-]{0,40}(?:key|token|sig|signature|secret|credential)=)[^\s&"']+""",
        r"""((?:password|passwd|\bpwd|AccountKey)=["']?)[^\s&;"']+""",
        r"(\bBearer )(?=[a-z]*[\d_.~+/=-][\w])[\w.~+/=-]{6,}",
    )
]


def _is_named(name: str) -> bool:
    return bool(_PASSWORD.search(name) or _KEY.search(name))


def in_environment() -> list[str]:
    """Return the values of the environment's credentials, longest first. The path of a file is no credential."""
    named = (value for name, value in os.environ.items() if len(value) > 7 and _is_named(name.removesuffix("PWD")))
    return sorted((value for value in named if not os.path.exists(value)), key=len, reverse=True)


def scrubbed(text: str, known: list[str] | None = None) -> str:
    """Return `text` with a mask in place of each credential. The `known` ones default to the environment's.

    >>> scrubbed("No answer from https://ann:sesame@host/runs?page=2&token=abc")
    'No answer from https://***@host/runs?page=2&token=***'
    """
    for secret in in_environment() if known is None else known:
        text = text.replace(secret, MASK)
    for pattern in _IN_TEXT if "@" in text or "=" in text or "earer " in text else ():
        text = pattern.sub(rf"\1{MASK}", text)
    return text


def scrub_record(record: logging.LogRecord) -> bool:
    """A logging filter that masks the credentials in a record, and lets it pass."""
    if (clean := scrubbed(message := record.getMessage())) != message:
        record.msg, record.args = clean, ()
    return True


def is_named_secret(text: str, name: str) -> bool:
    """Whether `name`, which holds the keys that lead to `text`, says that all of `text` is a credential."""
    is_code = _CODE_WORD.match(text) and not (_WORDS.match(text) and "api" not in name.lower())
    return bool(text and (_PASSWORD.search(name) or (_KEY.search(name) and is_code)))


def masked(value: Any, name: str = "", known: list[str] | None = None) -> Any:
    """Return a setting, or a container of settings, with a mask in place of each credential.

    >>> masked({"hub": {"token": "hf_a1b2c3", "repo": "ann/net"}, "metric_key": "validation_loss"})
    {'hub': {'token': '***', 'repo': 'ann/net'}, 'metric_key': 'validation_loss'}
    """
    known = in_environment() if known is None else known
    if isinstance(value, str):
        return MASK if is_named_secret(value, name) else scrubbed(value, known)
    if isinstance(value, Mapping):
        return {key: masked(item, f"{name} {key}", known) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(masked(item, name, known) for item in value)
    if isinstance(value, Namespace | SimpleNamespace) or dataclasses.is_dataclass(type(value)):
        return masked(getattr(value, "__dict__", None) or dataclasses.asdict(value), name, known)
    return value


def unmasked(saved: Any, scripted: Any) -> Any:
    """Return a result of `masked`, with each masked string taken from the same place in the script's value."""
    if type(saved) is str:
        is_masked = saved == MASK or (MASK in saved and type(scripted) is str and scrubbed(scripted) != scripted)
        return scripted if is_masked and type(scripted) is str else saved
    if type(saved) is dict and type(scripted) is dict:
        return {key: unmasked(item, scripted.get(key)) for key, item in saved.items()}
    if type(saved) in (list, tuple) and type(scripted) in (list, tuple):
        return type(saved)([*map(unmasked, saved, scripted), *saved[len(scripted) :]])
    return saved
