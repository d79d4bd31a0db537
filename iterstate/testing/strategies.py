"""Random pipelines, for Hypothesis."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from ..api import constructors as its
from ..api.pipeline import Pipeline
from ..errors import need
from .digest import digest

if TYPE_CHECKING:
    from hypothesis.strategies import SearchStrategy

P = Pipeline[Any]


def _number(element: Any) -> int:
    return int(digest(element), 16)


def _shuffle(p: P, n: int) -> P:
    return p.shuffle(seed=n) if p._recipe.indexed else p.shuffle(buffer=n, seed=n, save="replay")


# Each gives elements of its input, so that any stage of a user's can follow.
_UNARY: list[Callable[[P, int], P]] = [
    lambda p, n: p.take(4 * n),
    lambda p, n: p.skip(n),
    lambda p, n: p.repeat(n % 3),
    lambda p, n: p.shard(n // 2, n),
    lambda p, n: p.filter(lambda x: _number(x) % (n + 1)),
    lambda p, n: p.shuffle(buffer=n, seed=n),
    _shuffle,
    lambda p, n: p.prefetch(n),
    lambda p, n: p.cache(),
    lambda p, n: p.enumerate().map(lambda pair: pair[1], workers=n % 2),
    lambda p, n: p.random_map(lambda x, rng: [x] * int(rng.integers(3)), seed=n).unbatch(),
    lambda p, n: p.batch(n, collate=list).flat_map(reversed),
    lambda p, n: p.bucket(lambda x: _number(x) % 2, [1], [n, 2], collate=list).unbatch(),
    lambda p, n: p.scan(lambda kept, x: ([x], (kept or [x])[0]), list[Any]()),
    lambda p, n: p.batch(n, collate=list).interleave(its.from_sequence, cycle=2, block=n // 2 + 1),
    lambda p, n: its.lanes(lambda lane: p.shard(lane, n), n),
]
_BINARY: list[Callable[[P, P], P]] = [
    its.concat,
    lambda a, b: its.zip(a, b).flat_map(list),
    lambda a, b: its.mix({"a": a, "b": b}, weights={"a": 2, "b": 1}),
]


def pipelines(elements: "SearchStrategy[Any] | None" = None) -> "SearchStrategy[Pipeline[Any]]":
    """A strategy for finite pipelines of nested built-in stages, which deliver `elements`.

    Those are integers by default, and must be storable.
    """
    st = need("hypothesis.strategies", "testing")
    lists = st.lists(st.integers() if elements is None else elements, max_size=20)
    sources = lists.map(its.from_sequence) | lists.map(lambda xs: its.from_iterable(lambda: xs))
    steps = st.lists(st.tuples(st.sampled_from(_UNARY), st.integers(1, 5)), max_size=4)

    def chain(pipeline: P, chosen: list[tuple[Callable[[P, int], P], int]]) -> P:
        for step, n in chosen:
            pipeline = step(pipeline, n)
        return pipeline

    def join(parts: Any) -> Any:
        joined = st.builds(lambda f, a, b: f(a, b), st.sampled_from(_BINARY), parts, parts)
        return st.builds(chain, joined, steps)

    strategy: SearchStrategy[P] = st.recursive(st.builds(chain, sources, steps), join, max_leaves=3)
    return strategy
