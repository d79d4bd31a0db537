"""Everything upstream, run in a worker: `prefetch(executor=)`, and each lane of `lanes(workers=)`.

Until the first read, the upstream is an ordinary one in the trainer's process. So a restore checks
and loads it there, as it would with no workers. The first read moves its state to the worker.
In between only that state is kept, since the trainer may lack the descriptors for all lanes' files.
"""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from .. import workers
from ..engine import Context, Node, Plan, Recipe, Snapshot
from ..engine.blocks import Block, Offsets
from ..engine.context import Run
from ..workers.hosting import Bundle
from ..workers.transport.worker import Seat
from .read_ahead import ReadAhead, plan_prefetch
from .to_device import NOT_IN_A_WORKER

if TYPE_CHECKING:
    from ..workers.hosting.remote_pipeline import Chunk, RemotePipeline


class Hosting(NamedTuple):
    """Where a recipe is to run."""

    executor: Any
    workers: int
    bundle: Bundle  # It has the recipe, under the number of the seat.
    seat: Seat
    number: int = 0  # Among the pipelines that share these workers.
    ahead: int = 0  # The most elements to read ahead, or 0 to leave that open.


class Hosted(ReadAhead):
    one_to_one = True
    chunk: Chunk
    position: int  # The upstream's, after the last element that was given.

    def __init__(self, upstream: Node, hosting: Hosting) -> None:
        self.upstream, self.hosting = upstream, hosting
        self.reset()

    def reset(self) -> None:
        self.remote: RemotePipeline | None = None
        self.is_set_aside = False  # Whether the upstream's stages were closed after a restore.
        self.elements: list[Any] = []  # The rest of the present chunk, the last one first.

    def restore(self, state: None) -> None:
        """The upstream has been loaded. Close its stages, and keep their snapshot."""
        snapshot = _evaluated(self.upstream.snapshot())
        self.upstream.finish(all_stages=True)
        self.upstream.cached_snapshot, self.is_set_aside = snapshot, True

    def start(self) -> None:
        """Move the upstream to its worker, which then reads ahead."""
        from ..workers.hosting.remote_pipeline import RemotePipeline, Source
        from ..workers.transport.pickling import as_of_this_epoch

        node, hosting, upstream = self.node, self.hosting, self.upstream
        where = hosting.workers, hosting.executor, node.recipe.depth, hosting.number
        dispatcher = workers.dispatcher_for(node.context, *where)
        bundle = hosting.bundle
        if not dispatcher.worker.shares_memory:
            bundle, node.context.run.has_remote_state = as_of_this_epoch(bundle, node.context), True
        context = upstream.context._replace(run=Run(), seen_files={})
        source = Source(dispatcher, bundle, hosting.seat, context, hosting.ahead)
        add_stats = partial(node.meter.stats.add, below=node.meter.path)
        self.position, snapshot = upstream.position, upstream.snapshot()
        selected = self.shard.selected if self.shard else None
        self.remote = RemotePipeline(source, self.position, snapshot, selected, add_stats)
        self.chunk = self.remote.first_chunk()
        node.close_input(upstream)
        node.cached_snapshot = None
        del self.upstream  # Its buffers belong in the worker alone.
        dispatcher.add(self.remote)

    def read(self, n: int) -> Block:
        if self.shard and self.shard.lacks(n):
            self.rewind()
        out: list[Any] = []
        while len(out) < n and (self.elements or self.receive()):
            out.append(self.elements.pop())
            self.position += 1
        return out

    @classmethod
    def plan(cls, upstream: Recipe, hosting: Hosting) -> Plan:
        executor = hosting.executor
        on_threads = workers.runs_on_threads(executor)
        if not on_threads and upstream.has("moves_to_device"):
            raise ValueError(NOT_IN_A_WORKER)
        if (on_threads or workers.is_dask_client(executor)) and needs_callers_thread(upstream):
            raise ValueError(
                "a map with global_seed cannot run on a thread that shares the global generators "
                'with other work. Use executor="process", here or on that map'
            )
        options = {"n": hosting.ahead} if hosting.ahead else {"workers": hosting.workers}
        is_lane = not hosting.ahead  # Then `stats` counts its work as that of `lanes`.
        return plan_prefetch(upstream, options | {"executor": executor}, implicit=is_lane)

    @classmethod
    def input_context(cls, recipe: Recipe, context: Context, key: None) -> Context:
        on_threads = workers.runs_on_threads(recipe.args[0].executor)
        in_worker = context.in_worker_process or not on_threads
        return context._replace(in_background=on_threads, in_worker_process=in_worker)

    def receive(self) -> bool:
        if not self.remote:
            self.start()
        assert self.remote
        with self.node.meter.waiting():
            self.elements, self.chunk = self.remote.receive(self.position)
        self.elements.reverse()
        return bool(self.elements)

    def may_select(self) -> bool:
        return not self.remote

    def read_directly(self, n: int, offsets: Offsets) -> tuple[Block, int] | None:
        """Here, unlike in a worker, a skip need not make the elements."""
        if offsets or self.node.context.in_background:
            return None
        if self.is_set_aside:
            self.rewind()
        with self.node.meter.waiting():  # The upstream has a clock of its own.
            return self.upstream.read_selected(n)

    def save_upstream(self) -> list[Snapshot]:
        return [self.chunk.snapshot(self.position) if self.remote else self.upstream.snapshot()]

    def close(self) -> None:
        if self.remote:
            self.remote.close()


def _evaluated(snapshot: Snapshot) -> Snapshot:
    """Call the states that are functions, since those may need what closing frees."""
    if type(snapshot) is not tuple:  # It is a saved state, or one that another worker has.
        return snapshot
    recipe, position, state, *inputs = snapshot
    return recipe, position, state() if callable(state) else state, *map(_evaluated, inputs)


def needs_callers_thread(recipe: Recipe) -> bool:
    """Return whether a stage that is not in a worker of its own has to run on the main thread."""
    if recipe.stage is Hosted:
        return False
    return recipe.plan.needs_callers_thread or any(map(needs_callers_thread, recipe.inputs))
