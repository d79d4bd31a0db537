"""States that release 2 wrote for programs whose files are now read in another way."""

import json
import shutil
from pathlib import Path

import pytest
from fsspec.implementations.memory import MemoryFileSystem

import iterstate as its

from ..support import ROOT, read, restored

FOLDER = ROOT / "fixtures" / "format-2" / "upgrades" / "readers"
SAVED = json.loads((FOLDER / "states.json").read_text())

pytestmark = pytest.mark.filterwarnings("ignore:restored although")


@pytest.fixture(autouse=True)
def in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FOLDER, tmp_path / "readers"))


def assert_goes_on(name, pipeline, **options):
    rest = restored(pipeline, SAVED[name]["state"], **options)
    assert [x.tolist() if hasattr(x, "tolist") else x for x in rest] == SAVED[name]["rest"]


def test_hidden_files_of_a_store_count_as_removed_or_can_be_named(monkeypatch):
    monkeypatch.setattr(MemoryFileSystem, "store", {})
    for name, text in {".copies/a": b"x\ny\n", "a": b"1\n2\n", "b": b"3\n4\n"}.items():
        MemoryFileSystem().pipe(f"/hidden/{name}.txt", text)
    pattern = "memory://hidden/**/*.txt"
    with pytest.raises(its.MismatchError, match=r"\.copies/a\.txt"):
        restored(its.read_lines(pattern), SAVED["hidden"]["state"])
    assert_goes_on("hidden", its.read_lines(pattern), allow={"data"})
    assert_goes_on("hidden", its.read_lines(["memory://hidden/.copies/*", pattern]))


def test_a_marker_beside_the_data_changes_neither_the_state_nor_the_order():
    paths = its.files("spark/*").shuffle(seed=1)
    assert_goes_on("marker", paths.interleave(its.read_jsonl, cycle=2))


def test_a_state_inside_a_writers_own_file_goes_on_after_it_or_in_it_if_it_is_named():
    assert list(restored(its.read_jsonl("spark/**"), SAVED["bookkeeping"]["state"])) == [1, 2, 3, 4]
    paths = sorted(str(path) for path in Path("spark").rglob("*") if path.is_file())
    assert_goes_on("bookkeeping", its.read_jsonl(paths))


def test_a_padded_title_needs_an_empty_line_below_it():
    assert_goes_on("title", its.read_csv("title.csv"))  # The state has the open file's header.
    path = Path("title.csv")
    path.write_text(path.read_text().replace("\n", "\n\n", 1))
    assert_goes_on("title", its.read_csv(path), allow={"data"})


def test_a_json_file_whose_one_array_is_a_record_needs_another_name():
    with pytest.raises(its.DataError, match="one JSON array"):
        read(its.read_jsonl("array.json"))
    Path("array.json").rename("array.jsonl")
    assert_goes_on("array", its.read_jsonl(["more.json", "array.jsonl"]), allow={"data"})


def test_a_parser_that_is_to_give_keys_has_to_list_them():
    assert_goes_on("keys", its.read_files("object.json", lambda file: list(json.load(file))))


def test_a_source_with_no_window_is_taken_out_of_its_mix():
    windows = its.read_tokens("long.bin", length=4, dtype="u2")
    assert_goes_on("short", its.mix({"long": windows}), allow={"mix"})
