from ..support import python


def test_show_needs_none_of_the_user_s_code(cli, run):
    text = python("from iterstate.cli import main; main(['show', sys.argv[1], '--step', '1'])", run)
    for part in (
        '"train": Loader',
        "epoch 0, position 7",
        "shuffle(buffer=11, seed=0",
        "at 7, holds 10, 703.",
        "   ├─ 'n': shuffle(",
        "in 'a.txt'",
        '"\\u001b[2J": dict',
        '"val" (active)',
        '"ext": External, 495 B',
    ):
        assert part in text
    stage = cli("show", run, "--json")["items"][0]["stage"]
    assert (stage["held"], stage["inputs"][0]["position"]) == (10, 17)
