"""The epochs of a loader that follows torch's order, and all that a stream needs of an order."""

import pickle
from collections.abc import Callable, Iterator
from typing import Any

from ...engine.saved import SavedStage, flatten
from ...engine.state import RestoreOptions
from ...errors import MismatchError, need, warn
from ...sources.iterable import OTHER_SHARDS, shards_of
from .parts import GLOBALS, Parts

torch, _data = need("torch", "torch"), need("torch.utils.data", "torch")

_FIELDS = "epoch", "position", "is_under_way", "base_seed", "follows", "draws_late", "script_seed"


class StreamOrder:
    """The epochs of an iterable data set: their numbers, base seeds and `set_epoch` calls.

    Attributes:
        follows: Whether the script has been passing the loader's own epoch to `set_epoch`.
        leads: Whether the loader does that instead, as the script began to count from 0 again.
        script_seed: What the script seeded torch or the generator with. It seeds the transforms.
        left: The state in which the loader last left each global generator that decides its order.
    """

    has_methods = False  # Whether `parts` includes the results of state methods.

    def __init__(self, loader: Any, parts: Parts | None = None) -> None:
        self.parts = parts or Parts(loader.dataset, generator=loader.generator)
        self.epoch = self.position = 0
        self.is_under_way = self.follows = self.leads = self.draws_late = False
        self.base_seed: int | None = None
        self.script_seed: int | None = None
        self.start, self.left = b"", dict[str, Any]()
        self.told: list[int] = []  # The calls of set_epoch since a restore.
        self.restored: Any = None
        owners = [*self.parts.objects.values(), loader.dataset]
        self.owners = list({id(x): x for x in owners if hasattr(type(x), "set_epoch")}.values())
        self.split = _split(list(self.parts.objects.values()))
        self.settings = {"batch_size": loader.batch_size, "drop_last": loader.drop_last}
        self.settings["kind of data set"] = "map-style" if parts else "iterable"
        self.data: dict[str, Any] = {} if parts else {"shards": shards_of(loader.dataset)}

    def epochs_set(self) -> list[int | None]:
        epochs = (getattr(owner, "epoch", None) for owner in self.owners)
        return [epoch if type(epoch) is int else None for epoch in epochs]

    def set_epochs(self, epochs: list[int | None]) -> None:
        for owner, epoch, now in zip(self.owners, epochs, self.epochs_set(), strict=False):
            if epoch is not None and epoch != now:
                type(owner).set_epoch(owner, epoch)

    def tell_epoch(self, epoch: int) -> None:
        """Call `set_epoch` on the samplers and the data set."""
        for owner in self.owners:
            owner.set_epoch(epoch)

    def set_epoch(self, epoch: int) -> None:
        self.epoch, self.position, self.is_under_way = epoch, 0, False

    def finish(self, epoch: int) -> None:
        self.set_epoch(epoch + 1)

    def listen(self, on: bool) -> None:
        """Note the calls of `set_epoch` between a restore and the first batch."""
        for owner in (owner for owner in self.owners if hasattr(owner, "__dict__")):
            if on:
                vars(owner)["set_epoch"] = _Listener(owner, self.told)
            elif isinstance(vars(owner).get("set_epoch"), _Listener):
                del vars(owner)["set_epoch"]

    def resume(self, finishing: bool) -> str:
        """Say what the first loop after a restore does: "go on", "nothing" or "next epoch"."""
        self.listen(False)
        (saved, at_load), self.restored = self.restored, None
        self.check_globals(saved, at_load)
        if not self.told:
            return "go on"
        told, epoch = self.told[-1], self.epoch - finishing
        before = next((number for number in saved["epochs_set"] if number is not None), epoch)
        if self.follows and told < epoch:
            self.leads = True
        elif told > (epoch if self.follows else before):
            return "next epoch"
        elif told < before and self.is_under_way:
            warn(f"set_epoch({told}) is put off: the loader finishes the saved epoch, {before}")
        return "nothing" if finishing else "go on"

    def check_globals(self, saved: dict[str, Any], at_load: dict[str, Any]) -> None:
        """Deal with global generators that decide the order and that nobody has restored."""
        now = self.parts.read()
        for name, is_only_user in saved["uses"].items():
            if now[name] == at_load[name] != saved["draws"][name]:
                if is_only_user:
                    self.parts.write({name: saved["draws"][name]})
                else:
                    warn(
                        f"the loader's order depends on the global generator of {name}, which was "
                        "not restored, so later batches will differ. Save an its.GlobalRNG() too"
                    )

    def begin(self, loader: Any) -> None:
        """Start the epoch as torch's iterator does, or get ready to go on with it."""
        if self.is_under_way:
            self.go_on(loader)
            return
        if self.leads:
            self.tell_epoch(self.epoch)
        self.follows = self.epoch in self.epochs_set()
        self.start, self.start_epochs = self.parts.capture(self.has_methods), self.epochs_set()
        self.start_epoch(loader)
        self.is_under_way = True

    def start_epoch(self, loader: Any) -> None:
        self.draw_base_seed(loader)
        if loader.num_workers and loader.generator is None and not loader.persistent_workers:
            self.left["torch"] = self.parts.read()["torch"]

    def draw_base_seed(self, loader: Any) -> None:
        if self.base_seed is None or not loader.persistent_workers:
            seed = torch.empty((), dtype=torch.int64).random_(generator=loader.generator)
            self.base_seed = seed.item()

    def go_on(self, loader: Any) -> None:
        self.set_epochs(self.start_epochs)

    def tasks(self) -> Iterator[Any]:
        while True:
            yield None

    def advance(self) -> bool:
        self.position += 1
        return False

    def snapshot(self) -> dict[str, Any]:
        now = self.parts.read()
        uses = {name: now[name] == state for name, state in self.left.items() if name in GLOBALS}
        state = {name: getattr(self, name) for name in _FIELDS} | {"uses": uses}
        state["draws"] = {name: now[name] for name in now if name in uses or name not in GLOBALS}
        if self.is_under_way:
            return state | {"parts": self.start, "epochs_set": self.start_epochs}
        epochs = self.epochs_set()
        return state | {"parts": self.parts.capture(self.has_methods), "epochs_set": epochs}

    def rewind(self, snapshot: dict[str, Any]) -> None:
        vars(self).update({name: snapshot.get(name, 0) for name in _FIELDS})
        self.start, self.start_epochs = snapshot["parts"], snapshot["epochs_set"]
        self.parts.put_back(self.start)
        self.set_epochs(self.start_epochs)
        self.parts.write({k: v for k, v in snapshot["draws"].items() if k not in GLOBALS})
        uses = snapshot["uses"].items()
        self.left = {name: snapshot["draws"][name] if alone else None for name, alone in uses}

    def saved_form(self, snapshot: dict[str, Any]) -> dict[str, Any]:
        fixed: dict[str, Any] = {"settings": self.settings, "split": self.split, "data": self.data}
        # With these it is also the state of a Loader with one stage, which `iterstate show` prints.
        stage = SavedStage("DataLoader", self.settings, {}, snapshot["position"], None, [])
        fixed |= {"stages": flatten(stage), "altered": False, "excused": [], "rank": _rank()}
        return snapshot | fixed | {"parts": pickle.loads(snapshot["parts"])}

    def shards(self) -> Any:
        return [(self.split,) if self.split else ()]

    def prepare(self, states: list[Any], options: RestoreOptions) -> tuple[Any, Callable[[], None]]:
        """Check the states, and return the one that is this rank's and a function that loads it."""
        if any("split" not in state for state in states):
            raise MismatchError(
                "it was saved without a sampler, a generator or an iterable data set, and now has "
                "one, which a trainer may have added. Make the loader as it was"
            )
        state = self.own_state(states)
        for name, now in self.settings.items():
            if (before := state["settings"].get(name)) != now:
                raise MismatchError(f"its {name} was {before!r} and is now {now!r}. Put that back")
        is_other_rank = state.get("rank", _rank()) != _rank()
        if is_other_rank and not self.split and not state.get("notes"):  # Those are a dispatcher's.
            warn(
                f"rank {_rank()} is loading a DataLoader's state from rank {state['rank']}, which "
                "is right only if both read the same data. its.Gathered saves each rank's own"
            )
        snapshot = self.checked(state | {"parts": pickle.dumps(state["parts"])}, options)
        return state, lambda: self.go_on_from(snapshot)

    def go_on_from(self, snapshot: dict[str, Any]) -> None:
        self.rewind(snapshot)
        self.restored, self.told, self.leads = (snapshot, self.parts.read()), [], False
        self.listen(True)

    def own_state(self, states: list[Any]) -> Any:
        before, now = ((split or (0, 1))[1] for split in (states[0]["split"], self.split))
        if before != now:
            raise MismatchError(
                f"its data was divided at world size {before}, and now at {now}. Resume at the "
                "saved world size (with group= in place of a sampler, it may change)"
            )
        if own := [state for state in states if state["split"] == self.split]:
            if len(own) > 1:
                raise MismatchError("it holds the states of several ranks. Load this rank's own")
            return own[0]
        if not self.suits_all_ranks(states[0]):
            text = f"it was saved on rank {states[0]['split'][0]}, and this is rank {self.rank()}"
            raise MismatchError(f"{text}. Save each rank's state, as its.Gathered and Saver do")
        return states[0]

    def rank(self) -> int:
        return (self.split or (0, 1))[0]

    def suits_all_ranks(self, state: dict[str, Any]) -> bool:
        return False

    def checked(self, snapshot: dict[str, Any], options: RestoreOptions) -> dict[str, Any]:
        before, now = snapshot["data"].get("shards"), self.data["shards"]
        refuse_data(f"its stream {OTHER_SHARDS}" if before and before != now else "", options)
        return snapshot


