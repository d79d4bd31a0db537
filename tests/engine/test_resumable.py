import io
import json
import os
import signal
import threading

import numpy as np
import pytest

import iterstate as its

from ..support import (
    assert_exact,
    plain,
    read,
    restored,
    state_after,
    take,
)


def test_the_state_survives_json_and_torch():
    torch = pytest.importorskip("torch")
    pipeline = its.range(12).map(lambda x: {"b": b"", "a": np.full(2, x)}).shuffle(buffer=4)
    for position in range(13):
        state, file = state_after(pipeline, position), io.BytesIO()
        assert list(state) == ["iterstate"] and state["iterstate"].isascii()
        torch.save(json.loads(json.dumps(state)), file)
        state = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
        assert plain(list(restored(pipeline, state))) == plain(read(pipeline)[position:])


def test_a_state_needs_no_picklable_functions():
    lock = threading.Lock()
    assert assert_exact(lambda: its.range(5).map(lambda x: x + lock.locked())) == 5


@pytest.mark.slow
def test_the_state_is_right_from_a_signal_handler_and_from_a_thread():
    states = []

    def ring(x):
        if signal.getsignal(signal.SIGUSR2) != signal.SIG_DFL:
            os.kill(os.getpid(), signal.SIGUSR2)
        return x

    def make(fn):
        return its.range(3000).shuffle(buffer=50).map(fn).batch(3, collate=list)

    iterator = iter(make(ring))
    earlier = signal.signal(signal.SIGUSR2, lambda *_: states.append(iterator.state_dict()))
    take(iterator, 5)
    signal.signal(signal.SIGUSR2, earlier)
    iterator = iter(make(ring).prefetch(2))
    reader = threading.Thread(target=list, args=[iterator])
    reader.start()
    while reader.is_alive():
        states.append(iterator.state_dict())
    whole = read(make(ring))
    for state in states[:200]:
        other = restored(make(ring), state)
        assert whole[other.position :][:20] == take(other, 20)


def test_taking_the_state_does_not_wait_for_a_stalled_source():
    entered, release = threading.Event(), threading.Event()

    def stall(x):
        if x == 2:
            entered.set()
            release.wait()
        return x

    iterator = iter(its.range(5).map(stall))
    reader = threading.Thread(target=list, args=[iterator])
    reader.start()
    entered.wait()
    state = iterator.state_dict()
    release.set()
    reader.join()
    assert list(restored(its.range(5).map(stall), state)) == [2, 3, 4]


BASE = its.range(100).shuffle(buffer=10).map(int)


def test_every_damaged_character_is_found():
    text = state_after(BASE, 5)["iterstate"]
    damaged = [text[:i] + ("A" if c != "A" else "B") + text[i + 1 :] for i, c in enumerate(text)]
    for bad in [*damaged, *(text[:i] for i in range(len(text))), text + "AAAA", "é"]:
        with pytest.raises(its.CorruptError, match="the state is damaged"):
            restored(BASE, {"iterstate": bad})


def test_other_things_are_no_state():
    with pytest.raises(its.MismatchError, match="not iterstate's"):
        restored(BASE, {"epoch": 1})
    with pytest.raises(TypeError, match="state_dict"):
        restored(BASE, "text")
    with pytest.raises(its.MismatchError, match="saved from a Loader and is now an Iterator"):
        restored(BASE, its.Loader(BASE).state_dict())
    with pytest.raises(ValueError, match="choices"):
        restored(BASE, state_after(BASE, 1), allow={"seed"})


def test_an_unstorable_element_is_located():
    with pytest.raises(
        its.UnstorableError, match=r"stage 3, shuffle, state\['held'\]\[0\]\['x'\]: a .*object"
    ):
        state_after(its.range(5).map(lambda _: {"x": object()}).shuffle(buffer=3), 1)
