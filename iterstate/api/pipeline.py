"""The Pipeline class, with one method for each built-in stage."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Executor
from typing import TYPE_CHECKING, Any, Generic, Literal, TypeAlias, TypeVar, overload

from .. import args as checks
from ..engine import Recipe, Stage
from ..engine.iterator import Iterator
from ..engine.recipe import ENDLESS, HasRecipe, make_recipe
from ..errors import warn
from ..stages.batch import Batch
from ..stages.bucket import Bucket
from ..stages.cache import Cache
from ..stages.enumerate import Enumerate
from ..stages.filter import Filter
from ..stages.flat_map import FlatMap, Unbatch
from ..stages.interleave import Interleave
from ..stages.pack import Pack
from ..stages.parallel_map import ParallelMap
from ..stages.prefetch import Prefetch
from ..stages.repeat import Repeat
from ..stages.scan import Scan
from ..stages.shard import Shard
from ..stages.shuffle import Shuffle
from ..stages.shuffle_buffer import ShuffleBuffer
from ..stages.skip import Skip
from ..stages.take import Take
from ..stages.to_device import ToDevice
from .spec import spec_of

if TYPE_CHECKING:
    from numpy.random import Generator

T = TypeVar("T", covariant=True)
U = TypeVar("U")
C = TypeVar("C")
OnError: TypeAlias = Literal["raise", "skip"]
ExecutorChoice: TypeAlias = Literal["thread", "process"] | Executor


class Pipeline(HasRecipe, Generic[T]):
    """An immutable recipe for a stream of elements. Each method returns a new one."""

    def __init__(self, recipe: Recipe) -> None:
        if not isinstance(recipe, Recipe):
            raise TypeError("a Pipeline starts from a source, such as its.from_sequence(...)")
        self._recipe = recipe
        self._passes = 0

    def __iter__(self) -> Iterator[T]:
        return Iterator(self._recipe, 0, self._count_pass)

    def iterate(self, epoch: int = 0) -> Iterator[T]:
        """One pass, in the order of `epoch`."""
        return Iterator(self._recipe, epoch)

    def __len__(self) -> int:
        length = self._recipe.length
        if length is None or length == ENDLESS:
            why = "endless" if self._recipe.endless else "of unknown length"
            raise TypeError(f"this pipeline is {why}, so it has no len()")
        return int(length)

    def __bool__(self) -> bool:
        return True

    def __repr__(self) -> str:
        return repr(self._recipe)

    def __reduce__(self) -> Any:
        # Upstream stages go first, or pickle would recurse through the whole depth of the chain.
        return _last_of, (list(self._recipe.walk()),)

    def _count_pass(self) -> None:
        self._passes += 1
        if self._passes == 2 and self._recipe.varies_by_epoch:
            warn(
                "iter(pipeline) is always epoch 0, so this second pass repeated the order of the "
                "first. For a new order in each epoch, use its.Loader(pipeline)"
            )

    def element_spec(self) -> Any:
        """The structure of the first element, with a `dtype` and a `shape` at each leaf."""
        with self.iterate() as iterator:
            for element in iterator:
                return spec_of(element)
        raise ValueError("an empty pipeline has no element_spec")

    @overload
    def map(
        self,
        fn: Callable[[T], U],
        *,
        workers: int = 0,
        executor: ExecutorChoice = "thread",
        on_error: OnError = "raise",
        batch_size: None = None,
        global_seed: int | None = None,
    ) -> Pipeline[U]: ...

    @overload
    def map(
        self,
        fn: Callable[[list[T]], Sequence[U]],
        *,
        workers: int = 0,
        executor: ExecutorChoice = "thread",
        on_error: OnError = "raise",
        batch_size: int,
    ) -> Pipeline[U]: ...

    def map(
        self,
        fn: Callable[[Any], Any],
        *,
        workers: int = 0,
        executor: ExecutorChoice = "thread",
        on_error: OnError = "raise",
        batch_size: int | None = None,
        global_seed: int | None = None,
    ) -> Pipeline[Any]:
        """`fn(element)` for each element, in order.

        With `batch_size`, `fn` maps a list to a list, and each result must depend on its own input
        alone. `global_seed` seeds Python's, NumPy's and torch's generators for each element.
        """
        extras = {"batch_size": batch_size, "global_seed": global_seed}
        return self.apply(ParallelMap, fn, workers, executor, on_error, **extras)

    def random_map(
        self,
        fn: Callable[[T, Generator], U],
        *,
        seed: int = 0,
        workers: int = 0,
        executor: ExecutorChoice = "thread",
        on_error: OnError = "raise",
    ) -> Pipeline[U]:
        """`fn(element, rng)`, with a NumPy Generator that is keyed by epoch and position."""
        seed = checks.whole("seed", seed, None)
        return self.apply(ParallelMap, fn, workers, executor, on_error, seed=seed)

    def filter(self, fn: Callable[[T], object]) -> Pipeline[T]:
        """The elements for which `fn` is true."""
        return self.apply(Filter, fn)

    def flat_map(self, fn: Callable[[T], Iterable[U]]) -> Pipeline[U]:
        """The items of `fn(element)`, for each element."""
        return self.apply(FlatMap, fn)

    def unbatch(self) -> Pipeline[Any]:
        """The rows of each batch."""
        return self.apply(Unbatch)

    def interleave(
        self, fn: Callable[[T], Pipeline[U]], *, cycle: int, block: int = 1
    ) -> Pipeline[U]:
        """`block` elements at a time from each of `cycle` open pipelines, made by `fn(element)`."""
        return self.apply(Interleave, fn, cycle, block)

    def scan(self, fn: Callable[[C, T], tuple[C, U]], initial: C) -> Pipeline[U]:
        """The outputs of `carry, output = fn(carry, element)`. The carry is saved."""
        return self.apply(Scan, fn, initial)

    def shuffle(
        self,
        *,
        buffer: int | None = None,
        seed: int = 0,
        reshuffle: bool = True,
        save: Literal["contents", "replay"] = "contents",
    ) -> Pipeline[T]:
        """A full permutation of an indexed pipeline, or a sliding `buffer` over any.

        `save="replay"` stores positions instead of the buffer, and reads it again at a restore.
        """
        if buffer is not None:
            return self.apply(ShuffleBuffer, buffer, seed, reshuffle, save)
        if save != "contents":
            raise ValueError(f"save={save!r} needs a buffer: a full shuffle stores no elements")
        return self.apply(Shuffle, seed, reshuffle)

    def repeat(self, count: int | None = None) -> Pipeline[T]:
        """`count` passes, or passes without end. Each is shuffled anew."""
        return self.apply(Repeat, count)

    def take(self, n: int) -> Pipeline[T]:
        """The first `n` elements."""
        return self.apply(Take, n)

    def skip(self, n: int) -> Pipeline[T]:
        """All but the first `n` elements."""
        return self.apply(Skip, n)

    def enumerate(self) -> Pipeline[tuple[int, T]]:
        """Pairs of position and element."""
        return self.apply(Enumerate)

    def shard(self, index: int, count: int, *, drop_remainder: bool = False) -> Pipeline[T]:
        """Elements `index`, `index + count`, ... With `drop_remainder`, all shards are as long."""
        return self.apply(Shard, index, count, drop_remainder)

    @overload
    def batch(
        self, size: int, *, drop_remainder: bool = False, collate: Callable[[list[T]], U]
    ) -> Pipeline[U]: ...

    @overload
    def batch(
        self, size: int, *, drop_remainder: bool = False, pad: Any = None, collate: None = None
    ) -> Pipeline[Any]: ...

    def batch(
        self, size: int, *, drop_remainder: bool = False, pad: Any = None, collate: Any = None
    ) -> Pipeline[Any]:
        """`size` elements, stacked. `pad` fills ragged values: one value, or a dict by key."""
        return self.apply(Batch, size, drop_remainder, pad, collate)

    def bucket(
        self,
        length: Callable[[T], int],
        boundaries: Sequence[int],
        batch_sizes: Sequence[int],
        *,
        pad: Any = 0,
        collate: Callable[[list[T]], Any] | None = None,
    ) -> Pipeline[Any]:
        """Batches of similar `length(element)`. Each boundary is the least length of a bucket."""
        return self.apply(Bucket, length, boundaries, batch_sizes, pad, collate)

    def pack(self, length: int, *, split: bool = True, pad: Any = 0) -> Pipeline[dict[str, Any]]:
        """Sequences, or dicts of them, laid end to end in rows, with segment_ids and positions."""
        return self.apply(Pack, length, split, pad)

    def cache(self, path: str | os.PathLike[str] | None = None, *, key: str = "") -> Pipeline[T]:
        """The first epoch, kept in memory or under `path`. Change `key` when a function changes."""
        return self.apply(Cache, path, key)

    def prefetch(self, n: int) -> Pipeline[T]:
        """The same elements, computed up to `n` ahead on a background thread."""
        n = checks.whole("n", n)
        return self.apply(Prefetch, n) if n else Pipeline(self._recipe)

    def to_device(self, device: Any) -> Pipeline[Any]:
        """Arrays moved to a torch device, or a JAX device or sharding; or `device(element)`."""
        return self.apply(ToDevice, device)

    def apply(self, stage: type[Stage], /, *args: Any, **kwargs: Any) -> Pipeline[Any]:
        """Your own stage, which is made as `stage(upstream, *args, **kwargs)`."""
        return build(stage, self._recipe, *args, **kwargs)


def build(stage: type[Stage], upstream: Any, /, *args: Any, **kwargs: Any) -> Pipeline[Any]:
    """Return the pipeline that ends in `stage`. For a source, `upstream` is None."""
    if not (isinstance(stage, type) and issubclass(stage, Stage)):
        raise TypeError(f"a stage must be a subclass of its.Stage, not {stage!r}")
    return Pipeline(make_recipe(stage, upstream, *args, **kwargs))


def _last_of(recipes: list[Recipe]) -> Pipeline[Any]:
    return Pipeline(recipes[-1])
