import pytest

import iterstate as its
from tests.support import restored, state_after


def table(saved, present, n=4):
    with pytest.raises(its.MismatchError) as caught:
        restored(present, state_after(saved, n))
    _, _, text = str(caught.value).partition("\n\n")
    assert text == caught.value.comparison
    return text.splitlines()


def test_a_refusal_shows_both_pipelines_and_marks_each_difference(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.txt").write_text("some text\n" * 50)
    lines = its.read_lines("*.txt").map(str.encode)
    saved = lines.pack(8).batch(2)
    present = lines.filter(len).pack(16).prefetch(2)
    assert table(saved, present) == [
        "    saved                  present",
        "    read_lines('*.txt')    read_lines('*.txt')",
        "    .map(encode)           .map(encode)",
        "  +                        .filter(len)",
        "  ! .pack(length=8)        .pack(length=16)",
        "  - .batch(size=2)",
    ]


def test_opened_inputs_and_further_lanes_are_left_out():
    opened = its.range(9).interleave(lambda n: its.range(n + 5), cycle=3)
    for pipeline in (opened, its.lanes(lambda _: its.range(9), 3)):
        assert [line[2] for line in table(pipeline, pipeline.map(int))] == [" ", " ", " ", "+"]


def test_a_difference_inside_an_interleave_is_shown_there():
    def pipeline(seed):
        return its.range(3).interleave(lambda _: its.range(9).shuffle(buffer=3, seed=seed), cycle=1)

    assert table(pipeline(0), pipeline(1))[-1].split("    ") == [
        "  ! .shuffle(buffer=3, seed=0)",
        ".shuffle(buffer=3, seed=1)",
    ]


def test_the_inputs_of_a_mix_are_indented():
    lines = table(its.range(9), its.mix({"a": its.range(9), "b": its.range(5).map(abs)}))
    assert [line[2] for line in lines] == [" ", " ", "+", "+", "+"]
    assert lines[-2].index(".map") == lines[-1].index("mix(") + 2


def test_a_users_text_cannot_act_on_the_terminal():
    def sly(x):
        return x

    sly.__name__ = "\x1b[2J"
    assert "\x1b" not in "".join(table(its.range(9), its.range(9).map(sly)))
