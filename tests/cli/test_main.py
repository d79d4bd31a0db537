import pytest

import iterstate as its

from ..support import python


def test_a_url_is_inspected_without_importing_torch(s3):
    torch = pytest.importorskip("torch")
    url, options, _ = s3
    data = iter(its.range(9).map(torch.ones).shuffle(buffer=3))
    next(data)
    its.Saver(f"{url}/run", {"data": data}, storage_options=options).save(4)
    env = {f"FSSPEC_S3_{name.upper()}": value for name, value in options.items()}
    code = """
        from iterstate.cli import main
        assert [main([command, sys.argv[1]]) for command in ("ls", "verify", "show")] == [0, 0, 0]
        assert "torch" not in sys.modules
    """
    assert "holds 2" in python(code, f"{url}/run", env=env)


def test_bad_usage_is_reported_in_one_line(cli, run, tmp_path):
    (tmp_path / "empty").write_text("")
    for words in (
        [],
        ["nonsense"],
        ["ls"],
        ["ls", tmp_path / "none\n"],
        ["ls", "odd://x"],
        ["show", run, "--step", "9"],
        ["show", run, "--step", "x"],
        ["check", "json"],
        ["check", "no_such:f"],
        ["check", "time:time"],
        ["check", "a:b", "--limit", "0"],
        ["demo", tmp_path / "none"],
        ["demo", tmp_path / "empty"],
    ):
        assert cli(*words, code=2).startswith("iterstate: ")
    assert (
        cli("ls", tmp_path)
        == cli("show", tmp_path, code=1)
        == cli("verify", tmp_path, code=1)
        == "no checkpoints\n"
    )
