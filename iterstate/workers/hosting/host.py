"""Whole pipelines inside a worker.

The host keeps each pipeline running between tasks, and a snapshot for each element that the trainer
may still want the state after. A request holds, or can be repeated with, all that is needed to
rebuild the pipeline. So it is correct on any worker, and cheap on the one that served the last.
"""

from __future__ import annotations

import os
import pickle
import socket
import sys
import threading
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np
import zstandard

from ...engine import Context, Node, Recipe, SavedStage, Snapshot
from ...engine.blocks import Block, Pattern
from ...engine.context import Run
from ...engine.saved import catch_up, to_saved
from ...engine.stats.table import Update
from ...errors import MissingFileError, WorkerError
from ...store import frameworks
from ..transport import pickling
from ..transport.worker import Failed

_WORK_PER_ANCHOR = 30  # Anchors take no more than one part in this many of a pipeline's time.
_SCALARS = (int, float, bool, type(None))


class Origin(NamedTuple):
    """What a pipeline is rebuilt from."""

    bundle_id: int
    recipes: dict[int, Recipe] | bytes | None  # None, in the hope that the host has them already.
    number: int  # Which of those it is.
    context: Context
    anchor: Snapshot | Encoded  # The state at an earlier position, or at this one.


class Request(NamedTuple):
    """Asks for the next chunk of a pipeline's elements."""

    pipeline_id: int
    chunk_id: int
    position: int
    size: int
    seconds: float  # After this long, the chunk is sent however small it is.
    most_bytes: int | None  # And after about this many bytes, if they are to be counted.
    seconds_per_byte: float  # What it costs to send an anchor.
    selected: Pattern | None  # The positions that a shard will take. Others are given as None.
    origin: Origin | None
    is_sticky: bool
    # The host may drop whatever has an id that is lower than `chunk_id` and is not among these.
    live_ids: list[int]


class Reply(NamedTuple):
    elements: list[Any]
    anchors: dict[int, Any]  # Encoded states by position, or every snapshot if memory is shared.
    ended: bool
    end_anchor: Any  # The state after the end was found, if it was and that can be encoded.
    failure: Failed | None  # The error that follows the elements.
    element_bytes: int  # A rough size of one element.
    anchor_seconds: float  # How long the latest anchor took to encode.
    stats: Update  # What each stage has done since the last reply.


class Encoded:
    """A state, pickled and compressed. Unlike the saver's codec, pickle takes any user's class."""

    def __init__(self, data: Any) -> None:
        self.data = data

    def __reduce__(self) -> Any:
        return Encoded, (np.frombuffer(self.data, np.uint8),)  # Arrays go through shared memory.


def encode(snapshot: Snapshot) -> Encoded:
    return Encoded(zstandard.compress(pickling.dumps_data(to_saved(snapshot)), -1))


def decode(anchor: Snapshot | Encoded) -> SavedStage:
    if isinstance(anchor, Encoded):
        return pickle.loads(zstandard.decompress(anchor.data))  # type: ignore[no-any-return]
    return to_saved(anchor)


class Host:
    """The job that runs pipelines. Its methods may be called from several threads at once."""

    def __init__(self, is_remote: bool) -> None:
        self.is_remote = is_remote
        self.shared, self.seen_files = Run(), dict[str, Any]()
        # By id: recipes, the pipelines that no task is reading, and each chunk's snapshots.
        self.kept: dict[int, Any] = {}

    def __reduce__(self) -> Any:
        return Host, (True,)

    def run(self, request: Request) -> Reply | None:
        """Read a chunk, or return None if that needs an origin or recipes that were left out."""
        for key in self.kept.keys() - request.live_ids:
            if key < request.chunk_id:
                self.drop(key)
        pipeline: _Pipeline | None = self.kept.get(request.pipeline_id)
        if pipeline and pipeline.node.position != request.position:
            self.drop(request.pipeline_id)
        try:
            pipeline = self.kept.pop(request.pipeline_id, None)
            pipeline = pipeline or self.rebuild(request.origin, request.position)
        except Exception as error:
            return Reply([], {}, False, None, self.failed(error), 0, 0.0, {})
        if pipeline is None:
            return None
        self.kept[request.chunk_id] = snapshots = dict[int, Snapshot]()
        reply = pipeline.read(request, snapshots, self)
        self.kept[request.pipeline_id] = pipeline
        if reply.ended or reply.failure or self.shared.closed:
            self.drop(request.pipeline_id)
        if not self.is_remote:
            del self.kept[request.chunk_id]
        return reply

    run_on_executor = run

    def answer(self, chunk_id: int, position: int, origin: Origin | None) -> Any:
        """Encode the state at a position of a chunk. With an origin, it can be made again."""
        if snapshot := self.kept.get(chunk_id, {}).get(position):
            return encode(snapshot).data
        if pipeline := self.rebuild(origin, position):
            try:
                return encode(pipeline.node.snapshot()).data
            finally:
                pipeline.node.close()
        return None

    def rebuild(self, origin: Origin | None, position: int) -> _Pipeline | None:
        if origin is None:
            return None
        recipes = self.kept.get(origin.bundle_id, {})
        if origin.number not in recipes:
            if origin.recipes is None:
                return None
            recipes = self.kept[origin.bundle_id] = _loaded(origin.recipes)
        context = origin.context._replace(
            run=self.shared,
            seen_files=self.seen_files,
            in_background=threading.current_thread() is not threading.main_thread(),
        )
        node = Node(recipes[origin.number], context)
        try:
            with node.meter.stats.paused():
                node.load(catch_up(decode(origin.anchor), position))
        except BaseException:
            node.close()
            raise
        return _Pipeline(node)

    def failed(self, error: Exception) -> Failed:
        if self.is_remote and isinstance(error, MissingFileError):
            error.args = (f"{error}, as {_this_worker()} sees it",)
        elif self.is_remote:
            error.add_note(f"on {_this_worker()}")
        return Failed(error)

    def drop(self, key: int) -> None:
        if isinstance(found := self.kept.pop(key, None), _Pipeline):
            found.node.close()

    def close(self) -> None:
        self.shared.close()
        for key in list(self.kept):
            self.drop(key)


