"""Pickling a user's function for another process."""

import importlib
import io
import pickle
import sys
from types import CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle


def dumps(value: Any) -> bytes:
    """Like `cloudpickle.dumps`, but loading also imports the submodules that the functions use.

    After `import PIL.Image`, a function refers only to `PIL`. cloudpickle finds such a submodule
    too, but not where it is named in a comprehension, a lambda or an inner function.
    """
    file = io.BytesIO()
    pickler = _Pickler(file)
    pickler.dump(value)
    return pickle.dumps(_WithImports(sorted(pickler.submodules), file.getvalue()))


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.submodules: set[str] = set()

    def reducer_override(self, value: Any) -> Any:
        reduced = super().reducer_override(value)
        if type(value) is FunctionType and reduced is not NotImplemented:  # It goes by value.
            names = _names_in(value.__code__)
            used = [value.__globals__.get(name) for name in names]
            used += [cell.cell_contents for cell in value.__closure__ or () if _is_set(cell)]
            packages = [module.__name__ for module in used if isinstance(module, ModuleType)]
            for package in packages:  # The list grows as submodules are found.
                found = sys.modules.keys() & {f"{package}.{name}" for name in names}
                self.submodules |= found
                packages += found
        return reduced


def _is_set(cell: Any) -> bool:
    try:
        return cell.cell_contents is not None
    except ValueError:
        return False


def _names_in(code: CodeType) -> set[str]:
    inner = [_names_in(constant) for constant in code.co_consts if isinstance(constant, CodeType)]
    return set(code.co_names).union(*inner)


class _WithImports:
    def __init__(self, modules: list[str], data: bytes) -> None:
        self.modules, self.data = modules, data

    def __reduce__(self) -> Any:
        return _load, (self.modules, self.data)


def _load(modules: list[str], data: bytes) -> Any:
    for module in modules:
        importlib.import_module(module)
    return pickle.loads(data)
