"""The examples, killed mid-epoch and run again: the weights are those of an unbroken run."""

import random
import re
import signal

import pytest

import iterstate as its

from .jobs import EXAMPLES, run, steps, weights

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("no_alarms")]


@pytest.fixture
def text(tmp_path):
    """A file of made-up lines, so that these tests run where the real data files are absent."""
    rng, words = random.Random(0), ["to", "be", "or", "not", "that", "is", "the", "question"]
    lines = (" ".join(rng.choices(words, k=rng.randrange(14))) + "\n" for _ in range(1200))
    (path := tmp_path / "lines").write_text("".join(lines))
    return path


@pytest.fixture
def ddp_job(text, tmp_path):
    pytest.importorskip("torch")
    lines = text.read_text().splitlines(keepends=True)
    for i in range(30):
        (tmp_path / f"{i}.txt").write_text("".join(lines[i * 40 : i * 40 + 40]))
    return EXAMPLES / "ddp_lanes.py", tmp_path / "*.txt"


@pytest.mark.slow
@pytest.mark.soak
@pytest.mark.parametrize(
    ("name", "library", "ranks"),
    [
        ("torch_loop", "torch", 0),
        pytest.param("lightning_fit", "lightning", 0, marks=pytest.mark.soak),
        pytest.param("transformers_trainer", "transformers", 0, marks=pytest.mark.soak),
        pytest.param("transformers_trainer", "transformers", 2, marks=pytest.mark.soak),
        pytest.param("jax_optax", "optax", 0, marks=pytest.mark.soak),
    ],
)
def test_a_resumed_run_has_the_same_weights(text, tmp_path, name, library, ranks):
    pytest.importorskip(library)
    job = EXAMPLES / f"{name}.py", text
    whole = steps(run(*job, tmp_path / "whole", ranks=ranks)[0])
    run(*job, tmp_path / "broken", ranks=ranks, stop_at=34)
    rest = steps(run(*job, tmp_path / "broken", ranks=ranks)[0])
    assert min(rest) in (26, 31) and max(rest) == max(whole) > 34
    assert weights(tmp_path / "broken") == weights(tmp_path / "whole")


@pytest.mark.soak
def test_ddp_saves_on_sigterm_and_resumes_with_the_same_weights(ddp_job, tmp_path):
    whole, _ = run(*ddp_job, tmp_path / "whole", ranks=2)
    assert len(set(whole)) == 40

    # Only rank 0 prints, so only rank 0 gets the signal.
    head, errors = run(*ddp_job, tmp_path / "same", ranks=2, stop_at=13, signal=signal.SIGTERM)
    assert its.Saver(tmp_path / "same", {}).steps() == [5, 10, 13] and "exitcode  : 143" in errors
    assert head + run(*ddp_job, tmp_path / "same", ranks=2)[0] == whole
    assert weights(tmp_path / "same") == weights(tmp_path / "whole")


@pytest.mark.soak
def test_ddp_gives_the_same_global_batches_on_4_then_8_then_3_ranks(ddp_job, tmp_path):
    whole, seen = run(*ddp_job, tmp_path / "whole", ranks=2)[0], []
    for ranks, stop_at in [(4, 14), (8, 29), (3, -1)]:
        part, _ = run(*ddp_job, tmp_path / "resized", ranks=ranks, stop_at=stop_at)
        assert not seen or steps(part)[0] > 1
        seen += part
    assert set(seen) == set(whole)


def test_the_lanes_divide_among_any_number_of_ranks_that_the_slurm_script_may_get():
    batch_script, example = ((EXAMPLES / n).read_text() for n in ("requeue.sbatch", "ddp_lanes.py"))
    least, most = map(int, re.search(r"--nodes=(\d+)-(\d+)", batch_script).groups())
    per_node = int(re.search(r"--ntasks-per-node=(\d+)", batch_script)[1])
    lanes, batch = map(int, re.search(r"LANES, GLOBAL_BATCH = (\d+), (\d+)", example).groups())
    for ranks in range(least * per_node, most * per_node + 1, per_node):
        assert (lanes % ranks, batch % ranks) == (0, 0)
