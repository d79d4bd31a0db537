"""The examples that need no trainer."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from ..checkpoint.helpers import history
from .jobs import EXAMPLES, run, steps

pytestmark = pytest.mark.usefixtures("no_alarms")


@pytest.mark.slow
def test_a_cached_endless_pipeline_is_restarted_again_and_again(tmp_path):
    with ThreadPoolExecutor(2) as pool:
        outputs = list(pool.map(lambda _: run(EXAMPLES / "switch_cached.py", tmp_path)[0], "ab"))
    last, _ = run(EXAMPLES / "switch_cached.py", tmp_path)
    plain = ["plain [0 1 2 3]", "plain [4 5 6 7]", "plain [ 8  9 10 11]"]
    assert last == [line for batch in plain for line in ("cached [0 1 4 9]", batch)]
    assert all(lines[-6:] == last and len(lines) <= 10 for lines in outputs)
    assert [path.name for path in tmp_path.glob("*/*")] == ["0-4.piece"]


@pytest.mark.slow
def test_to_device_in_the_middle_of_a_switched_pipeline_resumes():
    pytest.importorskip("torch")
    assert run(EXAMPLES / "device_in_the_middle.py")[0] == ["[[4.0, 4.0], [6.0, 6.0]]"] * 2


@pytest.fixture
def cifar(tmp_path):
    rng = np.random.default_rng(0)
    for i in range(2):
        labels = rng.integers(10, size=(1500, 1))
        images = rng.integers(100, size=(1500, 3072)) + 150 * (np.arange(3072) % 10 == labels)
        (tmp_path / f"{i}.bin").write_bytes(np.hstack([labels, images]).astype("u1").tobytes())
    return EXAMPLES / "train_and_evaluate.py", tmp_path / "*.bin", tmp_path / "run"


@pytest.mark.slow
def test_an_evaluator_follows_a_trainer_that_prunes(cifar):
    script, *args = cifar
    with ThreadPoolExecutor(1) as pool:
        evaluator = pool.submit(run, script, "evaluate", *args)
        assert steps(run(script, "train", *args)[0]) == list(range(1, 201))
        lines, complaints = evaluator.result()
    assert (lines[-1], complaints) == ("step 200 accuracy 1.0", "")
    assert steps(lines) == sorted(set(steps(lines)))


@pytest.mark.slow
def test_a_killed_trainer_goes_on_from_a_checkpoint(cifar):
    script, *args = cifar
    run(script, "train", *args, stop_at=130)
    rest = steps(run(script, "train", *args)[0])
    assert 1 < rest[0] <= 131 and rest == list(range(rest[0], 201))


@pytest.mark.slow
def test_a_file_that_is_rewritten_under_the_trainer_is_an_error(cifar, tmp_path):
    script, *args = cifar
    code = (
        "import runpy, sys; sys.argv.pop(0); "
        "runpy.run_path(sys.argv[0], {'print': lambda *a, **k: input('\\n')})"
    )
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen(
        [sys.executable, "-c", code, script, "train", *args], text=True, **pipes
    ) as trainer:
        trainer.stdout.readline()
        (tmp_path / "0.bin").write_bytes((tmp_path / "1.bin").read_bytes())
        complaints = trainer.communicate("\n" * 200)[1]
    assert 'DataError: "' in complaints and '0.bin" ' in complaints


def test_a_restored_model_is_fed_other_data(tmp_path):
    lines, _ = run(EXAMPLES / "other_data.py", tmp_path)
    assert lines[0] == "restored after 20 rows, and fed 8 more"
    assert "element['x'] is float64, not float32" in lines[1]


@pytest.mark.slow
@pytest.mark.soak
def test_lanes_on_a_cluster_lose_no_token_with_a_worker(tmp_path):
    pytest.importorskip("distributed")
    lines, _ = run(EXAMPLES / "dask_cluster.py", tmp_path)
    assert lines == [f"{sum(1 + n % 9 for n in range(100_000))} tokens"]


@pytest.mark.slow
def test_a_run_that_is_changed_five_times_and_branched_loses_no_record(tmp_path, no_alarms):
    changes = ["pack .* length=8", "filter .* added", "is gone", "is new", "mix .* added"]
    no_alarms += [f"restored although .*{change}" for change in changes]
    command = [sys.executable, EXAMPLES / "changing_a_run.py", tmp_path]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert done.stdout == "all 240 records came as often as they should\n", done.stderr
    events = [(event["step"], event["kind"]) for event in history(tmp_path / "branch")]
    assert events == [*((step, "change") for step in range(5, 30, 5)), (30, "branch")]
