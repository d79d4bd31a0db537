"""The stored form of a loader's place, and the checks that a stored one fits the loader.

With our own order it is the state of a Loader, and with torch's it has the same keys, so that
`iterstate show` prints it. "place" has the rest.
"""

import contextlib
import functools
import pickle
import types
from typing import Any, NamedTuple

from ....api.loader import Loader
from ....engine.resumable import Action, RestoreOptions
from ....engine.saved import SavedStage, flatten
from ....errors import MismatchError, need, warn
from ....sources.memory.iterable import OTHER_SHARDS, shards_of
from ....sources.memory.sample import sample_of, samples_differ
from ....store.objects import reachable
from . import format_2
from .owned import GLOBALS
from .reading import Memory, Progress, window_of

torch, _data = need("torch", "torch"), need("torch.utils.data", "torch")
_AGAIN = ", so its epoch starts again"


class Place(NamedTuple):
    """Where a loader stands: the snapshot that is saved, and that it can go back to."""

    epoch: int
    position: int
    is_open: bool  # Whether a pass is under way.
    is_dropped: bool  # Whether the script has let go of that pass's iterator.
    order: Any  # That pass's state, or else the order's.
    progress: Progress
    reader: Any  # The state of a map-style data set that is read without workers.
    memory: Memory
    draws: dict[str, Any]  # The states of the generators that the order has drawn from.
    notes: dict[str, Any]  # What a wrapper that reads ahead adds.


def identity_of(passes: Any) -> dict[str, Any]:
    """Return what a restore compares of torch's order. Ours has it in its pipeline."""
    if passes.is_seeded:
        return {}
    loader, owned, is_stream = passes.loader, passes.order.owned, passes.order.is_stream
    settings: dict[str, Any] = {"kind of data set": "iterable" if is_stream else "map-style"}
    settings |= {"batch_size": loader.batch_size, "drop_last": loader.drop_last}
    data: dict[str, Any] = {"shards": shards_of(loader.dataset)} if is_stream else {}
    for (_, name), value in () if is_stream else owned.first.items():
        if name in ("seed", "initial_seed", "shuffle") and isinstance(value, int):
            settings.setdefault(f"sampler's {name}", value)
    with contextlib.suppress(TypeError, NotImplementedError):  # It need not have a length.
        data = data or {"length": len(loader.dataset), "sample": sample_of(loader.dataset)}
    return {"settings": settings, "data": data, "split": _split(owned.objects.values())}


def stored(passes: Any, place: Place) -> dict[str, Any]:
    states, opened, ended, turn = place.progress
    workers = {number: pickle.loads(state) for number, state in states.items()}
    rest = place._asdict() | {"memory": place.memory._asdict(), "rank": _rank()}
    rest |= {"progress": (workers, sorted(opened), sorted(ended), turn), "seed": passes.seed}
    rest |= {"num_workers": passes.loader.num_workers, "window": window_of(passes.loader)}
    if passes.is_seeded:
        number, at = place.order if place.is_open else (place.order[0].epoch, place.order)
        return {**passes.order.next_pass._saved_form(at), "place": rest | {"order": number}}
    rest["draws_late"] = passes.order.draws_late
    stage = SavedStage("DataLoader", passes.identity["settings"], {}, place.position, None, [])
    shown = {"epoch": place.epoch, "position": place.position, "stages": flatten(stage)}
    return {**passes.identity, **shown, "altered": False, "excused": [], "place": rest}


def prepare(passes: Any, states: list[Any], options: RestoreOptions) -> Action:
    """Check the states, and return a function that loads this rank's."""
    is_seeded = "split" not in states[0]
    if "stages" in options.allow and (problem := _new_division(passes, states, options)):
        start = passes._snapshot()._replace(epoch=states[0]["epoch"], position=0, is_open=False)
        order = passes.order.state_between_passes() | {"epochs": [start.epoch]}
        make_place = functools.partial(start._replace, order=order)
    elif is_seeded != passes.is_seeded and not (is_seeded and passes.loader._own_order):
        orders = ["torch's", "that of seed= or group="][:: -1 if is_seeded else 1]
        raise MismatchError("its order was {}, and is now {}. Make it as it was".format(*orders))
    else:
        make_place, problem = (_seeded if is_seeded else _sampled)(passes, states, options)
        if problem and "data" not in options.allow:
            problem = problem.removesuffix(_AGAIN)
            raise MismatchError(f'{problem}. Put that right, or go on with allow={{"data"}}')
    if problem and options.changes is not None:
        options.changes.append(problem)

    def commit() -> None:
        passes.load(make_place())
        passes.checks.awaits_data &= "data" not in options.allow
        if problem:
            warn(f"restored although {problem}")

    return commit


