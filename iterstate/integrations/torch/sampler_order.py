"""The order of a loader with a sampler, a generator or a stream, which is the same as torch's."""

import pickle
from collections import deque
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

import xxhash

from ...engine import draws
from ...engine.state import RestoreOptions
from ...errors import MismatchError, need, warn
from ...sources.sample import sample_of
from .parts import GLOBALS, Parts, Recorder, has_state

torch, _data = need("torch", "torch"), need("torch.utils.data", "torch")

_END: Any = object()
_FIELDS = "epoch", "position", "is_under_way", "base_seed", "follows", "draws_late"


class StreamOrder:
    """The epochs of an iterable data set: their numbers, base seeds and `set_epoch` calls.

    Attributes:
        follows: Whether the script has been passing the loader's own epoch to `set_epoch`.
        leads: Whether the loader does that instead, as the script began to count from 0 again.
        left: The state in which the loader last left each global generator that decides its order.
    """

    has_methods = False  # Whether `parts` includes the results of state methods.

    def __init__(self, loader: Any, parts: Parts | None = None) -> None:
        self.parts = parts or Parts(loader.dataset, generator=loader.generator)
        self.epoch = self.position = 0
        self.is_under_way = self.follows = self.leads = self.draws_late = False
        self.base_seed: int | None = None
        self.start, self.left = b"", dict[str, Any]()
        self.told: list[int] = []  # The calls of set_epoch since a restore.
        self.restored: Any = None
        owners = [*self.parts.objects.values(), loader.dataset]
        self.owners = list({id(x): x for x in owners if hasattr(type(x), "set_epoch")}.values())
        self.split = _split(list(self.parts.objects.values()))
        self.settings = {"batch_size": loader.batch_size, "drop_last": loader.drop_last}
        self.settings["kind of data set"] = "map-style" if parts else "iterable"
        self.data: dict[str, Any] = {}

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
        vars(self).update({name: snapshot[name] for name in _FIELDS})
        self.start, self.start_epochs = snapshot["parts"], snapshot["epochs_set"]
        self.parts.put_back(self.start)
        self.set_epochs(self.start_epochs)
        self.parts.write({k: v for k, v in snapshot["draws"].items() if k not in GLOBALS})
        uses = snapshot["uses"].items()
        self.left = {name: snapshot["draws"][name] if alone else None for name, alone in uses}

    def saved_form(self, snapshot: dict[str, Any]) -> dict[str, Any]:
        fixed = {"settings": self.settings, "split": self.split, "data": self.data}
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
        snapshot = self.checked(state | {"parts": pickle.dumps(state["parts"])}, options)

        def commit() -> None:
            self.rewind(snapshot)
            self.restored, self.told, self.leads = (snapshot, self.parts.read()), [], False
            self.listen(True)

        return state, commit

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
        return snapshot


