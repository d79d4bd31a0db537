"""Pickling functions, tasks and results for another process."""

import importlib
import io
import pickle
import sys
from types import CodeType, ModuleType
from typing import Any, Literal, TypeAlias

import cloudpickle

from ..store import frameworks, urls
from . import forwarding, module_values
from .job import Failed
from .worker import Outcome, Task

# What to do about the values that functions read from imported modules. See module_values.py.
ModuleValues: TypeAlias = Literal["send", "check", "leave"]


class DataPickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        if type(value) is urls.UrlWithOptions:
            return value.with_options()
        # torch's own pickling copies the whole storage, but it keeps a tensor's attributes.
        if frameworks.is_plain_tensor(value) and not vars(value):
            return frameworks.make_tensor, frameworks.tensor_parts(value, copy=False)
        return super().reducer_override(value)


def cannot_send(error: Exception) -> TypeError:
    text = f"a function, its data or an element cannot be sent to a worker process: {error}"
    return TypeError(f'{text}. Use executor="thread"')


def dumps(code: Any, values: ModuleValues = "leave") -> bytes:
    """Pickle a value that holds users' functions."""
    try:
        return pickle.dumps(Portable(code, values))
    except Exception as error:
        raise cannot_send(error) from error


def dumps_data(value: Any) -> bytes:
    DataPickler(file := io.BytesIO(), 5).dump(value)
    return file.getvalue()


def dumps_task(task: Task) -> bytes:
    try:
        return dumps_data(task)
    except Exception as error:
        raise cannot_send(error) from error


def load_reply(reply: bytes) -> Outcome:
    return open_reply(*pickle.loads(reply))


def open_reply(outcome: Outcome | Failed, notices: list[forwarding.Notice]) -> Outcome:
    """Pass on what a worker warned of, and return the task's outcome or raise its failure."""
    forwarding.emit(notices)
    if isinstance(outcome, Failed):
        raise outcome.error
    return outcome


class Portable:
    """Any pickler turns this into `value` on the other side, even if that holds a lambda.

    It uses cloudpickle, and also imports the submodules that the functions use. After `import
    PIL.Image`, a function refers only to `PIL`. cloudpickle finds such a submodule too, but not
    where it is named in a comprehension, a lambda or an inner function.
    """

    def __init__(self, value: Any, values: ModuleValues = "leave") -> None:
        self.value, self.values = value, values

    def __reduce__(self) -> Any:
        names, modules, file = set[str](), list[str](), io.BytesIO()
        search = None if self.values == "leave" else module_values.Search()

        class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
            def reducer_override(self, value: Any) -> Any:
                if type(value) is urls.UrlWithOptions:
                    return value.with_options()
                names.update(value.co_names if isinstance(value, CodeType) else ())
                modules.extend([value.__name__] if isinstance(value, ModuleType) else ())
                reduced = super().reducer_override(value)
                if search and callable(value):
                    search.visit(value, is_imported=reduced is NotImplemented)
                return reduced

        Pickler(file).dump(self.value)
        count = len(modules)
        for module in modules:  # The list grows as submodules are found.
            modules += sys.modules.keys() & {f"{module}.{name}" for name in names}
        sent, digests = b"", []
        if search and self.values == "send":
            sent = cloudpickle.dumps((search.values(), module_values.default_dtype()))
        elif search:
            digests = search.digests()
        return _load, (modules[count:], file.getvalue(), sent, digests)


def _load(modules: list[str], data: bytes, sent: bytes, digests: list[Any]) -> Any:
    for module in modules:
        importlib.import_module(module)
    value = pickle.loads(data)
    if sent:
        module_values.assign(*pickle.loads(sent))
    module_values.check(digests)
    return value
