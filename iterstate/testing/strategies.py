"""Random pipelines, for Hypothesis."""

import contextlib
from collections.abc import Callable
from functools import reduce
from typing import TYPE_CHECKING, Any

from ..api import constructors as its
from ..api.pipeline import Pipeline
from ..errors import need
from ..store.codec import digest

if TYPE_CHECKING:
    from hypothesis.strategies import SearchStrategy

P = Pipeline[Any]


# Each gives elements of its input, so that any stage of a user's can follow.
_STAGES: list[Callable[[P, int], P]] = [
    lambda p, n: p.take(4 * n),
    lambda p, n: p.take(4 * n, size=lambda x: int(digest(x), 16) % 3),
    lambda p, n: p.sample(4 * n, seed=n) if p._recipe.indexed and len(p) else p,
    lambda p, n: p.skip(n),
    lambda p, n: _part_of(p, n),
    lambda p, n: p.repeat(n % 3 if p._recipe.length is None else n % 5 / 2),
    lambda p, n: p.shard(n // 2, n),
    lambda p, n: p.filter(lambda x: int(digest(x), 16) % (n + 1)),
    lambda p, n: p.shuffle(buffer=n, seed=n, reshuffle=True),
    lambda p, n: _shuffled(p, n),
    lambda p, n: p.prefetch(n),
    lambda p, n: p.cache(),
    lambda p, n: p.enumerate().map(lambda pair: pair[1], workers=n % 2),
    lambda p, n: p.random_map(lambda x, rng: [x] * int(rng.integers(3)), seed=n).unbatch(),
    lambda p, n: p.batch(n, collate=list).flat_map(reversed),
    lambda p, n: p.bucket(lambda x: int(digest(x)[0], 16), [8], [n, 2], collate=list).unbatch(),
    lambda p, n: p.dynamic_batch(
        lambda x: int(digest(x)[0], 16), 30, lookahead=n, collate=list
    ).unbatch(),
    lambda p, n: p.scan(lambda kept, x: ([x], (kept or [x])[0]), list[Any]()),
    lambda p, n: p.batch(n, collate=list).interleave(its.from_sequence, cycle=2, block=n // 2 + 1),
    lambda p, n: its.lanes(lambda lane: p.shard(lane, n), n),
]
_JOINS: list[Callable[[P, P], P]] = [
    its.concat,
    lambda a, b: _zipped(a, b).flat_map(list),
    lambda a, b: its.mix({"a": a, "b": b}),  # With weights, it would warn when one runs dry.
]


def _shuffled(pipeline: P, n: int) -> P:
    if pipeline._recipe.indexed:
        return pipeline.shuffle(seed=n, reshuffle=True)
    return pipeline.shuffle(buffer=n, reshuffle=True, save="replay")


def _part_of(pipeline: P, n: int) -> P:
    for key in None, digest:
        with contextlib.suppress(ValueError):  # Such a split could leak after the earlier stages.
            return pipeline.split([0.8, 0.2], key=key, seed=n)[0]
    return pipeline


def _zipped(first: P, second: P) -> P:
    from hypothesis import reject

    try:
        return its.zip(first, second)
    except ValueError:  # The two happen to have drawn the same seed.
        reject()


def pipelines(elements: "SearchStrategy[Any] | None" = None) -> "SearchStrategy[Pipeline[Any]]":
    """Return a Hypothesis strategy for finite pipelines of nested built-in stages.

    Use it to test your own stage behind many kinds of upstream.

    Args:
        elements: A strategy for the elements, which must be storable. The default is integers.

    Raises:
        ImportError: If Hypothesis is not installed.

    Example:
        >>> from hypothesis import given, settings, strategies as st
        >>> from iterstate.testing import check_resume, pipelines
        >>> @settings(max_examples=3, deadline=None, database=None)
        ... @given(pipelines(st.text()))
        ... def test_lengths_resume(texts):
        ...     check_resume(lambda: texts.map(len), limit=5, fresh_process=False)
        >>> test_lengths_resume()
    """
    need("hypothesis", "testing")
    from hypothesis import strategies as st

    lists = st.lists(st.integers() if elements is None else elements, max_size=20)
    sources = lists.map(its.from_sequence) | lists.map(lambda xs: its.from_iterable(lambda: xs))
    steps = st.lists(st.tuples(st.sampled_from(_STAGES), st.integers(1, 5)), max_size=4)

    def chain(pipeline: P, chosen: list[Any]) -> P:
        return reduce(lambda p, step: step[0](p, step[1]), chosen, pipeline)

    def join(parts: Any) -> Any:
        joined = st.builds(lambda f, a, b: f(a, b), st.sampled_from(_JOINS), parts, parts)
        return st.builds(chain, joined, steps)

    return st.recursive(st.builds(chain, sources, steps), join, max_leaves=3)
