"""A function of each element, computed when it is asked for."""

import dataclasses
import logging
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property, partial
from itertools import islice
from typing import Any

from .. import args
from ..engine import Change, Node, Plan, Recipe, RestoreRules, Role, SavedStage, Snapshot, Stage
from ..engine.blocks import Block, LazyBlock, Offsets, Positions, scaled
from ..engine.draws import Key, make_key
from ..engine.node import CHUNK
from ..engine.restore.rules import RankStates, reshard_upstream
from ..engine.watch import FOR_MAPS, Watch, watch_for
from ..workers import count_workers, is_dask_client, runs_on_threads
from ..workers.pool.job import Job
from ..workers.transport.worker import Failed
from . import locating

log = logging.getLogger("iterstate")

_NEEDS_PROCESSES = (
    "global_seed cannot work on a background thread, which shares the global generators with "
    'the training loop. Use workers with executor="process"'
)


class Map(Stage):
    """The stage of `map`, and of `random_map`, which has a seed.

    An input's index keys its random draws. It is the input's position, but after a shard it is its
    position in the stream of all ranks, so that the draws do not depend on the world size.
    """

    def __init__(self, upstream: Node, job: Job) -> None:
        self.upstream: Node = upstream
        self.job, recipe = _checked(job, self.node), self.node.recipe
        self.rank, self.stride = recipe.current_shard or (0, 1)
        self.index = 0  # The index of the next input, less `rank`.
        seed = recipe.settings.get("seed", recipe.settings.get("global_seed", 0))
        self.key = self.node.random_key(seed, shared=recipe.current_shard is not None)
        self.failures = Failures(self.node, self.key)
        self.may_drop = self.failures.may_drop
        self.plain = not (self.may_drop or job.takes_rng or job.seeds_globals or job.batch_size)
        self.names_files = self.may_drop and locating.can_locate(upstream.recipe)

    def read(self, n: int) -> Block:
        out: list[Any] = []
        if self.plain:  # It calls `fn(element)` and drops nothing, which is the usual case.
            fn, block = self.job.function(), self.upstream.read(n)
            try:
                for element in block:
                    out.append(fn(element))
            except Exception as error:
                self.failures.drop(Failed(error), self.indices(self.index, n)[len(out)])
            self.index += len(out) * self.stride
            return out
        if self.names_files:
            return self.read_and_locate(n)
        while len(out) < n and (block := self.upstream.read(n - len(out))):
            out += self.compute(block, self.indices(self.index, len(block)))
            self.index += len(block) * self.stride
        return out

    def read_and_locate(self, n: int) -> Block:
        """Read in such a way that the upstream's snapshots tell where a failed input came from."""
        out: list[Any] = []
        job, upstream = self.job, self.upstream
        is_simple = self.failures.skips and not (
            job.takes_rng or job.seeds_globals or job.batch_size
        )
        if is_simple and self.reads_in_step:
            fn = job.function()
            for element in self.inputs_in_step:
                try:
                    out.append(fn(element))
                except Exception as error:
                    where = partial(self.describe, (upstream.snapshot(), -1))
                    self.failures.drop(Failed(error), self.index + self.rank, where)
                self.index += self.stride
                if len(out) == n:
                    break
            return out
        if is_simple:
            while len(out) < n and (block := self.trail.read(n - len(out))):
                fn = job.function()
                for at, element in enumerate(block):
                    try:
                        out.append(fn(element))
                    except Exception as error:
                        where = partial(self.trail.describe, at)
                        self.failures.drop(Failed(error), self.index + self.rank, where)
                    self.index += self.stride
            return out
        while len(out) < n:
            block, after = self.next_inputs(n - len(out))
            if not block:
                break
            indices = self.indices(self.index, len(block))
            for at, result in enumerate(job.run(block, indices, self.key, False)):
                if type(result) is not Failed:
                    out.append(result)
                elif after:
                    self.failures.drop(result, indices[at], partial(self.describe, (after[at], -1)))
                else:
                    self.failures.drop(result, indices[at], partial(self.trail.describe, at))
            self.index += len(block) * self.stride
        return out

    @cached_property
    def trail(self) -> locating.BlockTrail:
        return locating.BlockTrail(self.upstream)

    @cached_property
    def reads_in_step(self) -> bool:
        return self.failures.skips and locating.tells_only_last(self.trail.base.recipe)

    @cached_property
    def inputs_in_step(self) -> Iterator[Any]:
        return self.upstream.read_each()

    def next_inputs(self, n: int) -> tuple[Block, list[Snapshot]]:
        """Return up to `n` inputs, with the snapshot after each unless the trail has them."""
        if self.reads_in_step:
            inputs = islice(self.inputs_in_step, min(n, CHUNK))
            pairs = [(x, self.upstream.snapshot()) for x in inputs]
            return [x for x, _ in pairs], [snapshot for _, snapshot in pairs]
        first = self.index + self.rank
        for index in self.failures.passed:  # End the block with an input that is known to fail.
            n = min(n, (index - first) // self.stride + 1) if index >= first else n
        return self.trail.read(n), []

    def describe(self, *views: tuple[Snapshot, int]) -> str:
        return locating.describe(self.upstream.context, *views) if self.names_files else ""

    def save(self) -> Any:
        return self.index

    def restore(self, state: Any) -> None:
        self.index = state
        self.failures.restore(state // self.stride)

    def indices(self, start: int, count: int) -> range:
        return range(start + self.rank, start + self.rank + count * self.stride, self.stride)

    def compute(self, block: Block, indices: Sequence[int]) -> list[Any]:
        results = self.job.run(block, indices, self.key, not self.may_drop)
        return self.failures.successes(results, indices)

    @classmethod
    def plan(
        cls, upstream: Recipe, fn: Any, workers: int, executor: Any, on_error: str, **more: Any
    ) -> Plan:
        """`more` has the `seed` of `random_map`, or the `batch_size` and `global_seed` of `map`."""
        seed, batch_size, global_seed = map(more.get, ("seed", "batch_size", "global_seed"))
        options: dict[str, Any] = {"fn": args.function("fn", fn)}
        settings: dict[str, Any] = {"on_error": args.choice("on_error", on_error, "raise", "skip")}
        workers = count_workers(workers, executor, os.cpu_count() or 1)
        batch_size = args.whole_or_none("batch_size", batch_size, 1)
        if seed is not None:
            settings["seed"] = seed
        if global_seed is not None:
            settings["global_seed"] = args.whole("global_seed", global_seed, None)
            if batch_size:
                raise ValueError("global_seed seeds each element, so it cannot go with batch_size")
            if workers and (runs_on_threads(executor) or is_dask_client(executor)):
                raise ValueError(_NEEDS_PROCESSES)
        options |= {"workers": workers, "executor": executor} if workers else {}
        options |= {"batch_size": batch_size} if batch_size else {}
        random, keeps_all = seed is not None or global_seed is not None, on_error == "raise"
        job = Job(fn, seed is not None, global_seed is not None, batch_size)
        reads_ahead = bool(workers or batch_size)
        if reads_ahead and global_seed is None:
            job.watch = Watch("the function of a map", FOR_MAPS, is_ahead=True)
        plan = Plan("map" if seed is None else "random_map", settings, options, arguments=(job,))
        return plan._replace(
            stage=cls if reads_ahead else Map,
            inline_stage=Map,
            length=upstream.length if keeps_all else None,
            indexed=upstream.indexed and keeps_all and not workers,
            random=random,
            varies_by_epoch=random or None,
            optional=True,
            passes_holes=keeps_all,
            one_to_one=keeps_all,
            allows_resizing=seed is None,
            reads_ahead=reads_ahead,
            needs_callers_thread=global_seed is not None and not workers,
        )

    def read_selected(self, n: int, offsets: Offsets) -> tuple[Block, int] | None:
        if self.may_drop:  # Only running the function tells which elements count.
            return None
        block, passed = self.upstream.read_selected(n, offsets)
        indices = scaled(offsets[: len(block)], self.stride, self.index + self.rank)
        self.index += passed * self.stride
        return self.compute(block, indices) if block else [], passed

    def read_at(self, positions: Positions) -> Block:
        indices = (positions * self.stride + self.rank).tolist()
        return self.compute(self.upstream.read_at(positions), indices)

    def read_each(self) -> Iterator[Any] | None:
        return self.mapped(self.upstream.read_each()) if self.plain else None

    def read_available(self) -> LazyBlock | None:
        if not self.plain or (inputs := self.upstream.read_available()) is None:
            return None
        start, stride, after = self.index, self.stride, inputs.save_after
        return LazyBlock(inputs, self.mapped, save_after=lambda n: (start + n * stride, after(n)))

    def mapped(self, inputs: Iterable[Any]) -> Iterator[Any]:
        fn, unwatched, stride = self.job.function(), self.job.fn, self.stride
        for element in inputs:
            try:
                element = fn(element)
            except Exception as error:
                self.failures.drop(Failed(error), self.index + self.rank)
            self.index += stride
            if fn is not unwatched:
                fn = self.job.function()
            yield element

    def state_when_added(self, position: int, key: None, rules: RestoreRules) -> int:
        self.failures.dropped = position
        return position * self.stride

    def accept_change(self, change: Change, rules: RestoreRules) -> bool:
        if change.name in ("seed", "global_seed") and change.present is not None:
            is_added = change.saved is None  # The random stages after it then get other keys.
            rules.accept_edit(self.node.recipe, change, shifts=self.failures.skips, rekeys=is_added)
            return True
        return change.name == "on_error" and (change.present == "skip" or not rules.reread_by)

    @classmethod
    def reshard(cls, recipe: Recipe, ranks: RankStates, rules: RestoreRules) -> SavedStage | None:
        skips = "skip" in [recipe.settings["on_error"], *(r.settings["on_error"] for r in ranks)]
        if skips or (recipe.plan.random and recipe.current_shard is None):
            return None
        return reshard_upstream(recipe, ranks, rules)


def _checked(job: Job, node: Node) -> Job:
    """Return the job with a watch for random draws. Raise if it cannot run on this thread."""
    if node.recipe.plan.needs_callers_thread and node.context.in_background:
        raise ValueError(_NEEDS_PROCESSES)
    job.held = None  # The function may have made new generators since the last pass.
    if not (job.watch or job.seeds_globals):
        watch = watch_for(node.context, job.fn, "the function of a map", FOR_MAPS)
        job = dataclasses.replace(job, watch=watch)
    return job


class Failures:
    """Which failures of a map are left out: all under "skip", or those that `skip()` has passed."""

    def __init__(self, node: Node, key: Key) -> None:
        self.node, self.key = node, key
        self.skips = node.recipe.settings["on_error"] == "skip"
        passed = node.context.skipped_failures
        names = self.names() if passed else ()
        self.passed = {index for name, index in passed if name in names}
        self.may_drop = self.skips or bool(self.passed)
        self.dropped = 0  # For how many of its inputs so far the map has given nothing.

    def successes(self, results: list[Any], indices: Sequence[int]) -> list[Any]:
        pairs = zip(results, indices, strict=False)
        return [x for x, index in pairs if type(x) is not Failed or not self.drop(x, index)]

    def drop(self, failed: Failed, index: int, where: Callable[[], str] = str) -> bool:
        """Log a failure and return True if it may be left out. Raise any other.

        `where` gives the words that name the input's file and record.
        """
        error, recipe = self.node.annotate(failed.error, index), self.node.recipe
        if (self.skips and not failed.fatal) or index in self.passed:
            text = "%s, skipped the element at position %d%s: %r"
            log.warning(text, recipe.label, index, where(), error)
            if index not in self.passed:
                rank, stride = recipe.current_shard or (0, 1)
                has_given = (index - rank) // stride > self.dropped
                self.node.meter.count_failure(Failed(error), has_given)
                self.dropped += 1
            return True
        if not self.node.context.aligned:  # Else leaving it out would shift later pairs or shards.
            vars(error)["_iterstate_failure"] = (self.names()[0], index)  # For Iterator.skip.
        raise error

    def restore(self, inputs: int) -> None:
        """Go on after a number of inputs."""
        if not self.node.position:
            self.dropped = inputs
        self.node.meter.row.has_given |= inputs > self.dropped

    def names(self) -> tuple[int, int]:
        """What identifies this map among the failures that `skip` passed: now, and in format 1."""
        old = self.key[0] ^ sum(not recipe.plan.speed_only for recipe in self.node.recipe.walk())
        path = self.node.context.path
        return make_key(old, path)[0] if path else old, old


class _MapRole(Role, kinds=["map"]):
    transforms = keeps_positions = is_stateless = may_read_files = takes_global_seed = True


class _RandomMapRole(_MapRole, kinds=["random_map"]):
    augments, takes_global_seed = True, False
