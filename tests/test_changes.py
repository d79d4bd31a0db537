"""A run that is changed under way loses and repeats no record. tests/changes.py has the account."""

import tempfile
from pathlib import Path
from random import Random

import pytest
from hypothesis import Phase, given, note, settings
from hypothesis import strategies as st

from .changes import Run

# With so few files, an interleave may rightly warn that it has one of them open twice.
pytestmark = pytest.mark.filterwarnings("ignore:.*twice")

STAGES = ["add", "add", "remove", "resize", "mix"]
FILES = ["add files", "remove files", "swap files"]
EDITS = ["edit", "edit", "add"]  # An added stage is one more to edit.
CONTENTS = ["append to files", "append to files", "remove files", "put back files"]

randoms = st.randoms(use_true_random=False)
# One example restores dozens of times, so shrinking would take minutes. A failure shows its notes.
fewer = settings(max_examples=settings().max_examples // 6, phases=[Phase.generate])


def run(random, what, **options):
    with tempfile.TemporaryDirectory() as folder:
        return Run(random, Path(folder), what, **options).go()


@pytest.mark.slow
@fewer
@given(randoms)
def test_an_accepted_change_of_stages_loses_and_repeats_nothing(random):
    run(random, STAGES, note=note)


@pytest.mark.slow
@fewer
@given(randoms)
def test_an_accepted_change_of_files_loses_and_repeats_nothing(random):
    run(random, FILES, note=note)


@pytest.mark.soak
@pytest.mark.slow
@fewer
@given(randoms)
def test_accepted_changes_of_all_kinds_go_together(random):
    run(random, STAGES + FILES + EDITS + CONTENTS, wide=True, note=note)


@pytest.mark.slow
@fewer
@given(randoms)
def test_any_change_is_refused_or_right(random):
    run(random, STAGES + FILES + EDITS + CONTENTS, anywhere=True, wide=True, note=note)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("what", "seed", "situations"),
    [
        (STAGES, 143, {"add", "remove", "resize", "two in a row", "a loader"}),
        (STAGES, 143, {"hosted lanes", "new world size of lanes"}),
        (STAGES, 82, {"mix", "inside an interleave", "shards in different passes"}),
        (STAGES, 28, {"lanes in different passes"}),
        (STAGES, 8, {"new world size of shards"}),
        (STAGES, 5, {"held elements counted"}),
        (FILES, 3, {"files added", "files removed", "new files that have to join", "a loader"}),
        (FILES, 3, {"hosted lanes", "new world size of lanes", "two in a row"}),
        (FILES, 8, {"new world size of shards"}),
        (FILES, 11, {"shards in different passes"}),
        (FILES, 28, {"lanes in different passes"}),
    ],
)
def test_the_hard_situations_occur(what, seed, situations):
    """After a change to how runs are drawn, try seeds until each of these occurs again."""
    assert situations <= run(Random(seed), what)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("what", "seed", "situations"),
    [
        (EDITS, 37, {"edit", "a zip", "a cache", "hosted lanes"}),
        (["remove files", "put back files"], 1, {"files put back"}),
        (CONTENTS, 209, {"files appended to", "a zip", "hosted lanes"}),
    ],
)
def test_edits_and_longer_files_meet_zips_caches_and_hosted_lanes(what, seed, situations):
    assert situations <= run(Random(seed), what, wide=True)


@pytest.mark.slow
@pytest.mark.parametrize("seed", [11, 38])
def test_edits_that_would_make_shards_overlap_are_drawn_and_refused(seed):
    assert "refused" in run(Random(seed), STAGES, anywhere=True)


@pytest.mark.slow
@pytest.mark.soak
@pytest.mark.parametrize(("what", "seed"), [(STAGES, 67), (FILES, 3)])
def test_lanes_may_be_hosted_in_processes(what, seed):
    assert "hosted lanes" in run(Random(seed), what, executor="process")


@pytest.mark.parametrize(
    ("seed", "anywhere"),
    [
        pytest.param(61169, False, id="a lane that had ended goes on"),
        pytest.param(30004, True, id="to_device comes before unparsed lines"),
    ],
)
def test_rare_runs(seed, anywhere):
    run(Random(seed), STAGES + FILES, anywhere=anywhere)
