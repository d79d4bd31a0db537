"""The functions that start a pipeline from data in memory, or from other pipelines."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal, Protocol, TypeVar, overload

from ..engine import Stage
from ..engine.recipe import recipe_of
from ..errors import quoted
from ..sources.memory.arrays import FromArrays
from ..sources.memory.iterable import FromIterable
from ..sources.memory.range import Range
from ..sources.memory.sequence import FromSequence, SeededSequence
from ..stages.concat import Concat
from ..stages.lanes import Lanes
from ..stages.mix import Mix
from ..stages.mix_sized import SizedMix
from ..stages.zip import Zip
from .pipeline import ExecutorChoice, Pipeline, build

T = TypeVar("T")
U = TypeVar("U")
V = TypeVar("V")
Item = TypeVar("Item", covariant=True)
Inputs = Sequence[Pipeline[Any]] | Mapping[str, Pipeline[Any]]


class Indexable(Protocol[Item]):
    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> Item: ...


def range(start: int, stop: int | None = None, step: int = 1) -> Pipeline[int]:
    """Start a pipeline of integers, like the built-in `range`.

    Args:
        start: The first integer. If it is the only argument, it is `stop`, and the start is 0.
        stop: The end of the range, which is not included.
        step: The difference between one integer and the next.

    Returns:
        An indexed pipeline of Python ints.

    Raises:
        TypeError: If an argument is not an integer.
        ValueError: If `step` is 0.

    Example:
        >>> import iterstate as its
        >>> list(its.range(3)), list(its.range(10, 0, -4))
        ([0, 1, 2], [10, 6, 2])
    """
    return build(Range, None, start, stop, step)


def from_arrays(tree: Any) -> Pipeline[Any]:
    """Start a pipeline of the rows of arrays.

    Args:
        tree: An array, memmap, tensor or pandas object, or a tuple or dict of them. All have one
            length. pandas objects are read by position, and a DataFrame is a dict of its columns.
            A list that no dtype holds exactly becomes an array of objects, and so does a column of
            integers with missing values.

    Returns:
        An indexed pipeline. Each element has the structure of `tree`, with one row of each array.

    Raises:
        TypeError: If a part of `tree` has no rows.
        ValueError: If the arrays differ in length.

    Example:
        >>> import iterstate as its
        >>> import numpy as np
        >>> list(its.from_arrays({"x": np.eye(2)}))
        [{'x': array([1., 0.])}, {'x': array([0., 1.])}]
    """
    return build(FromArrays, None, tree)


def from_sequence(seq: Indexable[T], *, global_seed: int | None = None) -> Pipeline[T]:
    """Start a pipeline of the items of a list, or of a map-style data set.

    Args:
        seq: Anything with `len` and `[]`. Its `__getitems__` is used if it has one. The rows of a
            table are read by position, as dicts.
        global_seed: For a data set with random transforms. It seeds the global generators of
            Python, NumPy and torch, and those that the data set keeps, for each item, from its
            index and the epoch, and puts them back afterwards. Items are then fetched one by one,
            and a later `prefetch` needs `executor="process"`. Without it, a draw from a kept
            generator is an error.

    Returns:
        An indexed pipeline of the items.

    Raises:
        TypeError: If `seq` is not a sequence, or `global_seed` is not an integer.

    Example:
        >>> import iterstate as its
        >>> list(its.from_sequence(["a", "b"]))
        ['a', 'b']
    """
    if global_seed is not None:
        return build(SeededSequence, None, seq, global_seed)
    return build(FromSequence, None, seq)


def from_iterable(make: Callable[[], Iterable[T]]) -> Pipeline[T]:
    """Start a pipeline of the items of a generator, or of any other stream.

    A restore reads the stream again up to the saved position, unless the iterable or its iterator
    has `state_dict` and `load_state_dict`. An iterable's `set_epoch` is called if it has one.

    Args:
        make: A function without arguments that returns a fresh iterable, with the same items each
            time.

    Returns:
        A pipeline of unknown length, which is not indexed.

    Raises:
        TypeError: If `make` is not a function, for example if it is the generator itself.

    Example:
        >>> import iterstate as its
        >>> list(its.from_iterable(lambda: (x * x for x in range(4))))
        [0, 1, 4, 9]
    """
    return build(FromIterable, None, make)


@overload
def zip(a: Pipeline[T], b: Pipeline[U], /) -> Pipeline[tuple[T, U]]: ...
@overload
def zip(a: Pipeline[T], b: Pipeline[U], c: Pipeline[V], /) -> Pipeline[tuple[T, U, V]]: ...
@overload
def zip(*pipelines: Pipeline[Any]) -> Pipeline[tuple[Any, ...]]: ...
def zip(*pipelines: Pipeline[Any]) -> Pipeline[tuple[Any, ...]]:
    """Read several pipelines side by side, up to the end of the shortest.

    Inputs of one length that are shuffled with one seed stay aligned.

    Args:
        *pipelines: The pipelines to read.

    Returns:
        A pipeline of tuples, with one element of each input. It is indexed if all inputs are.

    Raises:
        TypeError: If an argument is not a pipeline.
        ValueError: If there are no pipelines.

    Example:
        >>> import iterstate as its
        >>> list(its.zip(its.range(5), its.from_sequence(["a", "b"])))
        [(0, 'a'), (1, 'b')]
    """
    return combine(Zip, pipelines)


def concat(*pipelines: Pipeline[T]) -> Pipeline[T]:
    """Read several pipelines one after another.

    Args:
        *pipelines: The pipelines to read, in order.

    Returns:
        A pipeline of all their elements. It is indexed if all inputs are.

    Raises:
        TypeError: If an argument is not a pipeline.
        ValueError: If there are no pipelines.

    Example:
        >>> import iterstate as its
        >>> list(its.concat(its.range(2), its.range(10, 12)))
        [0, 1, 10, 11]
    """
    return combine(Concat, pipelines)


def mix(
    sources: Mapping[str, Pipeline[T]],
    *,
    weights: Mapping[str, float] | None = None,
    seed: int = 0,
    stop: Literal["all", "first"] = "all",
    size: Callable[[T], float] | None = None,
    schedule: Iterable[tuple[float, Mapping[str, float]]] | None = None,
) -> Pipeline[T]:
    """Draw each element from one of several pipelines, at random and by weight.

    To resume with other sources or weights, or with `size` added or removed, restore with
    `allow={"mix"}`. Entries of the schedule that the state has not reached may change freely.

    Args:
        sources: The pipelines, by name.
        weights: The relative share of each source, by name. By default all are equal. A source with
            the weight 0 is not read.
        seed: The seed of the draws.
        stop: "all" goes on until every source has ended, and warns if one runs dry while `weights`
            or a `schedule` give it a share. "first" ends with the first source that does.
        size: A function that gives an element's size, such as its count of tokens. Weights are
            then shares of the summed size. Without it they are shares of the elements.
        schedule: A list of `(start, weights)`. Those weights take over once the mix has given
            `start` elements, or units of `size`, in this epoch or pass of a `repeat`. Inside
            `lanes`, `start` counts over all lanes, and each switches at its even share of it.

    Returns:
        A pipeline of the drawn elements. Those of each source keep their order.

    Raises:
        TypeError: If `sources` or `weights` is not a dict, `size` is not a function, or `schedule`
            is not a list of pairs.
        ValueError: If there is no source, if the dicts differ in their names, if a weight is
            negative or all are 0, if the starts do not rise, or if a source with a weight is
            repeated for ever but is empty. While iterating, if a size is not a number of 0 or more,
            or counts the fields of an element, as `len` does for a dict.

    Example:
        >>> import iterstate as its
        >>> web, code = its.from_sequence(["w"]).repeat(), its.from_sequence(["c"]).repeat()
        >>> sources = {"web": web, "code": code}
        >>> drawn = list(its.mix(sources, weights={"web": 9, "code": 1}).take(1000))
        >>> round(drawn.count("w") / 1000, 1)
        0.9
        >>> schedule = [(3, {"web": 0, "code": 1})]
        >>> "".join(its.mix(sources, weights={"web": 1, "code": 0}, schedule=schedule).take(5))
        'wwwcc'
    """
    if size is None:
        return build(Mix, None, sources, weights, seed, stop, schedule)
    return build(SizedMix, None, sources, weights, seed, stop, schedule, size=size)


def lanes(
    make_lane: Callable[[int], Pipeline[T]],
    count: int,
    *,
    rank: int = 0,
    world_size: int = 1,
    workers: int = 0,
    executor: ExecutorChoice = "thread",
) -> Pipeline[T]:
    """Divide a stream among ranks so that it can resume at another world size.

    A lane is a whole pipeline with its own state, shuffle buffers included. The global stream takes
    one element from each lane in turn, and each rank runs its share of the lanes. After a change of
    world size, the lanes move between ranks with their states.

    Args:
        make_lane: Called as `make_lane(i)`, and returns the pipeline of lane `i`.
        count: The number of lanes. It stays the same for the whole run. One rank can run up to
            65,536 of them.
        rank: This process's rank, from 0.
        world_size: The number of ranks. It must divide `count`.
        workers: How many workers run this rank's lanes, with their readers and buffers. On a
            cluster or an executor it bounds the tasks in flight, and 0 means one for each lane.
            Neither this nor `executor` changes the stream, or what states can be loaded.
        executor: "thread", "process", a Dask `distributed.Client`, or a
            `concurrent.futures.Executor`.

    Returns:
        A pipeline of this rank's part of the global stream.

    Raises:
        ValueError: If `world_size` does not divide `count`, or `rank` is not below it, or if a
            lane that is to run in another process has a `to_device`.

    Example:
        >>> import iterstate as its
        >>> def lane(i):
        ...     return its.range(10 * i, 10 * i + 2)
        >>> list(its.lanes(lane, 4))
        [0, 10, 20, 30, 1, 11, 21, 31]
        >>> list(its.lanes(lane, 4, rank=1, world_size=2))
        [10, 30, 11, 31]
    """
    return build(Lanes, None, make_lane, count, rank, world_size, workers, executor)


def combine(stage: type[Stage], inputs: Inputs, /, *args: Any, **kwargs: Any) -> Pipeline[Any]:
    """Join several pipelines with a stage of your own.

    Args:
        stage: A subclass of `Stage`. Each pass makes it as `stage(upstream, *args, **kwargs)`,
            where `upstream` is a list or dict of the running inputs.
        inputs: A list of pipelines, or a dict of them by name.
        *args: Positional arguments for the stage.
        **kwargs: Keyword arguments for the stage.

    Returns:
        A pipeline of the elements that the stage reads out.

    Raises:
        TypeError: If `stage` is not a subclass of `Stage`, or `inputs` does not hold pipelines.
        ValueError: If `inputs` is empty.

    Example:
        >>> import iterstate as its
        >>> class Add(its.Stage):
        ...     def read(self, n):
        ...         left, right = self.upstream
        ...         return [a + b for a, b in zip(left.read(n), right.read(n))]
        >>> list(its.combine(Add, [its.range(3), its.range(10, 13)]))
        [10, 12, 14]
    """
    if not isinstance(inputs, Sequence | Mapping):
        raise TypeError(f"inputs must be a list or dict of pipelines, not {type(inputs).__name__}")
    if not inputs:
        raise ValueError("there must be at least one pipeline to combine")
    upstream: Any
    if isinstance(inputs, Mapping):
        upstream = {name: recipe_of(one, f"input {quoted(name)}") for name, one in inputs.items()}
    else:
        upstream = [recipe_of(one, f"input {i}") for i, one in enumerate(inputs)]
    return build(stage, upstream, *args, **kwargs)
