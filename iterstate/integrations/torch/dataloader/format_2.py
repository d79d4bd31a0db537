"""Reading the states that formats 1 and 2 stored for a DataLoader, as today's "place"."""

from typing import Any

from .owned import GLOBALS


def seeded(state: dict[str, Any]) -> dict[str, Any]:
    readers = state.get("readers", {})
    workers = {n: {"draws": {}, "dataset": one} for n, one in readers.get("states", {}).items()}
    reader = None if readers.get("num_workers") else workers.pop(0, None)
    where = readers.get("opened", []), readers.get("ended", []), readers.get("turn", 0)
    place = {"epoch": state["epoch"], "position": state["position"], "order": state["epoch"]}
    place |= {"is_open": state["position"] > 0, "is_dropped": False, "draws": {}, "reader": reader}
    place |= {"progress": (workers, *where), "memory": {"finishing": state.get("finishing", False)}}
    place |= {name: readers.get(name) for name in ("num_workers", "window")}
    return place | {"notes": state.get("notes", {}), "rank": state.get("rank", 0)}


def sampled(state: dict[str, Any], passes: Any) -> dict[str, Any]:
    place, is_open = seeded(state), state["is_under_way"]
    start = {"parts": state["parts"], "epochs": state["epochs_set"], "before": None, "items": None}
    cursor = {"start": start, "anchor": (None, 0, 0, 0), "iter_calls": 0, "steps": 0, "log": ()}
    cursor |= {"delivered": 0, "digest": None, "has_ended": False, "moved": [], "drawn_ahead": []}
    if passes.order.is_stream:
        readers, (_, *where) = state["readers"]["states"].items(), place["progress"]
        workers = {number: cursor | _stream(reader, start) for number, reader in readers}
        if not place["num_workers"] and workers:
            is_open &= bool(where[0])
            cursor = workers.pop(0)
            start = start | {"before": cursor | {"digest": None}}
        place |= {"progress": (workers, *where), "reader": None}
    elif is_open:
        cursor |= _sampler(state["sampler"], state["position"], passes.loader._auto_collation)
    seed, script_seed = state["settings"].get("seed", passes.seed), state.get("script_seed", 0)
    fixed = () if script_seed is None or seed is None else (seed, script_seed)
    place["memory"] |= {"base_seed": state["base_seed"], "follows": state["follows"]}
    place["memory"] |= {"fixed_seeds": fixed[: 1 + bool(script_seed)]}
    # A global generator was restored only if nothing else had drawn from it.
    draws = {k: v for k, v in state["draws"].items() if k not in GLOBALS or state["uses"][k]}
    place |= {"is_open": is_open, "order": cursor if is_open else start, "draws": draws}
    return place | {"seed": seed, "draws_late": state["draws_late"]}


def _stream(reader: dict[str, Any], start: dict[str, Any]) -> dict[str, Any]:
    """Its steps and its digest count from the anchor."""
    start = start | {"parts": reader["parts"]} | ({"epochs": []} if reader["ended"] else {})
    cursor = {name: reader[name] for name in ("steps", "log", "digest", "draws")}
    cursor |= {"start": start, "anchor": (reader["states"], 0, 0, 0)}
    return cursor | {"delivered": reader["steps"], "has_ended": reader["ended"]}


def _sampler(saved: dict[str, Any], position: int, is_batched: bool) -> dict[str, Any]:
    """With state methods, it has their results after the read-ahead, and those batches."""
    cursor = {name: saved[name] for name in ("iter_calls", "steps", "log", "digest")}
    if saved["methods"]:
        own, inner, pending, cursor["has_ended"] = saved["methods"]
        states = {k: v for k, v in {"dataset": own, "iterator": inner}.items() if v is not None}
        cursor["anchor"] = states, saved["steps"], position + len(pending), saved["digest"] or 0
        ahead = [(batch if is_batched else batch[0], digest) for batch, digest in pending]
        cursor |= {"drawn_ahead": ahead, "log": ()}
    return cursor | {"delivered": position}
