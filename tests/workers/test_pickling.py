import threading

import pytest

import iterstate as its

from ..support import (
    python,
    read,
)


class OddError(Exception):
    def __init__(self, a, b):
        super().__init__(f"{a} and {b}")
        self.filename = "a.jpg"


def test_errors_in_a_process_keep_their_type_and_say_where():
    def fail(x):
        raise (OddError(1, 2) if x else FileNotFoundError(2, "gone", "a.jpg"))

    for start, kind, message in [(0, FileNotFoundError, "a.jpg"), (1, OddError, "1 and 2")]:
        with pytest.raises(kind, match=message) as caught:
            read(its.range(start, 2).map(fail, workers=1, executor="process"))
        assert caught.value.filename == "a.jpg"
        assert "in fail" in caught.value.__notes__[0]
        assert caught.value.__notes__[1] == "in stage 2, map, at position 0"


def test_what_cannot_travel_is_named():
    lock = threading.Lock()
    with pytest.raises(TypeError, match='cannot be sent.*executor="thread"'):
        read(its.range(3).map(lambda x: lock.locked(), workers=1, executor="process"))
    with pytest.raises(TypeError, match="pickle"):
        read(its.range(3).map(lambda x: threading.Lock(), workers=1, executor="process"))


@pytest.mark.parametrize("executor", ['"process"', "ProcessPoolExecutor(1, get_context('spawn'))"])
def test_a_submodule_that_is_named_only_in_a_comprehension_reaches_the_worker(executor):
    printed = python(f"""
        import xml.sax.saxutils
        from concurrent.futures import ProcessPoolExecutor
        from multiprocessing import get_context
        escape = lambda texts: [xml.sax.saxutils.escape(text) for text in texts]
        print(*its.from_sequence(["<>"]).map(escape, workers=1, executor={executor}))
    """)
    assert printed == "['&lt;', '&gt;']\n"
