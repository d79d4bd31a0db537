"""Pickling functions, tasks and results for another process."""

import importlib
import io
import pickle
import sys
from types import CodeType, ModuleType
from typing import Any

import cloudpickle

from ..store import frameworks, urls
from . import forwarding
from .job import Failed
from .worker import Outcome, Task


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


def dumps(code: Any) -> bytes:
    """Pickle a value that holds users' functions."""
    try:
        return pickle.dumps(Portable(code))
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

    def __init__(self, value: Any) -> None:
        self.value = value

    def __reduce__(self) -> Any:
        names, modules, file = set[str](), list[str](), io.BytesIO()

        class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
            def reducer_override(self, value: Any) -> Any:
                if type(value) is urls.UrlWithOptions:
                    return value.with_options()
                names.update(value.co_names if isinstance(value, CodeType) else ())
                modules.extend([value.__name__] if isinstance(value, ModuleType) else ())
                return super().reducer_override(value)

        Pickler(file).dump(self.value)
        count = len(modules)
        for module in modules:  # The list grows as submodules are found.
            modules += sys.modules.keys() & {f"{module}.{name}" for name in names}
        return _load, (modules[count:], file.getvalue())


def _load(modules: list[str], data: bytes) -> Any:
    for module in modules:
        importlib.import_module(module)
    return pickle.loads(data)
