"""The counts of a mix that a cache or a user's stage stands after."""

from collections import Counter

import pytest

import iterstate as its

from ...support import take


def mixed():
    return its.mix({"a": its.from_sequence("a" * 130), "b": its.from_sequence("b" * 70)})


def given(iterator):
    (sources,) = [row["sources"] for row in iterator.stats() if row["stage"] == "mix"]
    return Counter({name: counts["elements"] for name, counts in sources.items()})


@pytest.mark.parametrize("on_disk", [False, True])
def test_a_mix_before_a_cache_counts_through_epochs_and_restores(tmp_path, on_disk):
    pipeline = mixed().cache(tmp_path if on_disk else None).batch(10, collate=list)
    loader, seen = its.Loader(pipeline), Counter()
    for step in range(50):
        seen.update(next(iter(loader)))
        assert given(loader) == seen
        if step % 7 == 0:
            state, loader = loader.state_dict(), its.Loader(pipeline)
            loader.load_state_dict(state)
            assert given(loader) == seen
    loader.close()


def test_a_mix_in_a_worker_before_a_cache_has_its_counts_at_the_end():
    loader = its.Loader(mixed().prefetch(64, executor="process").cache())
    with loader:
        assert given_after_epoch(loader) == {"a": 130, "b": 70}
        assert given_after_epoch(loader) == {"a": 260, "b": 140}


def given_after_epoch(loader):
    list(loader)
    return given(loader)


class Named(its.Stage):
    def __init__(self, upstream, inputs):
        self.upstream, self.inputs = upstream, inputs

    def settings(self):
        return {"inputs": self.inputs}

    def read(self, n):
        return self.upstream.read(n)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("inputs", "executor"),
    [(["x", "y"], "thread"), (["x"], "thread"), ([], "thread"), (1, "thread"), (["x"], "process")],
)
def test_a_setting_named_inputs_does_not_hide_the_counts(inputs, executor):
    with iter(mixed().apply(Named, inputs).repeat().prefetch(2, executor=executor)) as iterator:
        assert Counter(take(iterator, 230)) == given(iterator)
