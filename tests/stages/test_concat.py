import os

import pytest

import iterstate as its

from ..support import (
    restored,
    state_after,
    take,
)


@pytest.mark.parametrize("position", [0, 70])
def test_finished_inputs_hold_no_file_open(tmp_path, position):
    for i in range(40):
        (tmp_path / f"{i}").write_text("1\n2\n3\n")
    pipeline = its.concat(*(its.read_jsonl(tmp_path / f"{i}").take(2) for i in range(40)))
    state, before = state_after(pipeline, position), len(os.listdir("/dev/fd"))
    with restored(pipeline, state) as iterator:
        take(iterator, 75 - position)
        assert len(os.listdir("/dev/fd")) <= before + 1
