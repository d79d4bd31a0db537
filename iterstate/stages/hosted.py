"""Everything upstream, run in a worker: `prefetch(executor=)`, and each lane of `lanes(workers=)`.

Until the first read, the upstream is an ordinary one in the trainer's process. So a restore checks
and loads it there, as it would with no workers. The first read moves its state to the worker.
In between only that state is kept, since the trainer may lack the descriptors for all lanes' files.
"""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from .. import workers
from ..engine import Context, Node, Plan, Recipe, Snapshot, Stage
from ..engine.blocks import Block, pattern_of
from ..engine.context import Run
from ..engine.saved import to_saved
from ..workers.hosting import Bundle
from ..workers.transport.worker import Seat
from .read_ahead import Direct, ShardReader, reopened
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


class Hosted(Stage):
    one_to_one = True
    remote: RemotePipeline | None = None
    chunk: Chunk
    is_set_aside = False  # Whether the upstream's stages were closed after a restore.

    def __init__(self, upstream: Node, hosting: Hosting) -> None:
        self.upstream, self.hosting = upstream, hosting
        self.shard: ShardReader | None = None
        self.elements: list[Any] = []  # The rest of the present chunk, the last one first.
        self.position = 0  # The upstream's, after the last element that was given.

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
        self.position = upstream.position
        selected = self.shard.selected if self.shard else None
        self.remote = RemotePipeline(
            source, upstream.position, upstream.snapshot(), selected, add_stats
        )
        self.chunk = self.remote.first_chunk()
        node.close_input(upstream)
        node.cached_snapshot = None
        self.is_set_aside = False
        del self.upstream  # Its buffers belong in the worker alone.
        dispatcher.add(self.remote)

    def read(self, n: int) -> Block:
        if self.shard and self.shard.lacks(n):
            self.make_all()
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
        plan = Plan("prefetch", {}, options | {"executor": executor}, speed_only=True)
        plan = plan._replace(inline_stage=Direct)
        plan = plan._replace(implicit=not hosting.ahead)  # A lane's is the work of `lanes`.
        return plan._replace(reads_ahead=True, make_elements=upstream.plan.make_elements)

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

    def read_selected(self, n: int, offsets: Any) -> tuple[Block, int] | None:
        """As in `Prefetch`, a shard's first request says which elements the worker has to make."""
        if not self.remote:
            if offsets and (pattern := pattern_of(offsets)):
                self.shard = ShardReader(self.node, self.upstream, pattern)
            elif not offsets and not self.node.context.in_background:
                if self.is_set_aside:  # Here, unlike in a worker, a skip need not make elements.
                    saved, self.is_set_aside = to_saved(self.upstream.snapshot()), False
                    self.node.close_input(self.upstream)
                    self.upstream = reopened(self.node, saved)
                with self.node.meter.waiting():  # The upstream has a clock of its own.
                    return self.upstream.read_selected(n)  # type: ignore[no-any-return]
        if self.shard:
            self.shard.check(n, offsets)
        return None

    def make_all(self) -> None:
        """Drop what was read ahead for one shard, and go back to the last element given."""
        saved = to_saved(self.chunk.snapshot(self.position))
        self.close()
        self.remote, self.shard, self.elements = None, None, []
        self.upstream = reopened(self.node, saved)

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
