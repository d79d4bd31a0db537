"""Records stay bytes on their way to a buffer, and neither a function nor a state can tell."""

import json

import pytest
from msgspec import Raw

import iterstate as its

from ..support import restored, take

VALUES = [{"n": n, "text": "x" * (2000 if n % 9 == 0 else 3)} for n in range(60)] + [None, 1e400]


def is_value(x):
    assert not isinstance(x, Raw)
    return 1


BETWEEN = {
    "mix": lambda p: its.mix({"a": p.repeat(2), "b": its.from_sequence([b"{}", [1]] * 9)}),
    "shard": lambda p: its.concat(p, p).shard(0, 2),
    "filter": lambda p: p.filter(is_value).repeat(2),
    "sized mix": lambda p: its.mix({"a": p}, size=is_value),
    "interleave": lambda p: p.interleave(lambda x: its.from_sequence([x] * is_value(x)), cycle=2),
    "cache": lambda p: p.cache().repeat(2),
}


@pytest.mark.parametrize("between", BETWEEN)
def test_elements_and_states_are_those_of_parsed_records(tmp_path, monkeypatch, between):
    (tmp_path / "a.jsonl").write_text("".join(json.dumps(x) + "\n\n" for x in VALUES[:-1]))
    (tmp_path / "b.jsonl").write_text("".join(json.dumps(x) + "\n" for x in VALUES))

    def make():
        records = its.files(tmp_path / "*.jsonl").interleave(its.read_jsonl, cycle=2)
        return BETWEEN[between](records).shuffle(buffer=40).batch(7, collate=list)

    def trace():
        iterator = iter(make())
        found = [(batch, iterator.state_dict()) for batch in iterator]
        assert list(restored(make(), found[2][1])) == [batch for batch, _ in found[3:]]
        return found

    iterator = iter(make())
    take(iterator, 1)
    held = iterator._runner.node.inputs[0].stage.held
    assert any(isinstance(x, Raw) for x in held) == (between in ("mix", "shard"))
    found = trace()
    monkeypatch.setattr("iterstate.engine.roles.Role.passes_unparsed", False)
    assert found == trace()
