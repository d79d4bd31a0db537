"""The functions that start a pipeline from data in memory, or from other pipelines."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal, Protocol, TypeVar, overload

from ..engine import Stage
from ..engine.recipe import recipe_of
from ..errors import quoted
from ..sources.arrays import FromArrays
from ..sources.iterable import FromIterable
from ..sources.range import Range
from ..sources.sequence import FromSequence
from ..stages.concat import Concat
from ..stages.lanes import Lanes
from ..stages.mix import Mix
from ..stages.zip import Zip
from .pipeline import Pipeline, build

T = TypeVar("T")
U = TypeVar("U")
V = TypeVar("V")
Item = TypeVar("Item", covariant=True)


class Indexable(Protocol[Item]):
    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> Item: ...


def range(start: int, stop: int | None = None, step: int = 1) -> Pipeline[int]:
    """Python ints, as the built-in `range` gives them."""
    return build(Range, None, start, stop, step)


def from_arrays(tree: Any) -> Pipeline[Any]:
    """The rows of an array, a memmap or a tensor, or of a tuple or dict of them."""
    return build(FromArrays, None, tree)


def from_sequence(seq: Indexable[T]) -> Pipeline[T]:
    """The items of anything with `len` and `[]`. It uses `__getitems__` if there is one."""
    return build(FromSequence, None, seq)


def from_iterable(make: Callable[[], Iterable[T]]) -> Pipeline[T]:
    """The items of `make()`. A restore uses its state methods if it has them, else reads again."""
    return build(FromIterable, None, make)


@overload
def zip(a: Pipeline[T], b: Pipeline[U], /) -> Pipeline[tuple[T, U]]: ...
@overload
def zip(a: Pipeline[T], b: Pipeline[U], c: Pipeline[V], /) -> Pipeline[tuple[T, U, V]]: ...
@overload
def zip(*pipelines: Pipeline[Any]) -> Pipeline[tuple[Any, ...]]: ...
def zip(*pipelines: Pipeline[Any]) -> Pipeline[tuple[Any, ...]]:
    """Tuples of one element from each pipeline, up to the end of the shortest."""
    return combine(Zip, pipelines)


def concat(*pipelines: Pipeline[T]) -> Pipeline[T]:
    """One pipeline after another."""
    return combine(Concat, pipelines)


def mix(
    sources: Mapping[str, Pipeline[T]],
    *,
    weights: Mapping[str, float] | None = None,
    seed: int = 0,
    stop: Literal["all", "first"] = "all",
) -> Pipeline[T]:
    """Each element from a source that is drawn by weight, until all have ended, or the first."""
    return build(Mix, None, sources, weights, seed, stop)


def lanes(
    make_lane: Callable[[int], Pipeline[T]], count: int, *, rank: int = 0, world_size: int = 1
) -> Pipeline[T]:
    """This rank's part of the round robin over `count` pipelines. The world size may change."""
    return build(Lanes, None, make_lane, count, rank, world_size)


def combine(
    stage: type[Stage],
    inputs: Sequence[Pipeline[Any]] | Mapping[str, Pipeline[Any]],
    /,
    *args: Any,
    **kwargs: Any,
) -> Pipeline[Any]:
    """Your own stage over several pipelines, which is made as `stage(inputs, *args, **kwargs)`."""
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
