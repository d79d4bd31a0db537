import pytest

import iterstate as its

from ..support import flip


def test_ls_lists_the_steps_and_what_is_set_aside(cli, run):
    assert [row["step"] for row in cli("ls", run, "--json")["checkpoints"]] == [1, 2]
    text = cli("ls", run)
    assert "train, \\x1b[2J, other" in text and "set aside: 000000000003-" in text


@pytest.mark.parametrize("pattern", ["*2.manifest", "*2-*/rank-0.0", "*2-*/ext*/a.txt"])
def test_verify_finds_a_flipped_bit_in_any_file(cli, run, pattern):
    assert cli("verify", run, "--json")["ok"]
    flip(next(run.glob(pattern)))
    assert "step 1: whole" in cli("verify", run, code=1)
    assert [row["ok"] for row in cli("verify", run, "--json", code=1)["checkpoints"]] == [
        True,
        False,
    ]
    if "manifest" in pattern:
        assert "damaged" in cli("ls", run, code=1) and "damaged" in cli("show", run, code=1)


def test_a_manifest_that_links_to_nothing_is_reported_as_damage(cli, run):
    (run / "000000000009.manifest").symlink_to("nowhere")
    for command in ("ls", "verify", "show"):
        assert "link to nothing" in cli(command, run, code=1)


def test_ls_shows_the_scores_and_the_best(cli, tmp_path):
    saver = its.Saver(tmp_path, {"box": {}}, keep=None, best_is="highest")
    for step, score in enumerate([0.25, 0.75, float("nan")]):
        saver.save(step), saver.score(score)
    saver.save(3)
    rows = cli("ls", tmp_path, "--json")["checkpoints"]
    assert [row.get("score") for row in rows] == [0.25, 0.75, "nan", None]
    assert [row["step"] for row in rows if row.get("best")] == [1]
    assert "0.75  box  <- best (highest)" in cli("ls", tmp_path)
