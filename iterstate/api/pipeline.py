"""The Pipeline class, with one method for each built-in stage."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Executor
from typing import TYPE_CHECKING, Any, Generic, Literal, Protocol, TypeAlias, TypeVar, overload

from .. import args as checks
from ..engine import Recipe, Stage
from ..engine.iterator import Iterator
from ..engine.recipe import ENDLESS, HasRecipe, make_recipe
from ..errors import warn
from ..stages.batch import Batch
from ..stages.block_shard import BlockShard
from ..stages.block_shuffle import BlockShuffle
from ..stages.bucket import Bucket
from ..stages.cache import Cache
from ..stages.dynamic_batch import DynamicBatch
from ..stages.enumerate import Enumerate
from ..stages.filter import Filter
from ..stages.flat_map import FlatMap, Unbatch
from ..stages.interleave import Interleave
from ..stages.pack import Pack
from ..stages.parallel_map import ParallelMap
from ..stages.prefetch import Prefetch
from ..stages.repeat import Repeat
from ..stages.sample import Sample
from ..stages.sample_weights import Weights
from ..stages.scan import Scan
from ..stages.shard import FilledShard, Shard
from ..stages.shuffle import Shuffle
from ..stages.shuffle_buffer import StoredBuffer
from ..stages.shuffle_replay import ReplayedBuffer
from ..stages.split import checked_fractions
from ..stages.split_indexed import IndexedSplit
from ..stages.split_keyed import KeyedSplit
from ..stages.split_probe import check_key
from ..stages.take_skip import SizedTake, Skip, Take
from ..stages.to_device import ToDevice
from ..workers import count_workers
from .spec import spec_of

if TYPE_CHECKING:
    from numpy.random import Generator

T = TypeVar("T", covariant=True)
U = TypeVar("U")
C = TypeVar("C")
OnError: TypeAlias = Literal["raise", "skip"]


class DaskClient(Protocol):
    """What tells a `distributed.Client` from other values, for type checkers."""

    def get_executor(self) -> Any: ...


ExecutorChoice: TypeAlias = Literal["thread", "process"] | Executor | DaskClient


class Pipeline(HasRecipe, Generic[T]):
    """An immutable recipe for a stream of elements.

    Start one with a function such as `from_sequence` or `read_jsonl`, and do not call the class
    itself. Each method checks its arguments at once and returns a new pipeline. `iter(pipeline)`
    starts one pass, whose state can be saved, and `Loader(pipeline)` runs many epochs.
    `len(pipeline)` raises TypeError if the length is unknown or endless.

    A pipeline is "indexed" if any element can be fetched by its position, as in a list. That allows
    a full shuffle, and makes `skip` free. The functions that you give to a pipeline must be
    deterministic, or a restore cannot be exact.

    Args:
        recipe: The description of the stages, which the starting functions make.

    Raises:
        TypeError: If the class is called with data in place of a recipe.

    Example:
        >>> import iterstate as its
        >>> pipeline = its.range(6).map(lambda x: x * x).batch(3)
        >>> len(pipeline), list(pipeline)
        (2, [array([0, 1, 4]), array([ 9, 16, 25])])
    """

    def __init__(self, recipe: Recipe) -> None:
        if not isinstance(recipe, Recipe):
            raise TypeError("a Pipeline starts from a source, such as its.from_sequence(...)")
        self._recipe = recipe
        self._passes = 0

    def __iter__(self) -> Iterator[T]:
        return Iterator(self._recipe, 0, self._count_pass)

    def iterate(self, epoch: int = 0) -> Iterator[T]:
        """Start one pass in the order of a given epoch. `iter(pipeline)` is always epoch 0.

        Args:
            epoch: The number of the epoch. It decides all shuffles and other random draws.

        Returns:
            An `Iterator`, which reads nothing before its first `next()`.

        Raises:
            TypeError: If `epoch` is not an integer.
            ValueError: If `epoch` is negative.

        Example:
            >>> import iterstate as its
            >>> pipeline = its.range(100).shuffle()
            >>> list(pipeline.iterate(0)) == list(pipeline.iterate(1))
            False
        """
        return Iterator(self._recipe, epoch)

    def __len__(self) -> int:
        length = self._recipe.length
        if length is None or length == ENDLESS:
            if self._recipe.endless:
                raise TypeError("this pipeline is endless, so it has no len(). End it with take(n)")
            raise TypeError(
                "this pipeline is of unknown length, so it has no len(). Count an epoch with "
                "sum(1 for _ in pipeline.iterate(epoch)), or set a length with repeat().take(n)"
            )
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
        if self._passes == 2 and self._recipe.varies_by_epoch and _is_for_training(self._recipe):
            warn(
                "iter(pipeline) is always epoch 0, so this second pass repeated the order of the "
                "first. For a new order in each epoch, use its.Loader(pipeline)"
            )

    def element_spec(self) -> Any:
        """Compute the first element, and describe its structure.

        Returns:
            The element's containers, with an object that has `dtype` and `shape` at each leaf.

        Raises:
            ValueError: If the pipeline is empty.

        Example:
            >>> import iterstate as its
            >>> its.from_sequence([{"x": [0.5, 1.5, 2.5]}] * 8).batch(4).element_spec()
            {'x': float64[4, 3]}
        """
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
        """Apply a function to each element, and keep the order.

        An indexed pipeline stays indexed if there are no workers and no errors are skipped.

        Args:
            fn: Called as `fn(element)`. It may change its argument in place.
            workers: How many threads or processes run `fn`. With 0 it runs on the thread that reads
                the pipeline. The number does not change the results or their order.
            executor: "thread" for work that releases the GIL, "process" for pure Python, or a
                `concurrent.futures.Executor`, which stays yours to shut down.
            on_error: "raise" passes on an exception from `fn`. "skip" logs it and drops the
                element. A map that has never given an element still raises its first failure,
                after 1,000 failures or at the end of the epoch.
            batch_size: If given, `fn` maps a list of up to this many elements to a list of the same
                length, as fast tokenizers do. The lists may be cut differently after a restore, so
                each result must depend on its own input alone: do not pad to the longest. If `fn`
                fails on a list, it is called on each element alone to find the one to blame. If
                none fails alone, the error of the list is raised.
            global_seed: If given, the global generators of Python, NumPy and torch are seeded for
                each element, and put back afterwards. Threads share those generators, so `workers`
                need `executor="process"`. So does a later `prefetch`, if the map has no workers.

        Returns:
            A pipeline of the results.

        Raises:
            TypeError: If `fn` is not callable.
            ValueError: If an option is out of range, or `global_seed` is combined with `batch_size`
                or with threads.

        Example:
            >>> import iterstate as its
            >>> list(its.range(4).map(lambda x: 10 * x, workers=2))
            [0, 10, 20, 30]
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
        """Apply a function that makes random draws, such as an augmentation, to each element.

        The draws depend only on the seed, the epoch and the element's position.

        Args:
            fn: Called as `fn(element, rng)`, where `rng` is a NumPy `Generator`.
            seed: The seed of the draws.
            workers: How many threads or processes run `fn`. With 0 it runs on the thread that reads
                the pipeline. The number does not change the results or their order.
            executor: "thread" for work that releases the GIL, "process" for pure Python, or a
                `concurrent.futures.Executor`, which stays yours to shut down.
            on_error: "raise" passes on an exception from `fn`. "skip" logs it and drops the
                element. A map that has never given an element still raises its first failure,
                after 1,000 failures or at the end of the epoch.

        Returns:
            A pipeline of the results.

        Raises:
            TypeError: If `fn` is not callable, or `seed` is not an integer.
            ValueError: If an option is out of range.

        Example:
            >>> import iterstate as its
            >>> noisy = its.range(3).random_map(lambda x, rng: x + rng.normal(), seed=1)
            >>> list(noisy.iterate(0)) == list(noisy.iterate(0)) != list(noisy.iterate(1))
            True
        """
        seed = checks.whole("seed", seed, None)
        return self.apply(ParallelMap, fn, workers, executor, on_error, seed=seed)

    def filter(self, fn: Callable[[T], object]) -> Pipeline[T]:
        """Keep only the elements that pass a test.

        Args:
            fn: Called as `fn(element)`. The element is kept if the result is true.

        Returns:
            A pipeline of unknown length, which is not indexed.

        Raises:
            TypeError: If `fn` is not callable.

        Example:
            >>> import iterstate as its
            >>> list(its.range(6).filter(lambda x: x % 2))
            [1, 3, 5]
        """
        return self.apply(Filter, fn)

    def flat_map(self, fn: Callable[[T], Iterable[U]]) -> Pipeline[U]:
        """Replace each element with any number of elements.

        Args:
            fn: Called as `fn(element)`, and returns an iterable. The element in progress is saved,
                and a restore calls `fn` on it again.

        Returns:
            A pipeline of the items of all those iterables.

        Raises:
            TypeError: If `fn` is not callable.

        Example:
            >>> import iterstate as its
            >>> list(its.from_sequence(["a b", "c"]).flat_map(str.split))
            ['a', 'b', 'c']
        """
        return self.apply(FlatMap, fn)

    def unbatch(self) -> Pipeline[Any]:
        """Split each batch into its rows. This is the reverse of `batch`.

        Returns:
            A pipeline of the rows.

        Raises:
            TypeError: While iterating, if an element is not a batch.
            ValueError: While iterating, if the parts of a batch differ in length.

        Example:
            >>> import iterstate as its
            >>> list(its.from_sequence([{"word": ["a", "b"]}]).unbatch())
            [{'word': 'a'}, {'word': 'b'}]
        """
        return self.apply(Unbatch)

    def interleave(
        self, fn: Callable[[T], Pipeline[U]], *, cycle: int, block: int = 1
    ) -> Pipeline[U]:
        """Turn each element into a pipeline, and read from several of those in turn.

        The usual use is to read several files at a time. The order is that of tf.data.

        Put a `repeat` after this stage. If it comes before, and there are fewer files than `cycle`,
        one file is open twice at a time, which gives a warning. If an endless pipeline gives 10,000
        empty pipelines in a row, that is an error.

        Args:
            fn: Called as `fn(element)`, and returns a pipeline.
            cycle: How many of the pipelines are open at a time.
            block: How many elements to take from one before going to the next.

        Returns:
            A pipeline of the elements of all those pipelines.

        Raises:
            TypeError: If `fn` is not callable.
            ValueError: If `cycle` or `block` is below 1.

        Example:
            >>> import iterstate as its
            >>> list(its.from_sequence(["abc", "xy"]).interleave(its.from_sequence, cycle=2))
            ['a', 'x', 'b', 'y', 'c']
        """
        return self.apply(Interleave, fn, cycle, block)

    def scan(self, fn: Callable[[C, T], tuple[C, U]], initial: C) -> Pipeline[U]:
        """Map the elements with a function that carries a value from each one to the next.

        The carry is saved with the state, which costs a copy for each element delivered. For a
        carry that grows large, write a `Stage`.

        Args:
            fn: Called as `carry, output = fn(carry, element)`.
            initial: The carry at the start of each pass. It must be a value that can be stored.

        Returns:
            A pipeline of the outputs.

        Raises:
            TypeError: If `fn` is not callable or, while iterating, does not return a pair.

        Example:
            >>> import iterstate as its
            >>> list(its.range(1, 5).scan(lambda total, x: (total + x, total + x), 0))
            [1, 3, 6, 10]
        """
        return self.apply(Scan, fn, initial)

    def shuffle(
        self,
        *,
        buffer: int | None = None,
        block: int | Literal["row_group"] | None = None,
        window: int | None = None,
        seed: int = 0,
        reshuffle: bool | None = None,
        save: Literal["contents", "replay"] = "contents",
    ) -> Pipeline[T]:
        """Shuffle the elements: all of them, block by block, or within a sliding buffer.

        Args:
            buffer: How many elements to hold and draw from, which works for any pipeline. None
                permutes the whole of an indexed pipeline, and holds no elements.
            block: Cut an indexed pipeline into blocks of so many consecutive elements, or with
                "row_group" into the row groups of indexed Parquet. The blocks are permuted, and
                then the elements of each window. That takes few, large reads from a bucket.
            window: How many blocks have their elements permuted together. The default is 64.
            seed: The seed of the order.
            reshuffle: Whether each epoch, and each pass of a later `repeat`, has a new order. By
                default it has, and a `skip` that follows is refused. To hold data out, use `split`.
            save: How a buffer is saved. "contents" stores its elements. "replay" stores a few
                hundred bytes, and a restore reads the elements again from the source.

        Returns:
            A pipeline of the same elements. It is indexed if there is no buffer.

        Raises:
            ValueError: If `buffer` is below 1, or if there is none and the pipeline is endless or
                not indexed, or `save` is not "contents". If `block` is given with `buffer`, or
                `window` without `block`.

        Example:
            >>> import iterstate as its
            >>> shuffled = list(its.range(100).shuffle(seed=1))
            >>> shuffled == list(range(100)), sorted(shuffled) == list(range(100))
            (False, True)
        """
        if block is None and window is not None:
            raise ValueError("window counts blocks, so it needs block, as in shuffle(block=256)")
        if buffer is not None:
            if block is not None:
                raise ValueError(
                    "give block or buffer. For both, write shuffle(block=...).shuffle(buffer=...)"
                )
            stage = ReplayedBuffer if save == "replay" else StoredBuffer
            return self.apply(stage, buffer, seed, reshuffle, save)
        if save != "contents":
            raise ValueError(f"save={save!r} needs a buffer: a full shuffle stores no elements")
        if block is not None:
            return self.apply(
                BlockShuffle, seed, reshuffle, block, 64 if window is None else window
            )
        return self.apply(Shuffle, seed, reshuffle)

    def sample(self, count: int, *, weights: Any = None, seed: int = 0) -> Pipeline[T]:
        """Draw elements with replacement, and others in each epoch and pass.

        The pipeline has to be indexed. All ranks draw the same, so `shard` after the sample.

        Args:
            count: How many elements to draw in each epoch.
            weights: A list, an array or a tensor with one number for each element, to which its
                chance is proportional. They are copied. By default all have the same chance.
            seed: Another seed gives other draws.

        Returns:
            An indexed pipeline of `count` elements.

        Raises:
            TypeError: If `count` or `seed` is not an integer, or `weights` are not numbers.
            ValueError: If the pipeline is not indexed, or is empty or endless. If a weight is
                negative, NaN or infinite, all are 0, there is not one for each element, or they
                follow a shuffle that has another order in each epoch.

        Example:
            >>> import iterstate as its
            >>> drawn = list(its.from_sequence("abc").sample(1000, weights=[9, 0, 1]))
            >>> drawn.count("b"), 850 < drawn.count("a") < 950
            (0, True)
        """
        return self.apply(Sample, count, None if weights is None else Weights.of(weights), seed)

    def repeat(self, count: float | None = None) -> Pipeline[T]:
        """Go through the pipeline several times. A shuffle before it has a new order each time.

        Args:
            count: The number of passes. None repeats forever, unless the pipeline is empty. A
                fraction gives the start of one more pass, rounded down to whole elements.

        Returns:
            A pipeline of all the passes, one after another.

        Raises:
            TypeError: If `count` is not a number.
            ValueError: If `count` is negative, or has a fraction and the length is not known.

        Example:
            >>> import iterstate as its
            >>> list(its.range(3).repeat(2))
            [0, 1, 2, 0, 1, 2]
            >>> list(its.range(4).repeat(1.5))
            [0, 1, 2, 3, 0, 1]
        """
        return self.apply(Repeat, count)

    def take(self, n: float, *, size: Callable[[T], float] | None = None) -> Pipeline[T]:
        """Keep only the first elements.

        Args:
            n: How many to keep. With `size`, it is the sum to reach, and may be a float.
            size: Gives the size of an element, such as its tokens or seconds. Elements are then
                kept until their sizes add up to `n` or more.

        Returns:
            A pipeline of at most `n` elements, whose `len` is `n` if this one is endless. With
            `size`, it is not indexed and has no `len`.

        Raises:
            TypeError: If `n` is not an integer, or with `size`, not a number.
            ValueError: If `n` is negative.

        Example:
            >>> import iterstate as its
            >>> list(its.range(2).repeat().take(3))
            [0, 1, 0]
            >>> list(its.from_sequence(["one", "two", "three"]).take(4, size=len))
            ['one', 'two']
        """
        return self.apply(Take, n) if size is None else self.apply(SizedTake, n, size)

    def skip(self, n: int) -> Pipeline[T]:
        """Leave out the first elements. In an indexed pipeline this costs nothing.

        Args:
            n: How many to leave out.

        Returns:
            A pipeline of the remaining elements.

        Raises:
            TypeError: If `n` is not an integer.
            ValueError: If `n` is negative, or a `shuffle` before it has no `reshuffle` and no
                `repeat` stands between them.

        Example:
            >>> import iterstate as its
            >>> list(its.range(5).skip(3))
            [3, 4]
        """
        return self.apply(Skip, n)

    @overload
    def split(
        self,
        fractions: Mapping[str, float],
        *,
        key: Callable[[T], object] | None = None,
        seed: int = 0,
    ) -> dict[str, Pipeline[T]]: ...

    @overload
    def split(
        self, fractions: Sequence[float], *, key: Callable[[T], object] | None = None, seed: int = 0
    ) -> list[Pipeline[T]]: ...

    def split(
        self, fractions: Any, *, key: Callable[[T], object] | None = None, seed: int = 0
    ) -> Any:
        """Divide the elements into parts that share none, in any epoch and on any rank.

        Each part keeps the order of this pipeline, so shuffle it afterwards.

        Args:
            fractions: The share of each part, as a list or a dict by name. They add up to 1.
            key: Called as `key(element)`, and returns text, bytes, a number or a tuple of those. A
                stable hash of that decides the part. So it works on a stream, keeps equal keys
                together, and holds as data is added. Without a key, the parts are indexed and have
                exact sizes, and the data may not change.
            seed: Another seed gives other parts.

        Returns:
            A list or a dict of pipelines, as `fractions` is.

        Raises:
            TypeError: If the fractions are not numbers or, while iterating, a key has another type.
            ValueError: If a fraction is negative or NaN, or they do not add up to 1. Without a key,
                if this pipeline is not indexed, or is reshuffled, repeated, sampled or sharded.
                With one, if the key depends on random draws or, while iterating, is NaN.

        Example:
            >>> import iterstate as its
            >>> train, validation = its.range(100).split([0.9, 0.1])
            >>> len(train), len(validation), set(train) & set(validation)
            (90, 10, set())
            >>> parts = its.range(100).split({"train": 0.8, "test": 0.2}, key=lambda x: x // 10)
            >>> len(list(parts["test"])) % 10
            0
        """
        checked = checked_fractions(fractions)

        def part(name: int | str) -> Pipeline[T]:
            if key is None:
                return self.apply(IndexedSplit, checked, name, seed)
            return self.apply(KeyedSplit, checked, name, key, seed)

        if key is not None:
            check_key(self._recipe, checks.function("key", key))
        if isinstance(checked, dict):
            return {name: part(str.__str__(name)) for name in fractions}
        return list(map(part, range(len(checked))))

    def enumerate(self) -> Pipeline[tuple[int, T]]:
        """Number the elements, from 0.

        Returns:
            A pipeline of `(position, element)` pairs.

        Example:
            >>> import iterstate as its
            >>> list(its.from_sequence(["a", "b"]).enumerate())
            [(0, 'a'), (1, 'b')]
        """
        return self.apply(Enumerate)

    def shard(
        self,
        index: int,
        count: int,
        *,
        block: int | Literal["row_group"] = 1,
        drop_remainder: bool = False,
        fill: Any = ...,
    ) -> Pipeline[T]:
        """Keep one rank's share of the elements.

        All ranks must build the same stages before it, with the same seeds. If only `map`, `batch`,
        `prefetch` and `to_device` follow, the states can be restored at another world size.

        Args:
            index: Which shard to keep, from 0. It is usually the rank.
            count: The number of shards. It is usually the world size.
            block: Deal out blocks of so many consecutive elements, or with "row_group" the row
                groups of indexed Parquet, so that each byte is fetched by one shard alone.
            drop_remainder: Whether to drop the last few elements so that all shards are equally
                long.
            fill: An element, such as a masked example, with a copy of which a short shard ends, so
                that all shards are equally long and nothing is dropped. It may be None. Later
                stages get it like any other element. By default there is none.

        Returns:
            A pipeline of the elements, or of the blocks, at `index`, `index + count`, and so on.

        Raises:
            ValueError: Unless `0 <= index < count`, or if more than one of `block`,
                `drop_remainder` and `fill` is given, or if a pass has fewer blocks than shards.

        Example:
            >>> import iterstate as its
            >>> list(its.range(7).shard(0, 3)), list(its.range(7).shard(0, 3, drop_remainder=True))
            ([0, 3, 6], [0, 3])
            >>> list(its.range(7).shard(1, 3, fill=-1))
            [1, 4, -1]
            >>> list(its.range(7).shard(0, 3, block=2))
            [0, 1, 6]
        """
        if isinstance(block, str) or checks.whole("block", block, 1) > 1:
            return self.apply(BlockShard, index, count, drop_remainder or fill is not ..., block)
        if fill is not ...:
            return self.apply(FilledShard, index, count, drop_remainder, fill)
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
        """Group consecutive elements into batches.

        Numbers, lists of numbers, arrays and tensors are stacked, also inside dicts, tuples and
        dataclasses. Other values, such as strings, become lists.

        Args:
            size: The number of elements in a batch.
            drop_remainder: Whether to drop the last batch if it is not full.
            pad: The value that fills up arrays of different shapes: one number, or a dict of
                numbers by key. With None, different shapes are an error. A "labels" of signed
                integers gets -100, unless a dict names it.
            collate: A function that turns a list of elements into a batch, in place of stacking.

        Returns:
            A pipeline of the batches.

        Raises:
            ValueError: If `size` is below 1, or both `pad` and `collate` are given. While
                iterating, if the elements of a batch cannot be stacked.

        Example:
            >>> import iterstate as its
            >>> [batch.tolist() for batch in its.from_sequence([[1], [2, 3], [4]]).batch(2, pad=0)]
            [[[1, 0], [2, 3]], [[4]]]
        """
        return self.apply(Batch, size, drop_remainder, pad, collate)

    def bucket(
        self,
        length: Callable[[T], float],
        boundaries: Sequence[float],
        batch_sizes: Sequence[int],
        *,
        pad: Any = 0,
        collate: Callable[[list[T]], Any] | None = None,
    ) -> Pipeline[Any]:
        """Group elements of similar length into batches, so that they need little padding.

        Args:
            length: Called as `length(element)`, and returns a number of 0 or more.
            boundaries: The lengths at which the second and later buckets start, in rising order.
                They may be floats, such as seconds.
            batch_sizes: The batch size of each bucket. There is one more than there are boundaries.
            pad: The value that fills up arrays of different shapes: one number, or a dict of
                numbers by key. A "labels" of signed integers gets -100, unless a dict names it.
            collate: A function that turns a list of elements into a batch, in place of stacking.

        Returns:
            A pipeline of batches. Each comes when its bucket is full, or when the data ends.

        Raises:
            ValueError: If the boundaries do not rise, or the number of batch sizes is wrong. While
                iterating, if `length` counts the fields of an element, as `len` does for a dict.

        Example:
            >>> import iterstate as its
            >>> words = its.from_sequence(["a", "long", "to", "words"])
            >>> list(words.bucket(len, boundaries=[3], batch_sizes=[2, 2], collate=list))
            [['a', 'to'], ['long', 'words']]
        """
        return self.apply(Bucket, length, boundaries, batch_sizes, pad, collate)

    def dynamic_batch(
        self,
        size: Callable[[T], float],
        budget: float,
        *,
        lookahead: int = 1000,
        multiple_of: int = 1,
        max_count: int | None = None,
        drop_remainder: bool = False,
        pad: Any = None,
        collate: Callable[[list[T]], Any] | None = None,
        seed: int = 0,
    ) -> Pipeline[Any]:
        """Group elements of similar size into batches that fill a budget of tokens or seconds.

        A batch costs its count times its largest size. Follow this with `shard(rank, world_size)`,
        and all ranks take equally many steps of about equal cost, with every element once.

        Args:
            size: Called once as `size(element)`, and returns a number of 0 or more.
            budget: The most that a batch may cost.
            lookahead: How many elements to hold and choose from. More give less padding and a
                larger state. It holds more than this if it takes more to fill four runs.
            multiple_of: The batches come in shuffled runs of so many that cost about the same, and
                a finite stream has whole runs only. Give a number that each world size divides.
            max_count: The most elements in a batch. The default is `lookahead`.
            drop_remainder: If the last elements are too few to cut into whole runs, whether to drop
                and log fewer than `multiple_of` of them. Otherwise that is an error.
            pad: The value that fills up arrays of different shapes: one number, or a dict of
                numbers by key. With None, different shapes are an error. A "labels" of signed
                integers gets -100, unless a dict names it.
            collate: A function that turns a list of elements into a batch, in place of stacking.
            seed: The seed of the order of the runs, and of the batches in each.

        Returns:
            A pipeline of batches, of unknown length.

        Raises:
            ValueError: If a number is out of range, or both `pad` and `collate` are given. While
                iterating, if a size is negative, NaN or over the budget, or as `drop_remainder`
                says.

        Example:
            >>> import iterstate as its
            >>> words = its.from_sequence(["a", "long", "to", "word", "of", "in"])
            >>> sorted(words.dynamic_batch(len, 8, collate=list))
            [['a', 'to', 'of', 'in'], ['long', 'word']]
        """
        counts = {"lookahead": lookahead, "multiple_of": multiple_of, "max_count": max_count}
        more = {**counts, "drop_remainder": drop_remainder, "seed": seed}
        return self.apply(DynamicBatch, size, budget, pad, collate, **more)

    def pack(
        self,
        length: int,
        *,
        split: bool = True,
        pad: Any = 0,
        lookahead: int | None = None,
        too_long: Literal["raise", "truncate", "skip"] = "raise",
    ) -> Pipeline[dict[str, Any]]:
        """Lay sequences of tokens end to end in rows of one length.

        An element is a one-dimensional sequence of numbers, or a dict of equally long ones.

        Args:
            length: The number of tokens in a row.
            split: Whether a sequence that does not fit continues in the next row. If False, all of
                it moves to the next row.
            pad: The value that fills up a row: one number, or a dict of numbers by key. A "labels"
                of signed integers gets -100, unless a dict names it.
            lookahead: With `split=False`, fill each row with the sequences that fit best among the
                next so many, which leaves far less padding. Each comes out whole and once, at most
                that many rows after it was read. The state holds those that wait.
            too_long: With `split=False`, what to do with a sequence that is longer than a row:
                "raise" an error, "truncate" it to its first tokens, or "skip" and log it.

        Returns:
            A pipeline of dicts of arrays. They have "tokens", or the keys of the elements, and also
            "segment_ids", which counts sequences from 1 and is 0 for padding, and "positions",
            which counts from 0 in each segment, also in the rest of a sequence that was split.

        Raises:
            ValueError: If `length` or `lookahead` is below 1, or if `lookahead` or `too_long` is
                given without `split=False`. While iterating, as `too_long` says.

        Example:
            >>> import iterstate as its
            >>> (row,) = its.from_sequence([[7, 7], [8]]).pack(4)
            >>> row["tokens"].tolist(), row["segment_ids"].tolist(), row["positions"].tolist()
            ([7, 7, 8, 0], [1, 1, 2, 0], [0, 1, 0, 0])
            >>> sequences = its.from_sequence([[1, 1, 1], [2, 2], [3], [4, 4]])
            >>> [row["tokens"].tolist() for row in sequences.pack(4, split=False, lookahead=4)]
            [[1, 1, 1, 3], [2, 2, 4, 4]]
        """
        return self.apply(Pack, length, split, pad, lookahead, too_long)

    def cache(self, path: str | os.PathLike[str] | None = None, *, key: str = "") -> Pipeline[T]:
        """Keep the elements of the first epoch, so that later passes need not compute them.

        Every epoch then has the same order and draws, so put shuffles and augmentations after it.
        Any number of processes may fill or read one cache on disk.

        Args:
            path: A folder for the cache. None keeps it in memory.
            key: A text that is part of the cache's identity. A change of stages, settings, data
                or functions is noticed. Change `key` if something else changes, such as a file
                that a function reads.

        Returns:
            A pipeline of the same elements.

        Raises:
            TypeError: If `key` is not a string.
            ValueError: While iterating, if there is a `path` and no `key`, and a change of the data
                could not be noticed, as with a generator.

        Example:
            >>> import iterstate as its
            >>> calls = []
            >>> cached = its.range(3).map(lambda x: calls.append(x) or -x).cache()
            >>> list(cached.repeat(2)), calls
            ([0, -1, -2, 0, -1, -2], [0, 1, 2])
        """
        return self.apply(Cache, path, key)

    def prefetch(self, n: int, *, executor: ExecutorChoice = "thread") -> Pipeline[T]:
        """Compute elements ahead of time, on a background thread or in a worker.

        The state does not count what was read ahead, so this may be added or removed between a save
        and a restore. A caller that finds no element ready may be woken up to 3 ms late, so that
        quick elements are handed over together.

        Args:
            n: How many elements to keep ready. 0 starts no worker.
            executor: "thread", "process", a Dask `distributed.Client`, or a
                `concurrent.futures.Executor`. Everything upstream runs in one of its workers.

        Returns:
            A pipeline of the same elements.

        Raises:
            ValueError: If `n` is negative, or an earlier `map` has a `global_seed` and would run on
                a thread, or an earlier `to_device` would run in another process.

        Example:
            >>> import iterstate as its
            >>> list(its.range(3).prefetch(2))
            [0, 1, 2]
        """
        n = checks.whole("n", n)
        count_workers(1, executor, 1)
        return self.apply(Prefetch, n, executor) if n else Pipeline(self._recipe)

    def to_device(self, device: Any) -> Pipeline[Any]:
        """Move the arrays in each element to a device. Put `prefetch` after it to overlap the copy.

        For CUDA, arrays are pinned and copied without blocking. An element is safe to use on the
        CUDA stream that is current when it is delivered. To use it on another stream, call its
        `record_stream`.

        Args:
            device: A torch device or its name, such as "cuda", or a JAX device or sharding. It may
                also be a function, which is called with the whole element. "cuda" means the device
                that is current at this call, so call `torch.cuda.set_device` first.

        Returns:
            A pipeline of the moved elements.

        Raises:
            TypeError: If `device` is none of those.
            ValueError: If torch does not know the name, or finds no CUDA device. While iterating,
                if an integer does not fit the dtype that JAX would give it.

        Example:
            >>> import iterstate as its
            >>> list(its.range(4).batch(2).to_device("cpu"))
            [tensor([0, 1]), tensor([2, 3])]
        """
        return self.apply(ToDevice, device)

    def apply(self, stage: type[Stage], /, *args: Any, **kwargs: Any) -> Pipeline[Any]:
        """Add a stage of your own.

        Args:
            stage: A subclass of `Stage`. Each pass makes it as `stage(upstream, *args, **kwargs)`.
            *args: Positional arguments for the stage.
            **kwargs: Keyword arguments for the stage.

        Returns:
            A pipeline of the elements that the stage reads out.

        Raises:
            TypeError: If `stage` is not a subclass of `Stage`.

        Example:
            >>> import iterstate as its
            >>> class Negate(its.Stage):
            ...     def read(self, n):
            ...         return [-x for x in self.upstream.read(n)]
            >>> list(its.range(3).apply(Negate))
            [0, -1, -2]
        """
        return build(stage, self._recipe, *args, **kwargs)


def build(stage: type[Stage], upstream: Any, /, *args: Any, **kwargs: Any) -> Pipeline[Any]:
    """Return the pipeline that ends in `stage`. For a source, `upstream` is None."""
    if not (isinstance(stage, type) and issubclass(stage, Stage)):
        raise TypeError(f"a stage must be a subclass of its.Stage, not {stage!r}")
    return Pipeline(make_recipe(stage, upstream, *args, **kwargs))


def _last_of(recipes: list[Recipe]) -> Pipeline[Any]:
    return Pipeline(recipes[-1])


def _is_for_training(recipe: Recipe) -> bool:
    """Say whether it shuffles or augments anew in each epoch. Data for validation is mixed too."""
    varying = (one.role for one in recipe.walk() if one.plan.varies_by_epoch)
    return any(not role.mixes and not role.gives_batches for role in varying)
