"""Pickling a user's function for another process."""

import importlib
import io
import pickle
import sys
from types import CodeType, ModuleType
from typing import Any


def dumps(value: Any) -> bytes:
    return pickle.dumps(Portable(value))


class Portable:
    """Any pickler turns this into `value` on the other side, even if that holds a lambda.

    It uses cloudpickle, and also imports the submodules that the functions use. After `import
    PIL.Image`, a function refers only to `PIL`. cloudpickle finds such a submodule too, but not
    where it is named in a comprehension, a lambda or an inner function.
    """

    def __init__(self, value: Any) -> None:
        self.value = value

    def __reduce__(self) -> Any:
        import cloudpickle

        names, modules, file = set[str](), list[str](), io.BytesIO()

        class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
            def reducer_override(self, value: Any) -> Any:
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