class SamplerOrder(StreamOrder):
    """Draws from a sampler when torch would, and restores it by its state methods or by a replay.

    A replay makes indices and reads no data. A running hash of the indices shows whether it gave
    the same ones, and also seeds the random transforms.
    """

    has_methods = True

    def __init__(self, loader: Any) -> None:
        self.sampler, self.is_batched = loader._index_sampler, loader._auto_collation
        super().__init__(loader, Parts(self.sampler, loader.dataset, loader.generator))
        self.settings["seed"] = self.seed = loader.seed
        if hasattr(type(loader.dataset), "__len__"):
            self.data = {"length": len(loader.dataset), "sample": sample_of(loader.dataset)}
        self.is_plain_batches = type(self.sampler) is _data.BatchSampler
        self.source = self.sampler.sampler if self.is_plain_batches else self.sampler
        self.pending: deque[Any] = deque()  # (indices, hash) of what is drawn and not delivered.
        self.saved: Any = None  # The snapshot that the sampler has yet to be brought to.
        self.is_drawing, self.iterator = False, None

    def start_epoch(self, loader: Any) -> None:
        # With new workers, torch calls iter() on the sampler a second time.
        kept = loader.persistent_workers and self.base_seed is not None
        self.iter_calls = 0 if self.is_plain_batches else 1 + bool(loader.num_workers and not kept)
        self.reset(Recorder(self.parts))
        self.saved = None
        if self.iter_calls:
            self.recorder.run(self.step)
        self.draw_base_seed(loader)
        if self.iter_calls == 2:
            self.recorder.run(self.step)
        self.length = _length(self.sampler)

    def reset(self, recorder: Recorder) -> None:
        self.recorder, self.iterator, self.digest, self.steps = recorder, None, 0, 0
        self.is_exhausted = False
        self.pending.clear()

    def step(self) -> None:
        """Make one call on the sampler."""
        self.steps += 1
        if self.steps <= self.iter_calls or self.iterator is None:
            self.iterator = iter(self.source)
            if self.steps <= self.iter_calls:
                return
        if self.is_plain_batches:
            indices = list(islice(self.iterator, self.sampler.batch_size))
            is_short = len(indices) < self.sampler.batch_size
            indices = _END if not indices or (is_short and self.sampler.drop_last) else indices
            self.is_exhausted = is_short
        else:
            indices = next(self.iterator, _END)
            self.is_exhausted = indices is _END
        if indices is not _END:
            indices = list(indices) if self.is_batched else [indices]
            self.digest = xxhash.xxh3_64_intdigest(_text(indices).encode(), self.digest)
            self.pending.append((indices, self.digest))

    def draw(self) -> None:
        recorder, self.is_drawing = self.recorder, True
        left = dict(recorder.left)
        try:
            recorder.run(self.step)
        except BaseException:
            self.is_drawing = False
            self.saved = self.sampler_state(methods=False)  # Its iterator cannot go on.
            raise
        self.is_drawing = False
        if recorder.left != left:
            self.draws_late |= recorder.steps > self.iter_calls + 1 and any(
                recorder.left.get(name) != left.get(name) for name in GLOBALS
            )
        self.left.update(recorder.left)

    def go_on(self, loader: Any) -> None:
        self.length = _length(self.sampler)
        if self.saved:
            self.bring_back(self.saved, self.start, self.start_epochs, self.position)
            self.saved = None

    def bring_back(self, saved: Any, start: bytes, epochs: Any, position: int) -> None:
        self.iter_calls = saved["iter_calls"]
        self.reset(Recorder(self.parts, saved["log"], saved["steps"]))
        self.set_epochs(epochs)
        if not saved["methods"]:
            self.parts.put_back(start)
            delivered = position

            def step() -> None:
                nonlocal delivered
                self.step()
                if delivered and self.pending:
                    delivered -= 1
                    self.pending.popleft()

            self.recorder.replay(step)
            return
        state, iterator_state, pending, self.is_exhausted = pickle.loads(saved["methods"])
        self.steps, self.digest, self.recorder.left = (
            saved["steps"],
            saved["digest"],
            dict(saved["left"]),
        )
        self.pending.extend(pending)
        with self.parts.generators_kept():
            if has_state(self.source):
                self.source.load_state_dict(state)
            if not self.is_exhausted:
                self.iterator = iter(self.source)
                if iterator_state is not None:
                    self.iterator.load_state_dict(iterator_state)

    def tasks(self) -> Iterator[Any]:
        key, number = draws.make_key("DataLoader", self.seed, self.epoch), self.position
        while True:
            if number - self.position == len(self.pending) and not self.is_exhausted:
                self.draw()
            if number - self.position == len(self.pending):
                return
            indices, digest = self.pending[number - self.position]
            number += 1
            yield key, indices, digest

    def advance(self) -> bool:
        if self.position + 1 == self.length and len(self.pending) == 1 and not self.is_exhausted:
            self.draw()  # A sampler's len() may be too low.
        self.pending.popleft()
        self.position += 1
        return self.position == self.length and not self.pending

    def sampler_state(self, methods: bool = True) -> dict[str, Any]:
        recorder = self.recorder
        state = {"log": recorder.log, "steps": recorder.steps, "iter_calls": self.iter_calls}
        state |= {"digest": self.digest, "methods": None, "left": {}}
        of_iterator = has_state(self.iterator) and self.iterator is not self.source
        if methods and self.iterator is not None and (has_state(self.source) or of_iterator):
            if self.is_drawing:
                raise RuntimeError("the state cannot be taken while the sampler is running")
            own = self.source.state_dict() if has_state(self.source) else None
            path = ".sampler" if self.is_plain_batches else ""
            # A state that has not changed since the epoch began does not hold the position.
            if of_iterator or pickle.dumps(own) != pickle.dumps(
                pickle.loads(self.start)[1].get(path)
            ):
                inner = self.iterator.state_dict() if of_iterator else None
                states = own, inner, list(self.pending), self.is_exhausted
                state |= {"methods": pickle.dumps(states), "left": dict(recorder.left)}
        return state | {"digest": None} if self.is_drawing else state

    def snapshot(self) -> dict[str, Any]:
        sampler = (self.saved or self.sampler_state()) if self.is_under_way else None
        return super().snapshot() | {"sampler": sampler}

    def rewind(self, snapshot: dict[str, Any]) -> None:
        super().rewind(snapshot)
        self.saved = snapshot["sampler"]

    def saved_form(self, snapshot: dict[str, Any]) -> dict[str, Any]:
        return _converted(super().saved_form(snapshot), pickle.loads)

    def suits_all_ranks(self, state: dict[str, Any]) -> bool:
        """A plain DistributedSampler is at the same epoch and position on every rank."""
        return type(self.source) is _data.DistributedSampler and not state["draws"]

    def checked(self, snapshot: dict[str, Any], options: RestoreOptions) -> dict[str, Any]:
        snapshot, data = _converted(snapshot, pickle.dumps), snapshot["data"]
        before, now = data.get("sample", {}), self.data.get("sample", {})
        problem = ""
        if (length := data.get("length")) != self.data.get("length"):
            problem = f"its data set had {length} samples and now has {self.data.get('length')}"
        elif any(before[name] != now[name] for name in before.keys() & now.keys()):
            problem = "its data set has other items than when it was saved"
        elif (saved := snapshot["sampler"]) and not saved["methods"]:
            is_own = snapshot["split"] == self.split and saved["digest"] is not None
            if is_own and self.replayed_digest(snapshot) != saved["digest"]:
                problem = (
                    "its sampler gives other indices than when it was saved, so it has other "
                    "settings or an unseeded generator"
                )
        if problem and "data" not in options.allow:
            raise MismatchError(f'{problem}. Put that right, or go on with allow={{"data"}}')
        if problem:
            warn(f"restored although {problem}")
        return snapshot

    def replayed_digest(self, snapshot: dict[str, Any]) -> int:
        """Replay a saved epoch on the side, and put the sampler back as it was."""
        trial = object.__new__(SamplerOrder)
        vars(trial).update(vars(self), pending=deque())
        present = self.snapshot()
        try:
            start = snapshot["parts"], snapshot["epochs_set"], snapshot["position"]
            trial.bring_back(snapshot["sampler"], *start)
        finally:
            self.rewind(present)
        return trial.digest


class _Listener:
    """Stands in for an object's `set_epoch`, and notes the calls."""

    def __init__(self, owner: Any, calls: list[int]) -> None:
        self.owner, self.calls = owner, calls

    def __call__(self, epoch: int, *args: Any, **kwargs: Any) -> Any:
        self.calls.append(epoch)
        return type(self.owner).set_epoch(self.owner, epoch, *args, **kwargs)


def _converted(state: dict[str, Any], convert: Callable[[Any], Any]) -> dict[str, Any]:
    """Pickle only copies states within a run. What is stored is the values themselves."""
    if not (sampler := state["sampler"]) or not sampler["methods"]:
        return state
    return state | {"sampler": sampler | {"methods": convert(sampler["methods"])}}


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


def _length(sampler: Any) -> int | None:
    try:
        return len(sampler)
    except (TypeError, NotImplementedError, OverflowError):
        return None


def _text(index: Any) -> str:
    """Describe indices in a way that is the same in every process."""
    if isinstance(index, list | tuple):
        return ",".join([str(part) if type(part) is int else _text(part) for part in index])
    if hasattr(index, "tolist"):
        return _text(index.tolist())
    return ascii(index) if isinstance(index, int | float | str | bytes | slice) else ""
