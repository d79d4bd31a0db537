"""Sources whose elements only stand for records: paths, and numbers that a function looks up.

The audit follows those paths and numbers. Two of them stand for the same records only if they go
through the same functions.
"""

import functools
from collections.abc import Hashable
from types import BuiltinMethodType, FunctionType, MethodType, MethodWrapperType
from typing import Any

from .places import Place

_DEEPEST = 4


def function_key(value: Any, depth: int = 0) -> Hashable:
    """Return a key that two live functions share only if they run one code on the same objects."""
    if value is None or type(value) in (str, bytes, int, float, bool):
        return type(value).__name__, value
    code: Any
    if isinstance(value, MethodType | BuiltinMethodType | MethodWrapperType):
        code, used = value.__name__, [value.__self__, getattr(value, "__func__", None)]
    elif isinstance(value, functools.partial):
        code, used = tuple(value.keywords), [value.func, *value.args, *value.keywords.values()]
    elif isinstance(value, FunctionType):
        code = id(value.__code__), id(value.__globals__)
        try:
            used = [cell.cell_contents for cell in value.__closure__ or ()]
        except ValueError:  # A variable that it uses has no value yet.
            return id(value)
        used += [*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()]
    else:
        return id(value)
    if depth == _DEEPEST:
        return id(value)
    return code, *(function_key(one, depth + 1) for one in used)


def lookups(source: Place) -> list[Place]:
    """Return the stages whose functions may turn a source's paths or numbers into records."""
    if source.is_opener or not (source.role.gives_paths or source.recipe.kind == "range"):
        return []
    return [p for p in source.downstream() if p.role.may_read_files or p.recipe.kind == "scan"]


def differs_by_rank(source: Place) -> bool:
    """Return whether a path or a number may stand for other records on each rank or lane."""
    found = lookups(source)
    return bool(found) and any(len(place.functions) > 1 for place in found[0].downstream())


def give_same_records(ours: Place, theirs: Place) -> bool:
    """Return whether an element that both sources give is sure to bring the same records."""
    chains = lookups(ours), lookups(theirs)
    if not all(chains):
        return not any(chains)
    for source, chain in zip((ours, theirs), chains, strict=True):
        spreading = [place for place in chain if place.role.expands or source.role.gives_paths]
        if spreading and any(place.selects for place in spreading[0].downstream()):
            return False
    pairs = zip(*chains, strict=False)  # One may go on, as training does to augment.
    return all(len(one.functions | other.functions) <= 1 for one, other in pairs)
