import numpy as np
import pytest

import iterstate as its

from ...support import assert_exact, read, restored, state_after, take, unseen


def test_a_generator_may_reuse_its_buffer_and_is_closed():
    closed = []

    def generate():
        buffer = np.zeros(1)
        try:
            for buffer[0] in range(9):
                yield buffer
        finally:
            closed.append(True)

    assert read(its.from_iterable(generate).batch(3), 1)[0].ravel().tolist() == [0, 1, 2]
    assert closed


class Counting:
    """The iterator has the state methods, and its iterable does not."""

    def __init__(self):
        self.at = 0

    def __iter__(self):
        return self

    def __next__(self):
        self.at += 1
        if self.at > 700:
            raise StopIteration
        return self.at

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


def test_state_methods_on_the_iterator_are_used_and_may_be_gone_at_the_restore():
    iterable = type("Iterable", (), {"__iter__": lambda _: Counting()})
    assert assert_exact(lambda: its.from_iterable(iterable), every=64) == 700
    state = state_after(its.from_iterable(unseen(iterable)), 600)
    assert next(restored(its.from_iterable(unseen(lambda: range(1, 701))), state)) == 601


@pytest.mark.parametrize(
    ("other", "message"), [(range(1, 9), "another element"), (range(3), "only 3")]
)
def test_an_iterable_that_gives_other_data_is_refused(other, message):
    state = state_after(its.from_iterable(unseen(lambda: range(8))), 5)
    with pytest.raises(its.MismatchError, match=message):
        restored(its.from_iterable(unseen(lambda: other)), state)


def test_a_generator_that_is_given_twice_is_refused():
    generator = (x for x in range(3))
    with pytest.raises(ValueError, match="read already"):
        read(its.from_iterable(lambda: generator).repeat(2))


def test_an_iterable_in_place_of_a_function_is_refused():
    with pytest.raises(TypeError, match="takes a function"):
        its.from_iterable([1])


def test_an_iterable_whose_state_is_inexact_is_read_again():
    class Inexact(Counting):
        def state_dict(self):
            return {"at": self.at + 10}

    pipeline = its.from_iterable(Inexact)
    assert assert_exact(lambda: pipeline, every=64) == 700
    iterator = restored(pipeline, state_after(pipeline, 300))
    take(iterator, 300)
    assert list(restored(pipeline, iterator.state_dict())) == list(range(601, 701))


class Epochs:
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return iter([(self.epoch, i) for i in range(2)])


def test_set_epoch_follows_the_loader_and_the_passes_of_a_repeat():
    shared = Epochs()
    pipeline = its.from_iterable(lambda: shared)
    expected = [(epoch, i) for epoch in range(3) for i in range(2)]
    loader = its.Loader(pipeline)
    assert [x for _ in range(3) for x in loader] == read(pipeline.repeat(3)) == expected
    assert_exact(lambda: pipeline.repeat(3))
    loader = its.Loader(pipeline.repeat(2))
    assert len({epoch for _ in range(3) for epoch, _ in loader}) == 6


def test_an_epoch_that_the_user_has_set_is_kept():
    shared = Epochs()
    shared.set_epoch(7)
    assert read(its.from_iterable(lambda: shared)) == [(7, 0), (7, 1)]


def test_a_state_from_before_set_epoch_was_called_finishes_its_pass_as_it_began():
    state = {"iterstate": OLD_STATE}
    iterator = restored(its.from_iterable(Epochs).repeat(3), state)
    assert list(iterator) == [(0, 1), (2, 0), (2, 1)]


# Release 1 stored this after three elements of the pipeline above.
OLD_STATE = (
    "SVRTVAEBuAAAAOAAAAAotS/9IOB9BQByCiYpcCtsDvBC4IhAN204R8DCkGbjTBINkTBCYEN2k6tzxV92mwNVF0RLIwFH"
    "X0LH80CQO/lY1HBduHGqvoSOZ4CiAmspAwWLgCXJsi7ey3CbGOpa4bDXd3Q4em2Q04zjf3vaZtG454OFFxEsmmMFCEKi"
    "l9H3jGjbkjGslNE27huVEPf43A9OKoE9uNGDxsYT3zXuDSaKiUcBBAcAMIgxOueimIxhPNfIbwnFDKANMUUMmfeHmac="
)