def _new_division(passes: Any, states: list[Any], options: RestoreOptions) -> str:
    """Describe a DistributedSampler that is new, or whose seed was mended on any rank."""
    sampler: Any = None if passes.is_seeded else passes.order.iterable
    if type(sampler) is not _data.DistributedSampler or sampler.num_replicas == 1:
        return ""
    if not states[0].get("split"):
        return f"it has a DistributedSampler now{_AGAIN}"
    states = [*states, *(options.all_states() if options.all_states else ())]
    seeds = {state["settings"].get("sampler's seed") for state in states}
    return f"the sampler's seed has changed{_AGAIN}" if seeds - {sampler.seed} else ""


def _seeded(passes: Any, states: list[Any], options: RestoreOptions) -> tuple[Any, str]:
    # Before format 3 this order was the default, with the seed 0. Such a run keeps it.
    order = passes.order if passes.is_seeded else passes.loader._own_order()
    state = states[order.rank if len(states) == order.world_size else 0]
    saved = state.get("place") or format_2.seeded(state)
    _check_workers(passes, saved)
    ahead, number, problem = Loader(order.pipeline), saved["order"], ""
    try:
        load = ahead._prepare(states, options)
    except MismatchError as error:
        length = state["stages"][-2]["data"].get("_length", order.length)
        if length == order.length or error.allowance not in ("", "data"):
            raise
        problem = f"its data set had {length} samples and now has {order.length}{_AGAIN}"

    def make_place() -> Place:
        passes.use(order)
        ahead.set_epoch(number) if problem else load()
        is_open = saved["is_open"] and bool(ahead.position or ahead.epoch != number)
        at = (number, ahead._snapshot()) if is_open else ahead._snapshot()
        position = ahead.position or saved["position"] * is_open
        return _place(saved | {"is_open": is_open, "order": at, "position": position})

    return make_place, problem


def _sampled(passes: Any, states: list[Any], options: RestoreOptions) -> tuple[Any, str]:
    state, is_own = _own_state(passes, states)
    saved = state.get("place") or format_2.sampled(state, passes)
    if saved["rank"] != _rank() and not state["split"] and not saved["notes"]:
        warn(
            f"rank {_rank()} is loading a DataLoader's state from rank {saved['rank']}, which "
            "is right only if both read the same data. its.Gathered saves each rank's own"
        )
    before = state["settings"] | {"seed": saved["seed"]}
    present = passes.identity["settings"] | {"seed": passes.seed}
    if saved["seed"] == 0 and passes.seed is None:  # That was the default before format 3.
        del present["seed"]
    for name, now in present.items():
        if before.get(name, now) != now and (saved["is_open"] or name != "batch_size"):
            raise MismatchError(
                f"its {name} was {before[name]!r} and is now {now!r}. Put that back"
            )
    _check_workers(passes, saved)
    if not (is_own and options.is_own and saved["rank"] == _rank()):
        saved = saved | {"draws": {k: v for k, v in saved["draws"].items() if k not in GLOBALS}}
    extra = {"may_differ": True} if "data" in options.allow else {}
    problem, is_shorter = _data_problem(state["data"], passes.identity["data"])
    if saved["is_open"]:
        cursor = saved["order"] | ({} if is_own else {"digest": None})
        saved = saved | {"order": cursor | extra}
        # A data set's length may follow its epoch, which is set later. A read then compares.
        is_early = passes.reader and passes.reader.owned.with_epochs() and not problem
        if passes.reader and (is_shorter or not (is_early or _replays(passes, cursor))):
            problem = (problem or "its sampler gives other indices than when it was saved") + _AGAIN
            start = passes.order.state_between_passes() | {"epochs": cursor["start"]["epochs"]}
            saved |= {"is_open": False, "position": 0, "order": start, "is_dropped": False}

    def make_place() -> Place:
        passes.seed, passes.order.draws_late = saved["seed"], saved["draws_late"]
        return _place(saved, **extra)

    return make_place, problem