def refuse_data(problem: str, options: RestoreOptions) -> None:
    if problem and "data" not in options.allow:
        raise MismatchError(f'{problem}. Put that right, or go on with allow={{"data"}}')
    if problem:
        if options.changes is not None:
            options.changes.append(problem)
        warn(f"restored although {problem}")


class _Listener:
    """Stands in for an object's `set_epoch`, and notes the calls."""

    def __init__(self, owner: Any, calls: list[int]) -> None:
        self.owner, self.calls = owner, calls

    def __call__(self, epoch: int, *args: Any, **kwargs: Any) -> Any:
        self.calls.append(epoch)
        return type(self.owner).set_epoch(self.owner, epoch, *args, **kwargs)


def _rank() -> int:
    dist = torch.distributed
    return dist.get_rank() if dist.is_available() and dist.is_initialized() else 0


def _split(objects: list[Any]) -> tuple[int, int] | None:
    """Return the rank and world size that a sampler or stream divides its data by, if any."""
    names = ("rank", "num_replicas"), ("rank", "world_size"), ("process_index", "num_processes")
    for owner in objects:
        owner = getattr(owner, "_distributed", None) or owner  # Hugging Face keeps them there.
        for pair in names:
            rank, size = (getattr(owner, name, None) for name in pair)
            if type(rank) is int and type(size) is int:
                return rank, size
    return None
