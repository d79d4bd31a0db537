"""The order of a map-style loader with a sampler or a generator, which is the same as torch's."""

import pickle
from collections import deque
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

import xxhash

from ...engine import draws
from ...engine.state import RestoreOptions
from ...errors import need, warn
from ...sources.sample import sample_of
from .parts import GLOBALS, Parts, Recorder, has_state
from .stream_order import StreamOrder, refuse_data

torch, _data = need("torch", "torch"), need("torch.utils.data", "torch")

_END: Any = object()
# Watching the generators takes time, and these draw nothing from them after their first index.
_DRAW_ONLY_AT_FIRST = _data.DistributedSampler, _data.RandomSampler, _data.WeightedRandomSampler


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
        for (_, name), value in self.parts.first.items():
            if name in ("seed", "initial_seed", "shuffle") and isinstance(value, int):
                self.settings.setdefault(f"sampler's {name}", value)
        if hasattr(type(loader.dataset), "__len__"):
            self.data = {"length": len(loader.dataset), "sample": sample_of(loader.dataset)}
        self.is_plain_batches = type(self.sampler) is _data.BatchSampler
        self.source = self.sampler.sampler if self.is_plain_batches else self.sampler
        kind, has_generator = type(self.source), getattr(self.source, "generator", None) is not None
        self.draws_only_at_first = kind in _DRAW_ONLY_AT_FIRST and not has_generator
        self.pending: deque[Any] = deque()  # (indices, hash) of what is drawn and not delivered.
        self.saved: Any = None  # The snapshot that the sampler has yet to be brought to.
        self.is_drawing, self.iterator = False, None

    def start_epoch(self, loader: Any) -> None:
        if self.script_seed is None:
            self.script_seed = (loader.generator or torch).initial_seed()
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
            if self.draws_only_at_first and recorder.steps > self.iter_calls:
                self.step()
                recorder.steps += 1
            else:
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
        seeds = [self.seed, self.script_seed] if self.script_seed else [self.seed]
        key, number = draws.make_key("DataLoader", *seeds, self.epoch), self.position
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

    def prepare(self, states: list[Any], options: RestoreOptions) -> tuple[Any, Callable[[], None]]:
        """With `allow={"stages"}`, a DistributedSampler that is new or reseeded starts again."""
        if "stages" not in options.allow or not (change := self.new_division(states, options)):
            return super().prepare(states, options)
        epoch, text = states[0]["epoch"], f"{change}, so the epoch starts again"
        fresh = {"epoch": epoch, "position": 0, "is_under_way": False, "sampler": None}

        def commit() -> None:
            self.tell_epoch(epoch)
            self.go_on_from(self.snapshot() | fresh | {"epochs_set": self.epochs_set()})
            if options.changes is not None:
                options.changes.append(text)
            warn(f"restored although {text}")

        return {}, commit

    def new_division(self, states: list[Any], options: RestoreOptions) -> str:
        if type(self.source) is not _data.DistributedSampler or self.source.num_replicas == 1:
            return ""
        if not states[0].get("split"):
            return "it has a DistributedSampler now"
        states = [*states, *(options.all_states() if options.all_states else ())]
        seeds = {state["settings"].get("sampler's seed") for state in states}
        return "the sampler's seed has changed" if seeds - {self.source.seed} else ""

    def suits_all_ranks(self, state: dict[str, Any]) -> bool:
        """A plain DistributedSampler is at the same epoch and position on every rank."""
        return type(self.source) is _data.DistributedSampler and not state["draws"]

    def checked(self, snapshot: dict[str, Any], options: RestoreOptions) -> dict[str, Any]:
        snapshot, data = _converted(snapshot, pickle.dumps), snapshot["data"]
        if snapshot["split"] != self.split:  # Another rank may have had another seed.
            snapshot = snapshot | {"script_seed": torch.initial_seed()}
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
        refuse_data(problem, options)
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


def _converted(state: dict[str, Any], convert: Callable[[Any], Any]) -> dict[str, Any]:
    """Pickle only copies states within a run. What is stored is the values themselves."""
    if not (sampler := state["sampler"]) or not sampler["methods"]:
        return state
    return state | {"sampler": sampler | {"methods": convert(sampler["methods"])}}


def _length(sampler: Any) -> int | None:
    try:
        return len(sampler)
    except (TypeError, NotImplementedError, OverflowError):
        return None


def _text(index: Any) -> str:
    """Describe indices in a way that is the same in every process."""
    if isinstance(index, list | tuple):
        return ",".join([f"{part}" if type(part) is int else _text(part) for part in index])
    if hasattr(index, "tolist"):
        return _text(index.tolist())
    return ascii(index) if isinstance(index, int | float | str | bytes | slice) else ""
