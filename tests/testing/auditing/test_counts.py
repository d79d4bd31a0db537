"""The audit's counts equal those of an oracle that puts an id into each record."""

import os
from collections import Counter

import numpy as np
import pytest
from hypothesis import assume, given, settings

from iterstate.testing import audit
from iterstate.testing.auditing.epoch import Epoch
from iterstate.testing.auditing.numbering import SHIFT, ids_of

from ...replay import test_tracing as traced
from ...replay.test_tracing import folder  # noqa: F401

# These put one reading of a record into several elements, which the ids alone cannot tell apart
# from a repeat.
SPREADING = "flat_map", "split pack", "zip"


def delivered_by_audit(pipeline, monkeypatch):
    """Return the report, and the oracle's id of each record in each step, as the audit has them."""
    steps, deliver = [], Epoch.deliver

    def note(epoch, origins):
        for origin in origins:
            records = [one >> SHIFT for one in ids_of(origin) if one >= 0]
            sets, numbers = epoch.numbering.locate(np.array(records, np.int64))
            files = [epoch.numbering.sets[index] for index in sets]
            starts = [100 * int(os.path.basename(f.name)[0]) if f.is_file else 0 for f in files]
            steps.append((numbers + starts).tolist())
        return deliver(epoch, origins)

    with monkeypatch.context() as patch:
        patch.setattr(Epoch, "deliver", note)
        return audit(lambda *_: pipeline), steps


@pytest.mark.slow
@settings(max_examples=60)
@given(recipe=traced.recipes)
def test_each_step_is_followed_to_the_records_that_it_holds(folder, recipe):  # noqa: F811
    assume("'files'" not in repr(recipe) or "'flat_map'" not in repr(recipe))
    pipeline = traced.build(recipe, folder)
    try:
        expected = list(pipeline)
    except ValueError as error:  # A map that fails on all its elements raises after all.
        assume("failed on every element" not in str(getattr(error, "__notes__", "")))
        raise
    report, steps = delivered_by_audit(pipeline, pytest.MonkeyPatch())
    assert steps == expected
    # An id alone does not say which of several sources in memory it is from.
    counts = Counter(number for step in expected for number in step)
    is_telling = not recipe[2] or all(number >= 100 for number in counts)
    if report.repeated is None:
        is_misfit = any("does not get the same stream" in text for text in report.problems)
        assert is_misfit or "files(" in repr(pipeline) or "unbatch(" in repr(pipeline)
    elif is_telling and not any(name in repr(recipe) for name in SPREADING):
        assert report.repeated == sum(count > 1 for count in counts.values())
        if None not in (report.missed, *report.left_out.values()):
            assert report.records - report.missed - sum(report.left_out.values()) == len(counts)
    if ".shard(" not in repr(pipeline):
        assert not report.missed, report
