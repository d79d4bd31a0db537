"""Pickling functions, tasks and results for another process."""

import contextlib
import copy
import importlib
import io
import pickle
import sys
import weakref
from collections.abc import Callable, Iterator
from itertools import repeat
from types import CodeType, FunctionType, ModuleType
from typing import Any, TypeVar

import cloudpickle
import numpy as np
import xxhash

from ...engine import Context
from ...store import frameworks, urls
from . import forwarding, module_values
from .worker import Failed, ModuleValues, Outcome, Task

_LEAST_ELEMENTS = 4
_MOST_BYTES = 1 << 16  # A larger array is cheap to send alone, and stacking would only copy it.
T = TypeVar("T")


class DataPickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        if type(value) is urls.UrlWithOptions:
            return value.with_options()
        # torch's own pickling copies the whole storage, but it keeps a tensor's attributes.
        if frameworks.is_plain_tensor(value) and not vars(value):
            return frameworks.make_tensor, frameworks.tensor_parts(value, copy=False)
        return super().reducer_override(value)


@contextlib.contextmanager
def sending() -> Iterator[None]:
    """Turn any failure to pickle something for a worker into one error, with advice."""
    try:
        yield
    except Exception as error:
        text = f"a function, its data or an element cannot be sent to a worker process: {error}"
        raise TypeError(f'{text}. Use executor="thread"') from error


def dumps(code: Any, values: ModuleValues = "leave") -> bytes:
    """Pickle a value that holds users' functions."""
    with sending():
        return pickle.dumps(Portable(code, values))


def dumps_data(value: Any) -> bytes:
    DataPickler(file := io.BytesIO(), 5).dump(value)
    return file.getvalue()


def dumps_task(task: Task) -> bytes:
    with sending():
        return dumps_data(task)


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
                if reduced is NotImplemented and isinstance(value, FunctionType | type):
                    _check_is_imported(value.__module__)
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


def _check_is_imported(module: str) -> None:
    """Raise for a module whose import has not ended. Pickling on a thread would wait for that."""
    if getattr(getattr(sys.modules.get(module), "__spec__", None), "_initializing", False):
        raise ImportError(
            f"the module {module!r} reads the pipeline while it is being imported, so a worker "
            'would read it too. Put that code under `if __name__ == "__main__":`'
        )


def _load(modules: list[str], data: bytes, sent: bytes, digests: list[Any]) -> Any:
    for module in modules:
        importlib.import_module(module)
    value = pickle.loads(data)
    if sent:
        module_values.assign(*pickle.loads(sent))
    module_values.check(digests)
    return value


class Call:
    """Unpickling this gives the result of a call."""

    def __init__(self, function: Callable[..., Any], *arguments: Any) -> None:
        self.call = function, arguments

    def __reduce__(self) -> Any:
        return self.call


def by_column(values: list[Any]) -> Any:
    """Return something that unpickles as a list equal to `values`, only more quickly.

    Like elements are pickled as a few large arrays and not as many small ones. So small arrays of
    one shape and dtype come out as the rows of one array.
    """
    if len(values) < _LEAST_ELEMENTS or len(kinds := set(map(type, values))) > 1:
        return values
    first = values[0]
    if kinds == {np.ndarray} and first.ndim and 0 < first.nbytes <= _MOST_BYTES:
        forms = {(x.shape, x.dtype, x.flags.c_contiguous) for x in values}
        if forms == {(first.shape, first.dtype, True)} and first.dtype.kind in "biufc":
            return Call(list, np.array(values, first.dtype))
    elif kinds in ({dict}, {tuple}) and first and _has_arrays(first):
        if kinds == {tuple} and len(set(map(len, values))) == 1:
            parts = [by_column(list(part)) for part in zip(*values, strict=True)]
            return Call(list, Call(zip, *parts))
        keys = tuple(first)
        if kinds == {dict} and all(tuple(value) == keys for value in values):
            parts = [by_column([value[key] for value in values]) for key in keys]
            return Call(_dicts, keys, *parts) if all(type(key) is str for key in keys) else values
    return values


def _has_arrays(element: Any) -> bool:
    return np.ndarray in map(type, element.values() if type(element) is dict else element)


def _dicts(keys: tuple[str, ...], *columns: list[Any]) -> list[Any]:
    return list(map(dict, map(zip, repeat(keys), zip(*columns, strict=True))))


class _Versions(weakref.WeakKeyDictionary[Any, tuple[int, int, Any]]):
    """For each value: the epoch in which it was last pickled, its digest then, and its copy."""

    def close(self) -> None:
        self.clear()


def as_of_this_epoch(value: T, context: Context) -> T:
    """Return a copy of `value`, which is the same object in each epoch unless `value` has changed.

    A function may change between epochs, as through a global that it reads. Workers know a job or
    a bundle by its identity, so they are sent only a copy that is new.
    """
    versions, epoch = context.run.resource(_Versions, _Versions), context.passes[0]
    checked_in, digest, found = versions.get(value, (None, 0, None))
    if checked_in != epoch:
        present = 1
        with contextlib.suppress(TypeError):  # That error comes again when the value is sent.
            present = xxhash.xxh3_64_intdigest(dumps(value, "send"))
        found = found if present == digest else copy.copy(value)
        versions[value] = epoch, present, found
    return found  # type: ignore[no-any-return]
