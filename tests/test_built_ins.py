"""A built-in stage works without these parts, so no other test notices that one was forgotten."""

import pytest

import iterstate as its
from iterstate.engine.roles import _Unknown
from iterstate.replay.tracers import _TRACERS

from . import frozen
from .sources.sample_files import READERS


@pytest.fixture(scope="module")
def recipes():
    """Every built-in stage and reader, as test_frozen.py checks that none is missing there."""
    found = [recipe for make in frozen.PIPELINES.values() for recipe in make()._recipe.walk()]
    return [recipe for recipe in found if recipe.stage.__module__.startswith("iterstate.")]


def test_no_further_stage_lacks_a_role(recipes):
    treated_as_a_users = {"from_iterable", "read_tokens", "scan", "to_device"}
    missing = {recipe.kind for recipe in recipes if type(recipe.role) is _Unknown}
    assert missing == treated_as_a_users, "Subclass Role, or list a reader in _FORMATS in reader.py"


def test_every_stage_has_a_tracer(recipes):
    traced = {recipe.plan.inline_stage or recipe.stage for recipe in recipes}
    missing = [one for one in traced if not (one.tracer or issubclass(one, tuple(_TRACERS)))]
    assert missing == [], "Add it to the table in iterstate/replay/tracers.py"


def test_every_format_is_in_the_tests_of_all_readers():
    formats = {name.removeprefix("read_") for name in its.__all__ if name.startswith("read_")}
    assert formats - {"files", "tokens"} == set(READERS), "Add it to tests/sources/sample_files.py"
