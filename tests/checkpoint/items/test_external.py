import threading
from pathlib import Path

import pytest

import iterstate as its
from iterstate.checkpoint.items.external import FileItem, PendingFiles


class Notes(FileItem):
    """Writes one file on the saver's thread, once it may, and another at the commit."""

    def __init__(self, text):
        self.text, self.may_write = text, threading.Event()

    def _start_save(self, where, background, buffers):
        text = self.text

        def write():
            assert self.may_write.wait(60)
            Path(where.path, "text").write_text(text)
            return [f"{where.folder}/text"], len(text)

        return PendingFiles(write, lambda sizes: Path(where.path, "index").write_text(str(sizes)))

    def _prepare_load(self, where, files):
        assert files == {"text", "index"}
        text = Path(where.path, "text").read_text()
        assert Path(where.path, "index").read_text() == f"[{len(text)}]"
        return lambda: setattr(self, "text", text)


@pytest.mark.parametrize("damaged", ["text", "index"])
def test_files_written_in_the_background_or_at_the_commit_are_verified(tmp_path, damaged):
    notes = Notes("first")
    saver = its.Saver(tmp_path, {"notes": notes})
    saver.save(1, wait=False)
    notes.text = "second"
    assert saver.steps() == []
    notes.may_write.set()
    saver.save(2)
    next(tmp_path.glob(f"*2-*/external-0/{damaged}")).write_text("bad")
    with pytest.warns(UserWarning, match=f"2 is damaged.*{damaged}"):
        assert (saver.restore(), notes.text) == (1, "first")


def test_an_external_item_is_loaded_in_its_turn(tmp_path):
    before, after, seen = {"n": 1}, {"n": 1}, []
    external = its.External(len, lambda folder: seen.extend([before["n"], after["n"]]))
    saver = its.Saver(tmp_path, {"before": before, "external": external, "after": after})
    saver.save(1)
    before["n"] = after["n"] = 2
    saver.restore()
    assert seen == [1, 2]
