import pytest

import iterstate as its
from iterstate.checkpoint.folder import manifest
from iterstate.store import frames

from ..helpers import saved


def test_a_part_copied_from_another_checkpoint_is_detected(tmp_path):
    saver, _ = saved(tmp_path, [2, 3])
    old, new = sorted(tmp_path.glob("*/rank-0.0"))
    new.write_bytes(old.read_bytes())
    with pytest.raises(its.CorruptError, match="not the one in the manifest"):
        saver.restore(3)


@pytest.mark.parametrize(
    "change",
    [
        {"folder": "../elsewhere"},
        {"step": 2},
        {"parts": {"../../x": [[1], b""]}},
        {"world_size": 10**12},
        {"items": {"box": "external-0/../.."}},
        {"external": {"/etc/passwd": [1, b""]}},
        {"items": 3},
        {"history": [{"step": 1}]},
    ],
)
def test_a_manifest_cannot_name_files_outside_its_folder(tmp_path, change):
    saver, _ = saved(tmp_path, [1])
    path = next(tmp_path.glob("*.manifest"))
    path.write_bytes(
        frames.dumps("manifest", manifest.decode(path.read_bytes(), 1)._asdict() | change)
    )
    with pytest.raises(its.CorruptError, match="manifest is bad"):
        saver.restore()
