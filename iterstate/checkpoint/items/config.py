"""An item that a restore compares and never loads."""

import copy
import copyreg
import enum
import hashlib
import os
import re
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from typing import Any, Generic, TypeVar

import numpy as np

from ...errors import printable, warn
from ...store import codec, frameworks, generators, remote, trees
from ...store.objects import is_a
from .. import old_formats
from . import objects
from .handler import Handler, Load, Saved

T = TypeVar("T")

_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")
_SHOWN_CHARACTERS = 200
_SHOWN_DIFFERENCES = 20
_STATEFUL_LIBRARIES = frozenset({"iterstate", "keras", "tensorflow"})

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


class Config(Generic[T]):
    """An item that is compared and never loaded, such as the command-line arguments.

    A restore warns of each setting that was changed, added or removed, and goes on. The settings
    are stored as text, so any value will do. What looks like a password or a token is compared by a
    short digest, and is neither stored nor printed.

    Args:
        value: A `Namespace`, dataclass, dict or other value. It is read at each save and restore.

    Example:
        >>> import iterstate as its
        >>> import warnings
        >>> its.Saver("checkpoints", {"args": its.Config({"lr": 0.1})}).save(1)
        >>> with warnings.catch_warnings(record=True, action="always") as caught:
        ...     its.Saver("checkpoints", {"args": its.Config({"lr": 0.2})}).restore()
        1
        >>> print(caught[0].message)
        the setting lr was 0.1 in the checkpoint, and now is 0.2
    """

    def __init__(self, value: T) -> None:
        self.value = value


class ConfigHandler(Handler):
    @staticmethod
    def kind_of(value: Any) -> str | None:
        return "Config" if isinstance(value, Config) else None

    def state(self) -> dict[str, str]:
        """Return the text of each setting, by its path."""
        return _hidden(_flatten(self.value.value, "", set()))

    def loader(self, state: dict[str, str], saved: Saved) -> Load:
        """Warn now, as a difference may be why another item is refused."""
        old, new = _hidden(state.items()), self.state()
        changed = [p for p in old | new if not old_formats.is_same_setting(old.get(p), new.get(p))]
        for path in changed[:_SHOWN_DIFFERENCES]:
            before, now = (_shorten(side.get(path, "absent")) for side in (old, new))
            where = f"the setting {path}" if path else "the value of a Config"
            warn(printable(f"{where} was {before} in the checkpoint, and now is {now}"))
        if rest := changed[_SHOWN_DIFFERENCES:]:
            warn(printable(f"{len(rest)} more settings differ, from {rest[0]} to {rest[-1]}"))
        return lambda: None

    def prepare_resized(self, saved: Saved) -> Load:
        return self.prepare(saved._replace(is_resized=False))

    def metrics_holder(self) -> None:
        return None


def _shorten(text: str) -> str:
    half = _SHOWN_CHARACTERS // 2
    return text if len(text) <= _SHOWN_CHARACTERS else f"{text[:half]}...{text[-half:]}"


def _flatten(value: Any, path: str, ancestors: set[int]) -> Iterator[tuple[str, str]]:
    if id(value) in ancestors:
        yield path, "a reference to itself"
    elif parts := _parts(value):
        if objects.is_plain(value):  # Two classes may have the same attributes.
            words = f"a {type(value).__name__}" if path else "", _serialized(value)
            if text := " ".join(filter(None, words)):
                yield path, text
        for key, part in parts.items():
            is_name = type(key) is str and key.isidentifier()
            inner = f"{path}.{key}".removeprefix(".") if is_name else f"{path}[{_text(key)}]"
            yield from _flatten(part, inner, ancestors | {id(value)})
    elif path or parts is None:
        yield path, _text(value, ancestors)


def _is_list(value: Any) -> bool:
    return isinstance(value, Sequence) and not isinstance(value, str | bytes | bytearray | range)


def _parts(value: Any) -> dict[Any, Any] | None:
    """Return the settings inside `value`, or None if it is a single setting."""
    if isinstance(value, Mapping) or (isinstance(value, tuple) and hasattr(value, "_fields")):
        return trees.branches(value)
    if _is_list(value):
        nested = any(isinstance(x, Mapping) or _is_list(x) or objects.is_plain(x) for x in value)
        return dict(enumerate(value)) if nested else None
    is_single = isinstance(value, os.PathLike) or hasattr(type(value), "state_dict")
    if not objects.is_plain(value) or is_single:
        return None
    if is_a(value, "transformers.tokenization_utils_base", "PreTrainedTokenizerBase"):
        return _without_scratch(objects.attributes_of(value))
    return objects.attributes_of(value)


def _without_scratch(parts: dict[str, Any]) -> dict[str, Any]:
    """Reset the attributes that a tokenizer of transformers changes whenever it is called."""
    parts |= {name: {} for name in ("cache", "deprecation_warnings") if name in parts}
    backend = parts.get("_tokenizer")
    if getattr(backend, "truncation", None) or getattr(backend, "padding", None):
        parts["_tokenizer"] = backend = copy.deepcopy(parts["_tokenizer"])
        backend.no_truncation()
        backend.no_padding()
    return parts


