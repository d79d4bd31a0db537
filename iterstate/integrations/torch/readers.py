"""The readers, which turn tasks into batches. One runs in each worker, or one in the trainer.

A reader answers a task with a batch and its own state after that batch, so the trainer always holds
the state that belongs to the last batch that it delivered. It also says whether it seeds random
transforms.
"""

import pickle
from itertools import islice
from typing import Any

import xxhash

from ...errors import MismatchError, warn
from ...sources.iterable import _hugging_face_steps
from ...sources.sample import _digest
from .fetch import Fetch
from .parts import GLOBALS, Parts, Recorder, has_state, is_hugging_face

END = "iterstate: the end of the stream"


class MapReader:
    """Reads a map-style data set. Its state is that of the data set's state methods, if any."""

    def __init__(self, fetch: Fetch) -> None:
        self.fetch, self.dataset, self.is_new = fetch, fetch.dataset, True
        self.is_stateful = has_state(self.dataset)
        fetch.has_drawn = self.is_stateful  # Looking for draws would load a batch twice.

    def open(self, saved: bytes | None, new_epoch: bool) -> None:
        if saved and self.is_new:
            self.dataset.load_state_dict(pickle.loads(saved))
        self.is_new = False

    def read(self, task: Any) -> tuple[Any, bytes | None, bool]:
        batch = self.fetch(task)
        state = pickle.dumps(self.dataset.state_dict()) if self.is_stateful else None
        return batch, state, self.fetch.has_drawn


