"""The examples, killed mid-epoch and run again: the weights are those of an unbroken run."""

import signal

import pytest

import iterstate as its

from .jobs import EXAMPLES, run, steps, weights

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("name", "library", "ranks"),
    [
        ("torch_loop", "torch", 0),
        ("lightning_fit", "lightning", 0),
        ("transformers_trainer", "transformers", 0),
        ("transformers_trainer", "transformers", 2),
        ("jax_optax", "optax", 0),
    ],
)
def test_a_resumed_run_has_the_same_weights(data, tmp_path, name, library, ranks):
    pytest.importorskip(library)
    job = EXAMPLES / f"{name}.py", data / "text/tinyshakespeare.txt"
    whole = steps(run(*job, tmp_path / "whole", ranks=ranks)[0])
    run(*job, tmp_path / "broken", ranks=ranks, stop_at=34)
    rest = steps(run(*job, tmp_path / "broken", ranks=ranks)[0])
    assert min(rest) in (26, 31) and max(rest) == max(whole) > 34
    assert weights(tmp_path / "broken") == weights(tmp_path / "whole")


def test_ddp_on_4_then_2_then_3_ranks(data, tmp_path):
    pytest.importorskip("torch")
    lines = (data / "text/tinyshakespeare.txt").read_text().splitlines(keepends=True)
    for i in range(30):
        (tmp_path / f"{i}.txt").write_text("".join(lines[i * 40 : i * 40 + 40]))
    job = EXAMPLES / "ddp_lanes.py", tmp_path / "*.txt"
    whole, _ = run(*job, tmp_path / "whole", ranks=4)
    assert len(set(whole)) == 40

    # Only rank 0 prints, so only rank 0 gets the signal.
    head, complaints = run(*job, tmp_path / "same", ranks=4, stop_at=13, signal=signal.SIGTERM)
    assert (
        its.Saver(tmp_path / "same", {}).steps() == [5, 10, 13] and "exitcode  : 143" in complaints
    )
    assert head + run(*job, tmp_path / "same", ranks=4)[0] == whole
    assert weights(tmp_path / "same") == weights(tmp_path / "whole")

    seen = []
    for ranks, stop_at in [(4, 14), (2, 29), (3, -1)]:
        part, _ = run(*job, tmp_path / "resized", ranks=ranks, stop_at=stop_at)
        assert not seen or steps(part)[0] > 1
        seen += part
    assert set(seen) == set(whole)
