import pytest

import iterstate as its
from iterstate.store import codec, frameworks

from ..support import assert_exact
from .helpers import round_trip

pa = pytest.importorskip("pyarrow")


def table(n):
    columns = {"n": [n, None, 2], "ids": [[n], [], None], "word": ["a", str(n), "a"]}
    found = pa.table(columns, metadata={"origin": "test"})
    return found.set_column(2, "word", found["word"].dictionary_encode())


def test_arrow_values_come_back_with_their_types():
    whole = pa.concat_tables([table(0), table(1)])
    batch, large = whole.to_batches()[1], pa.table({"n": range(50_000)})
    values = [whole, whole[2:5], whole[:0], large, batch, batch[:0], whole.schema, whole["word"]]
    values += [batch["ids"], batch["ids"][:0], batch["ids"][0], batch["n"][1], batch["word"][1]]
    for value, found in zip(values, round_trip(values), strict=True):
        assert type(found) is type(value) and found.equals(value)
    assert round_trip(whole).schema.metadata == {b"origin": b"test"}
    assert codec.pack(large[5:7]).size < 1000
    assert codec.fingerprint([batch]) is None
    assert codec.pack(codec.unpack(codec.pack(large), inspect=True)).size > large.nbytes


def test_tables_in_a_buffer_and_in_flat_map_resume():
    def make():
        return its.range(5).map(table).shuffle(buffer=3).flat_map(lambda t: t.to_pylist())

    assert assert_exact(make) == 15


def test_a_stream_that_is_cut_short_is_damage(monkeypatch):
    whole = frameworks.arrow_bytes
    monkeypatch.setattr(frameworks, "arrow_bytes", lambda *arguments: whole(*arguments)[:-20])
    with pytest.raises(its.CorruptError):
        round_trip(table(0))