def _text(value: Any, ancestors: Set[int] = frozenset()) -> str:
    """Describe one setting in a way that is the same in every process."""
    if value is None or type(value) in (bool, int, float):
        return repr(value)
    if isinstance(value, enum.Enum):
        return f"{type(value).__name__}.{value.name}"
    if isinstance(value, os.PathLike | str | bytes):
        return repr(os.fspath(value)[:])
    if isinstance(value, np.generic):
        return repr(value.item())
    if frameworks.is_array(value):
        text = f"{value.dtype}{list(value.shape)} with the digest {(digest := _digest(value))}"
        return text if digest else f"{text} {_contents(value, ancestors)}".rstrip()
    if isinstance(value, Set):
        return f"{{{', '.join(sorted(_text(part, ancestors) for part in value))}}}"
    if _is_list(value):
        return f"[{', '.join(_text(part, ancestors) for part in value)}]"
    if name := getattr(value, "__qualname__", None):
        return str(name)
    return " ".join(filter(None, [_ADDRESS.sub("", repr(value)), _contents(value, ancestors)]))


def _digest(array: Any) -> str | None:
    if frameworks.is_plain_tensor(array):  # Its device does not count.
        array = frameworks.tensor_bytes(array, copy=False)
    return codec.fingerprint(array)


def _contents(value: Any, ancestors: Set[int]) -> str:
    """Return a digest of all that an object holds, as its repr may leave most of that out."""
    try:
        if (inside := _inside(value)) is None:
            return ""
        texts = _hidden(_flatten(inside, "", {*ancestors, id(value)}))
    except Exception:  # This runs other people's code, which may refuse with any error.
        return ""
    return f"(contents {codec.fingerprint(texts)})"


def _serialized(value: Any) -> str:
    """Return a digest of a plain object that pickles as one text, as a wrapper of C code does."""
    try:
        state = value.__getstate__()
    except Exception:
        return ""
    return f"(contents {codec.fingerprint(state)})" if isinstance(state, str | bytes) else ""


def _inside(value: Any) -> Any:
    """Return what an object holds, or None if it does not say, or if running changes that."""
    kind = type(value)
    if is_a(value, "pandas", "DataFrame"):
        return list(value.items())
    if is_a(value, "pandas", "Series"):
        return [value.index.tolist(), value.tolist()]
    if is_a(value, "pandas", "Index") or isinstance(value, np.ndarray):
        return [value.tolist()]
    if frameworks.is_tensor(value):
        return [value.to_dense()] if value.layout != sys.modules["torch"].strided else None
    if frameworks.arrow_kind(value) and hasattr(value, "to_pylist"):
        return value.to_pylist()
    packages = {str(base.__module__).partition(".")[0] for base in kind.__mro__}
    runs = isinstance(value, Iterator) or hasattr(kind, "state_dict") or generators.kind_of(value)
    if runs or packages & _STATEFUL_LIBRARIES or codec.fingerprint(value):
        return None  # What the codec can store is small, and its repr is whole.
    reduce = copyreg.dispatch_table.get(kind)
    methods = ("__getstate__", "__reduce__", "__reduce_ex__")
    if not reduce and all(getattr(kind, name) is getattr(object, name) for name in methods):
        return None
    reduced = reduce(value) if reduce else value.__reduce_ex__(4)
    if isinstance(reduced, str):
        return None
    return [list(part) if isinstance(part, Iterator) else part for part in reduced[1:]]


def _hidden(settings: Iterable[tuple[str, str]]) -> dict[str, str]:
    """Keep passwords and tokens out of the paths and texts of settings.

    Each gives way to a digest of 16 bits, which shows a change and is too short to confirm a guess.
    Hiding a text twice changes nothing, so one that was stored in the clear can still be compared.
    """
    return {_hide_in(path): _hide(path, text) for path, text in settings}


def _hide(path: str, text: str) -> str:
    """Return the text of the setting at `path`, without its secrets."""
    is_text = text.lstrip("[{b").startswith(("'", '"'))
    return _mask(text) if is_text and _is_secret_name(path) else _hide_in(text)


def _hide_in(text: str) -> str:
    """Hide the secrets that show as such in a text: by their form, or by a name before them."""
    if "://" in text:
        text = remote.redact(text)
    pieces, end = list[str](), 0
    for found in _ASSIGNMENT.finditer(text):
        is_new = found.start() >= end and not _NOT_TEXT.fullmatch(found["value"])
        if is_new and _is_secret_name(found["name"]):
            pieces += text[end : found.end()], _mask(found["value"])
            end = found.end("value")
    return _KNOWN_TOKEN.sub(lambda found: _mask(found[0]), "".join([*pieces, text[end:]]))


def _is_secret_name(name: str) -> bool:
    return bool(_SECRET_NAME.search(" ".join(_WORD.findall(name)).lower()))


def _mask(secret: str) -> str:
    return f"<hidden {hashlib.sha256(ascii(secret).encode()).hexdigest()[:4]}>"