def _place(saved: dict[str, Any], **extra: bool) -> Place:
    states, opened, ended, turn = saved["progress"]
    states = {number: pickle.dumps(state | extra) for number, state in states.items()}
    progress = Progress(states, frozenset(opened), frozenset(ended), turn)
    place = Place(*(saved[name] for name in Place._fields))
    return place._replace(progress=progress, memory=Memory(**saved["memory"]))


def _own_state(passes: Any, states: list[Any]) -> tuple[Any, bool]:
    """Return the state to load, and whether it is of this rank's part of the data."""
    split = passes.identity["split"]
    (first, before), (rank, now) = (one or (0, 1) for one in (states[0]["split"], split))
    if before != now:
        raise MismatchError(
            f"its data was divided at world size {before}, and now at {now}. Resume at the "
            "saved world size (with group= in place of a sampler, it may change)"
        )
    if len(own := [state for state in states if state["split"] == split]) > 1:
        raise MismatchError("it holds the states of several ranks. Load this rank's own")
    # A DistributedSampler is at the same epoch and position on every rank.
    if not own and not isinstance(passes.order.iterable, _data.DistributedSampler):
        text = f"it was saved on rank {first}, and this is rank {rank}"
        raise MismatchError(f"{text}. Save each rank's state, as its.Gathered and Saver do")
    return (own or states)[0], bool(own)


def _data_problem(before: dict[str, Any], now: dict[str, Any]) -> tuple[str, bool]:
    """Say how the data differs, and whether samples are gone, which shifts the others."""
    if (old := before.get("length", 0)) != (new := now.get("length", 0)):
        return f"its data set had {old} samples and now has {new}", old > new
    if samples_differ(before.get("sample", {}), now.get("sample", {})):
        return "its data set has other items than when it was saved", False
    is_other = before.get("shards") and before["shards"] != now["shards"]
    return f"its stream {OTHER_SHARDS}" if is_other else "", False


def _replays(passes: Any, cursor: dict[str, Any]) -> bool:
    """Try a sampler's replay, and put it back. One that cannot go back is checked when read."""
    order = passes.order
    if cursor["anchor"][0] or cursor["start"]["before"] or order.owned.iterators():
        return True
    before = order.state_between_passes()
    try:
        return bool(order.resume(cursor))
    except MismatchError:
        return False
    finally:
        order.load_between_passes(before)
        if passes.current:  # It may share what has changed.
            passes.current.close()
            passes.current.indices.is_broken = True


def _check_workers(passes: Any, saved: dict[str, Any]) -> None:
    loader, before, why = passes.loader, saved["num_workers"], ""
    if before is None or (before, saved["window"]) == (loader.num_workers, window_of(loader)):
        return
    if passes.order.is_stream or saved["progress"][0] or saved["reader"]:
        why = "each worker has its own copy of the data set, with its own state"
    elif saved.get("draws_late") and saved["is_open"]:
        why = "its sampler draws from a global generator as the workers read ahead"
        if before == loader.num_workers:
            raise MismatchError(f"{why}. Set prefetch_factor={saved['window'] // before}")
    elif _asks_for_worker(reachable([loader.dataset, loader.collate_fn])):
        why = "the data set or collate_fn calls get_worker_info()"
    if why and before != loader.num_workers:
        text = f"it was saved with num_workers={before} and now has {loader.num_workers}"
        raise MismatchError(f"{text}, and {why}. Set num_workers={before}")


def _asks_for_worker(objects: Any) -> bool:
    codes = [one.__code__ for one in objects if isinstance(one, types.FunctionType)]
    for code in codes:
        codes += [inner for inner in code.co_consts if isinstance(inner, types.CodeType)]
    return any("get_worker_info" in code.co_names for code in codes)


def _rank() -> int:
    dist = torch.distributed
    return int(dist.get_rank()) if dist.is_available() and dist.is_initialized() else 0


def _split(objects: Any) -> tuple[int, int] | None:
    """Return the rank and world size that a sampler or stream divides its data by, if any."""
    names = ("rank", "num_replicas"), ("rank", "world_size"), ("process_index", "num_processes")
    for owner in objects:
        owner = vars(owner).get("_distributed") or owner  # Hugging Face keeps them there.
        for pair in names:
            rank, size = (getattr(owner, name, None) for name in pair)
            if type(rank) is int and type(size) is int:
                return rank, size
    return None
