"""The model of changed runs notices faults that are planted in the source, one at a time."""

import inspect
import textwrap
from random import Random
from typing import NamedTuple

import pytest

from iterstate import MismatchError
from iterstate.engine.restore.load import compare_functions
from iterstate.sources.changes.change import FileChange
from iterstate.stages.cache import Cache
from iterstate.stages.zip import Zip
from iterstate.workers.hosting.remote_pipeline import Source

from .test_changes import CONTENTS, EDITS, FILES, run

pytestmark = pytest.mark.filterwarnings("ignore:.*twice")


class Fault(NamedTuple):
    function: object
    right: str
    wrong: str
    what: list[str]  # The kinds of change to draw.
    seed: int  # If runs come to be drawn in another way, the search goes on from here.


FAULTS = {
    "an edited filter is taken to shift nothing": Fault(
        compare_functions, "not (recipe.one_to_one or only_stacks)", "False", EDITS, 255
    ),
    "a longer file between shards is not looked for": Fault(
        FileChange.check_altered_files, "not self.altered", "True", CONTENTS, 173
    ),
    "a zip trusts its lengths after a removal": Fault(
        Zip.within_length, "not self.has_shifted", "True", FILES, 459
    ),
    "a cache lets its files change": Fault(
        Cache.restore_from, 'rules.for_rereading("the cache")', "rules", FILES, 0
    ),
    "a worker is not told of the older order": Fault(
        Source.origin, "self.context", "self.context._replace(history={})", FILES, 1
    ),
}


def plant(monkeypatch, fault):
    source = textwrap.dedent(inspect.getsource(fault.function))
    assert source.count(fault.right) == 1, "the source has changed, so plant the fault anew"
    source = "from __future__ import annotations\n" + source.replace(fault.right, fault.wrong)
    exec(source, found := {})
    monkeypatch.setattr(fault.function, "__code__", found[fault.function.__name__].__code__)


@pytest.mark.soak_except("a cache lets its files change")
@pytest.mark.parametrize("fault", FAULTS.values(), ids=FAULTS)
def test_a_planted_fault_loses_or_repeats_a_record_in_the_model(fault, monkeypatch):
    def is_noticed(seed):
        try:
            run(Random(seed), fault.what, anywhere=True, wide=True, note=lambda _: None)
        except AssertionError as error:
            return str(error).startswith(("lost", "repeated")) or None
        except MismatchError:
            return None
        return False

    plant(monkeypatch, fault)
    seed = next(filter(is_noticed, range(fault.seed, fault.seed + 2000)))
    monkeypatch.undo()
    assert is_noticed(seed) is False, "that run fails without the fault too"