class _Pipeline:
    """One running pipeline, with the account of when its next anchor is due."""

    def __init__(self, node: Node) -> None:
        self.node, self.idle_since = node, perf_counter()
        self.anchor_seconds = self.credit = 0.0  # The credit is the work done since that anchor.
        self.anchor_bytes, self.seconds_per_byte = 0, 0.0

    def read(self, request: Request, snapshots: dict[int, Snapshot], host: Host) -> Reply:
        elements, anchors = list[Any](), dict[int, Any]() if host.is_remote else snapshots
        failure, ended, end, total = None, False, None, 0
        now, self.seconds_per_byte = perf_counter(), request.seconds_per_byte
        deadline, due = now + request.seconds, now + self.debt()
        clock = self.node.meter.clock
        clock.leave_out(now - self.idle_since)
        try:
            for position in range(request.position, request.position + request.size):
                if position >= clock.due:
                    clock.tick(position)
                if not (block := self.read_one(request.selected)):
                    end, ended = self.node.snapshot(), True
                    break
                snapshots[position + 1] = snapshot = self.node.snapshot()
                elements += block
                if (now := perf_counter()) >= due and host.is_remote:
                    anchors |= self.anchor(position + 1, snapshot)
                    due = perf_counter() + self.debt()
                    clock.leave_out(self.anchor_seconds)
                if now >= deadline or host.shared.closed:
                    break
                if request.most_bytes:
                    total += _size_of(block[0], True)
                    if total >= request.most_bytes:
                        break
        except Exception as error:
            failure = host.failed(error)
        self.idle_since = perf_counter()
        self.credit += self.debt() - (due - self.idle_since)
        stop = request.position + len(elements)
        if elements and not request.is_sticky and stop not in anchors:
            anchors |= self.anchor(stop, snapshots[stop])  # The next task may go elsewhere.
        end_anchor = self.anchor(stop, end).get(stop) if end and host.is_remote else end
        sample = next((element for element in reversed(elements) if element is not None), None)
        size = total // len(elements) if total else _size_of(sample, host.is_remote)
        elements = pickling.by_column(elements) if host.is_remote else elements
        costs = size, self.anchor_seconds, self.node.meter.stats.next_update()
        return Reply(elements, anchors, ended, end_anchor, failure, *costs)

    def read_one(self, selected: Pattern | None) -> Block:
        return self.node.read(1) if selected is None else self.node.read_if_selected(selected, None)

    def debt(self) -> float:
        """Return how many more seconds of work have to be done before the next anchor."""
        cost = self.anchor_seconds + self.anchor_bytes * self.seconds_per_byte
        return _WORK_PER_ANCHOR * cost - self.credit

    def anchor(self, position: int, snapshot: Snapshot) -> dict[int, Encoded]:
        start = perf_counter()
        try:
            encoded = encode(snapshot)
            self.anchor_bytes = len(encoded.data)
            return {position: encoded}
        except Exception:  # What cannot be pickled can still be made again from an older anchor.
            return {}
        finally:
            self.anchor_seconds, self.credit = perf_counter() - start, 0.0


def _loaded(recipes: dict[int, Recipe] | bytes) -> Any:
    try:
        return pickle.loads(recipes) if isinstance(recipes, bytes) else recipes
    except Exception as error:
        text = f"{_this_worker()} cannot load the pipeline"
        raise WorkerError(f"{text}: {type(error).__name__}: {error}") from error


def _this_worker() -> str:
    name = f"the worker with pid {os.getpid()} on {socket.gethostname()}"
    try:
        return f"{name} ({sys.modules['distributed'].get_worker().address})"
    except (KeyError, ValueError):  # It is not a Dask worker.
        return name


def _size_of(value: Any, will_be_pickled: bool) -> int:
    """Return roughly how many bytes an element takes. It is quick enough to call for each."""
    if type(value) is np.ndarray:
        return value.nbytes
    if isinstance(value, (str, bytes, np.generic, *_SCALARS)):
        return sys.getsizeof(value)
    if isinstance(value, dict | list | tuple):
        if type(value) is list and value and type(value[0]) in _SCALARS:
            return len(value) * sys.getsizeof(value[0])
        parts = value.values() if isinstance(value, dict) else value
        return sum([_size_of(part, will_be_pickled) for part in parts])
    if frameworks.is_plain_tensor(value):
        return int(value.nbytes)
    try:
        return len(pickling.dumps_data(value)) if will_be_pickled else sys.getsizeof(value)
    except Exception:  # That error comes again when the element is sent.
        return 0
