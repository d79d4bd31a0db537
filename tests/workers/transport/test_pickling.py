import collections
import pickle
import threading

import numpy as np
import pytest

import iterstate as its
from iterstate.workers.transport.pickling import by_column

from ...support import plain, python, read

Pair = collections.namedtuple("Pair", "x y")
FORMS = [
    lambda i: np.full(3, i),
    lambda i: np.full(i, i),
    lambda i: np.array(i),
    lambda i: np.full(3, i, np.int8 if i else np.int64),
    lambda i: np.full(3, i, ">i4"),
    lambda i: np.full(3, str(i) * i),
    lambda i: {"x": np.full((2, 2), i), "name": str(i), "inner": {"y": np.ones(1)}},
    lambda i: dict(sorted({"x": np.ones(2), "y": np.zeros(2)}.items(), reverse=i == 2)),
    lambda i: {True if i else 1: np.ones(2)},
    lambda i: (np.ones(2), i),
    lambda i: (np.ones(2), i)[: 1 + i % 2],
    lambda i: Pair(np.ones(2), i),
    lambda i: {},
    lambda i: None if i % 2 else np.ones(2),
]


class OddError(Exception):
    def __init__(self, a, b):
        super().__init__(f"{a} and {b}")
        self.filename = "a.jpg"


@pytest.mark.slow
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


@pytest.mark.slow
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


@pytest.mark.parametrize("form", FORMS)
def test_elements_come_out_as_they_went_in(form):
    elements = [form(i) for i in range(6)]
    assert plain(pickle.loads(pickle.dumps(by_column(elements), 5))) == plain(elements)


def test_like_arrays_travel_as_one_and_can_be_changed_one_by_one():
    buffers = []
    pickle.dumps(by_column([{"x": np.ones(9)}] * 50), 5, buffer_callback=buffers.append)
    rows = pickle.loads(pickle.dumps(by_column([np.ones(2)] * 5), 5))
    rows[0] += 1
    assert len(buffers) == 1 and [row.sum() for row in rows] == [4, 2, 2, 2, 2]


@pytest.mark.slow
def test_a_module_that_reads_from_workers_as_it_is_imported_gets_an_error(tmp_path):
    (tmp_path / "job.py").write_text(
        "import iterstate as its\n"
        "def double(x): return 2 * x\n"
        "list(its.lanes(lambda i: its.range(5).map(double), 2, workers=1, executor='process'))\n"
    )
    code = """
        sys.path.append(sys.argv[1])
        try:
            import job
        except TypeError as error:
            print(error)
    """
    assert "'job' reads the pipeline while it is being imported" in python(code, tmp_path)
