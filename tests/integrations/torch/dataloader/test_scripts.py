"""Unbroken, a random script gets torch's order. Killed anywhere, it resumes exactly."""

import os
import random
import re
import warnings

import pytest

import iterstate as its

torch = pytest.importorskip("torch")
pytest.importorskip("torchdata.stateful_dataloader")

from iterstate.integrations.torch import DataLoader  # noqa: E402

from .loaders import in_new_process  # noqa: E402
from .scripts import Script  # noqa: E402

MANY = int(os.environ.get("ITERSTATE_SCRIPTS", 1))


def without_noise(value):
    return re.sub(r"'noise': [^}]*", "", repr(value))


def run(script, *args, **options):
    def quietly():
        warnings.simplefilter("ignore")
        try:
            return script.run(*args, **options)
        except (its.Error, StopIteration) as error:
            return str(error)

    return in_new_process(quietly)


def check(script, kills):
    whole, checkpoints, count = run(script, DataLoader)
    if script.kind != "seeded":
        assert without_noise(whole) == without_noise(run(script, torch.utils.data.DataLoader)[0])
    for number in random.Random(count).sample(range(count), min(kills, count)):
        if not script.saves_always:
            seen, (checkpoint,), _ = run(script, DataLoader, save_at=number)
            assert seen == whole
        else:
            checkpoint = checkpoints[number]
        epoch, done = checkpoint["at"]
        last = epoch - (not done)
        lengths = [sum(step[0] == one for step in whole) for one in (last - 1, last)]
        if script.leaves_passes and lengths[0] != lengths[1]:
            continue  # With no like pass to go by, the loader may finish the one that was left.
        resumed = run(script, DataLoader, checkpoint)
        if isinstance(resumed, str):
            way_out = "Peek before you load" + "|give it state_dict" * (script.kind == "keeping")
            assert script.peek == "after the load" and re.search(way_out, resumed), resumed
            continue
        expected, found = whole[checkpoint["seen"] :], resumed[0]
        if script.asks_loader and script.leaves_passes and done == script.steps:
            expected = whole[len(whole) - len(found) :]  # It has skipped that epoch's validation.
            assert len(expected) >= len(whole) - checkpoint["seen"] - 1
            if script.validates:
                continue
        assert found == expected, checkpoint["at"]


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(30 * MANY))
def test_a_script_without_workers(seed):
    check(Script.at_random(seed, with_workers=False), kills=3)


@pytest.mark.slow
@pytest.mark.soak
@pytest.mark.parametrize("seed", range(1000, 1000 + 40 * MANY))
def test_a_script_with_workers(seed):
    check(Script.at_random(seed, with_workers=True), kills=3)
