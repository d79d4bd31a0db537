"""Keeping passwords and tokens out of the text of a Config's settings.

Each gives way to a digest of 16 bits, which shows a change and is too short to confirm a guess.
Hiding a text twice changes nothing, so texts that were stored in the clear can still be compared.
"""

import hashlib
import re

from ..store import remote

_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
# A name is a secret's if it has the first kind of word anywhere, or ends in the second.
_ANYWHERE = re.compile(r"secrets?|passw(or)?ds?|passphrase|credentials?|creds|api ?keys?")
_AT_THE_END = re.compile(r"token|\b(key( id)?|pass|pwd?|pat|auth|authorization|cookies?|dsn|sas)")
_SECRET_NAME = re.compile(rf"(?:{_ANYWHERE.pattern})\b|(?:{_AT_THE_END.pattern})$|webhook")
# A name with its value, as in a repr, a connection string, or a list of command-line arguments.
_ASSIGNMENT = re.compile(
    r"""(?<![\w-])(?P<name>--[\w-]+(?:', | )|[\w-]+(?:=|': ))"""
    r"""(?=(?P<value>'[^']*'|"[^"]*"|[^\s,;&'")\]}<(\[{]+))"""
)
# The tokens of Hugging Face, OpenAI, GitHub, GitLab, Slack and AWS, and any bearer token.
_KNOWN_TOKEN = re.compile(
    r"\b(?:(?:hf_|gh[pousr]_)[A-Za-z0-9]{30,}|(?:sk-|github_pat_|glpat-|xox[abprs]-)[\w-]{20,}"
    r"|A[KS]IA[A-Z0-9]{16}|Bearer [\w.~+/=-]+)"
)
_NOT_TEXT = re.compile(r"None|True|False|-?[0-9.]+")


def hide(path: str, text: str) -> str:
    """Return the text of the setting at `path`, without its secrets."""
    is_text = text.lstrip("[{b").startswith(("'", '"'))
    return _digest(text) if is_text and _is_secret_name(path) else hide_in(text)


def hide_in(text: str) -> str:
    """Hide the secrets that show as such in a text: by their form, or by a name before them."""
    if "://" in text:
        text = remote.redact(text)
    pieces, end = list[str](), 0
    for found in _ASSIGNMENT.finditer(text):
        is_new = found.start() >= end and not _NOT_TEXT.fullmatch(found["value"])
        if is_new and _is_secret_name(found["name"]):
            pieces += text[end : found.end()], _digest(found["value"])
            end = found.end("value")
    return _KNOWN_TOKEN.sub(lambda found: _digest(found[0]), "".join([*pieces, text[end:]]))


def _is_secret_name(name: str) -> bool:
    return bool(_SECRET_NAME.search(" ".join(_WORD.findall(name)).lower()))


def _digest(secret: str) -> str:
    return f"<hidden {hashlib.sha256(ascii(secret).encode()).hexdigest()[:4]}>"
