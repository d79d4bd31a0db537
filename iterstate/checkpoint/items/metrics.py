"""The counts of torchmetrics metrics, which a module's `state_dict` leaves out.

Each rank counts its own batches, so these are never replicated, even if the module is.
"""

import sys
from collections.abc import Iterator
from typing import Any

from ...errors import quoted, warn
from ...store import frameworks, trees
from ...store.objects import is_a
from . import objects

# What some metrics change as they count, and do not declare as state.
_UNDECLARED = ("_update_count", "_num_vals_seen", "min_val", "max_val", "orig_dtype")
_GROUPING = ("_groups", "_groups_checked")  # Which members of a collection share their counts.
_BOOKKEEPING = ("_modules", "_parameters", "_buffers")
_MAX_ENTRIES = 1024  # A longer container holds data, and searching it would slow every save.


def counts_of(item: Any) -> dict[str, Any]:
    """Return the counts of every metric in a module, by its path. The tensors are not copies.

    `item` may also be an object whose attributes are modules. Anything else has no counts.
    """
    return {path: _describe(module) | _state(module) for path, module in _find(item)}


def load_counts(item: Any, counts: dict[str, Any]) -> None:
    """Load a result of `counts_of`. A metric that it lacks, or that has changed, is left alone."""
    for path, module in _find(item) if counts else ():
        if (saved := counts.get(path)) is None:
            continue
        if any(saved[key] != value for key, value in _describe(module).items()):
            name = quoted(path or type(module).__name__)
            warn(f"the metric {name} has changed since it was saved, so its counts are not loaded")
        elif _is(module, "MetricTracker"):  # `_find` goes on into the members that this adds.
            for name in list(module._modules)[saved["length"] :]:
                delattr(module, name)
            for _ in range(saved["length"] - len(module)):
                module.increment()
            module._increment_called = saved["started"]
        elif _is(module, "MetricCollection"):
            vars(module).update(trees.copy(saved["values"]), _state_is_copy=False)
        else:
            for name, value in saved["values"].items():
                on_cpu = module.compute_on_cpu and isinstance(value, list)
                vars(module)[name] = _copy_to(value, "cpu" if on_cpu else module.device)
            vars(module).update(_computed=None, _forward_cache=None, _cache=None, _is_synced=False)


def has_counted(counts: dict[str, Any]) -> bool:
    """Return whether any metric in a result of `counts_of` was updated since its last reset."""
    return any(one.get("shapes") and one["values"]["_update_count"] for one in counts.values())


def is_in(item: Any) -> bool:
    """Return whether the item is or holds a metric."""
    return next(_find(item), None) is not None


def _is(value: Any, *kinds: str) -> bool:
    return is_a(value, "torchmetrics", *kinds)


def _find(item: Any) -> Iterator[tuple[str, Any]]:
    """Yield the metrics, collections and trackers in an item, each before those that it holds."""
    seen = set[int]()

    def walk(value: Any, path: str) -> Iterator[tuple[str, Any]]:
        seen.add(id(value))
        if _is(value, "Metric", "MetricCollection", "MetricTracker"):
            yield path, value
        for key, part in _parts(value, is_item=value is item).items():
            may_hold = objects.is_module(part) or isinstance(part, dict | list | tuple)
            if may_hold and id(part) not in seen:
                yield from walk(part, f"{path}.{key}" if path else str(key))

    return walk(item, "") if "torchmetrics" in sys.modules else iter(())


def _parts(value: Any, is_item: bool) -> dict[Any, Any]:
    """Return what may be or hold a metric. A module may keep some in an ordinary list or dict."""
    if objects.is_module(value):
        own = {name: part for name, part in vars(value).items() if name not in _BOOKKEEPING}
        return dict(value._modules) | own
    if is_item:
        return objects.attributes_of(value)
    return (trees.branches(value) or {}) if 0 < len(value) <= _MAX_ENTRIES else {}


def _describe(module: Any) -> dict[str, Any]:
    """Return what has to be the same for saved counts to fit."""
    if _is(module, "MetricCollection"):
        return {"class": type(module).__name__, "members": list(module._modules)}
    defaults = vars(module).get("_defaults", {})
    shapes = {name: list(getattr(value, "shape", ())) for name, value in defaults.items()}
    return {"class": type(module).__name__, "shapes": shapes}


def _state(module: Any) -> dict[str, Any]:
    if _is(module, "MetricTracker"):
        return {"length": len(module), "started": module._increment_called}
    if _is(module, "MetricCollection"):
        return {"values": {name: vars(module)[name] for name in _GROUPING}}
    own = vars(module) | (module._cache if module._is_synced else {})  # This rank's, and no sum.
    names = *module._defaults, *_UNDECLARED
    return {"values": {name: own[name] for name in names if name in own}}


def _copy_to(value: Any, device: Any) -> Any:
    def move(leaf: Any) -> Any:
        return leaf.detach().to(device, copy=True) if frameworks.is_tensor(leaf) else leaf

    return trees.map_leaves(move, value)