class StreamReader:
    """Reads an iterable data set.

    Its state is an anchor and the steps since. With state methods the anchor moves on every `every`
    batches, and stays one behind, so that a restore has a batch to compare. Without them it is
    the start of the epoch, and a restore replays the stream from there.
    """

    def __init__(self, loader: Any, parts: Parts | None) -> None:
        self.dataset, self.collate = loader.dataset, loader.collate_fn
        self.size, self.drop_last = loader.batch_size, loader.drop_last
        self.every = loader.snapshot_every_n_steps or 1
        self.in_worker, self.is_new = parts is None, True
        self.parts: Any = parts
        self.is_hugging_face = is_hugging_face(self.dataset)
        # The shuffle buffer of a Hugging Face stream is not in that stream's state.
        steps = _hugging_face_steps(self.dataset)
        self.uses_methods = not any(hasattr(step, "buffer_size") for step in steps)
        # Nor are the rows that a batched map has made, or that were read ahead for interleaving.
        # Loading the state makes them again, which gives other rows if that draws random numbers.
        self.remakes_rows = any(
            getattr(step, "batched", False) or hasattr(step, "ex_iterables") for step in steps
        )

    def open(self, saved: bytes | None, new_epoch: bool) -> None:
        """Go to a saved state unless it is there already, and then maybe start the next epoch."""
        if self.is_new:
            self.parts = self.parts or Parts(self.dataset)
            self.first_draws = self.parts.read()
        if saved and self.is_new:
            # The script may have set the next epoch already, which the old state must not undo.
            epoch = getattr(self.dataset, "epoch", None)
            self.restore(pickle.loads(saved), new_epoch)
            is_set = hasattr(self.dataset, "set_epoch") and isinstance(epoch, int)
            if new_epoch and is_set and not self.in_worker:
                self.dataset.set_epoch(epoch)
        if new_epoch:
            self.samples: Any = None
            self.ended = False
            self.drop_anchor(self.parts.capture(methods=False), None)
        self.is_new = False

    def restore(self, saved: dict[str, Any], new_epoch: bool) -> None:
        if not (new_epoch and self.is_hugging_face):  # That one keeps nothing between epochs.
            self.samples, self.ended = None, saved["ended"]
            self.drop_anchor(pickle.dumps(saved["parts"]), saved["states"])
            self.parts.put_back(self.anchor[0])
            self.recorder = Recorder(self.parts, saved["log"], saved["steps"])
            self.to_load = saved["states"]
            if self.to_load and saved["steps"]:  # What its __iter__ draws is not in the log.
                with self.parts.generators_kept():
                    self.start()
            self.recorder.replay(self.step)
            if self.is_hugging_face and saved["steps"]:
                self.dataset.load_state_dict(None)
            differs = self.digest != saved["digest"] and not new_epoch
            if differs and saved["states"]:
                warn(
                    "the stream gave another batch from its saved state than before. Its data has "
                    "changed, or its state_dict leaves something out, so this resume is not exact"
                )
            elif differs:
                raise MismatchError(
                    "the data set gave other data when it was replayed up to the saved position. "
                    "Seed its shuffles, give it state_dict and load_state_dict, or start it afresh"
                )
            if new_epoch and self.to_load:
                with self.parts.generators_kept():
                    self.start()
        self.parts.write(saved["draws"])

    def drop_anchor(self, parts: bytes, states: dict[str, Any] | None) -> None:
        self.anchor, self.digest = (parts, states, self.ended), 0
        self.recorder, self.to_load = Recorder(self.parts), None

    def start(self) -> None:
        states, self.to_load = self.to_load or {}, None
        if "dataset" in states:
            self.dataset.load_state_dict(pickle.loads(pickle.dumps(states["dataset"])))
        self.samples = iter(self.dataset)
        if "iterator" in states:
            self.samples.load_state_dict(pickle.loads(pickle.dumps(states["iterator"])))

    def step(self) -> Any:
        if self.ended:
            return END
        if starts := self.samples is None:
            self.start()
        before = self.parts.read() if self.remakes_rows and self.uses_methods else None
        samples = list(islice(self.samples, self.size or 1))
        if before and before != self.parts.read():
            self.uses_methods = False  # A restore replays from the anchor, which has no such rows.
        if starts and self.is_hugging_face:  # Or else it would start every later pass there too.
            self.dataset.load_state_dict(None)
        self.ended = len(samples) < (self.size or 1)
        if not samples or (self.ended and self.drop_last):
            return END
        batch = self.collate(samples if self.size else samples[0])
        self.digest = xxhash.xxh3_64_intdigest(_digest([batch]).encode(), self.digest)
        return batch

    def read(self, task: Any) -> tuple[Any, bytes | None, bool]:
        is_due = self.uses_methods and self.recorder.steps >= self.every
        if is_due and self.anchor[1] and not self.ended:
            self.anchor_here()
        if resumes := bool(self.to_load):  # What its __iter__ draws was drawn before the save.
            with self.parts.generators_kept():
                self.start()
        batch = self.recorder.run(self.step)
        if resumes and self.is_hugging_face:
            self.dataset.load_state_dict(None)
        self.left = self.recorder.left
        if not self.owners():
            if batch is END and self.samples is not None:
                self.drop_anchor(self.parts.capture(methods=False), None)
        elif not self.ended and not self.anchor[1]:
            self.anchor_here()
        return batch, self.state(), False

    def owners(self) -> dict[str, Any]:
        """Return the objects whose state methods hold the position."""
        owners = {"dataset": self.dataset} if has_state(self.dataset) else {}
        if has_state(self.samples) and self.samples is not self.dataset:
            owners["iterator"] = self.samples
        return owners if self.uses_methods else {}

    def anchor_here(self) -> None:
        """Take the state. One from after the end could mean the start, so none is taken there."""
        states = {name: owner.state_dict() for name, owner in self.owners().items()}
        self.drop_anchor(self.anchor[0], pickle.loads(pickle.dumps(states)))

    def state(self) -> bytes:
        parts, states, ended = self.anchor
        now = self.parts.read() if self.in_worker else {}  # The trainer's order has them otherwise.
        draws = {k: v for k, v in now.items() if k not in GLOBALS or v != self.first_draws[k]}
        anchor = {"parts": pickle.loads(parts), "states": states, "ended": ended}
        since = {"log": self.recorder.log, "steps": self.recorder.steps, "digest": self.digest}
        return pickle.dumps(anchor | since | {"draws": draws})
