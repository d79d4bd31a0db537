"""Which batches each of two ranks gets under each trainer."""

import json
from pathlib import Path

import pytest

from .jobs import assert_evaluated_alike, run

pytestmark = [pytest.mark.slow, pytest.mark.soak]


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    """For each case of the job and each rank, the result."""
    for library in ("lightning", "transformers", "accelerate"):
        pytest.importorskip(library)
    job = Path(__file__).parent / "programs/on_two_ranks.py"
    lines, _ = run(job, tmp_path_factory.mktemp("job"), ranks=2)
    return json.loads(next(line for line in lines if line.startswith("results "))[8:])


@pytest.mark.parametrize("trainer", ["Lightning", "Fabric"])
def test_a_trainer_shards_our_loader_as_it_shards_torch_s(results, trainer):
    first, second = results[trainer]
    assert [first, second] == results[f"{trainer} with torch's"] and first != second


def test_a_loader_with_a_group_is_sharded_under_lightning(results):
    assert results["Lightning with a group"] == [[[0, 2]], [[1, 3]]]


@pytest.mark.parametrize("trainer", ["Lightning", "transformers"])
def test_tensor_parallel_ranks_get_the_same_batches_and_resume(results, trainer):
    batches = [[0, 1], [2, 3], [4, 5], [6, 7]]
    assert results[f"{trainer} tensor parallel"] == [batches] * 2
    assert results[f"{trainer} tensor parallel resumed"] == [batches[1:]] * 2


def test_lightning_s_validation_loaders_are_sharded_exactly_once(results):
    assert results["Lightning validation"] == [[[10, 12], [20, 22]], [[11, 13], [21, 23]]]


def test_the_transformers_trainer_evaluates_each_example_of_a_pipeline_once(results):
    for found in results["transformers evaluation"]:
        assert_evaluated_alike(found)


def test_the_transformers_trainer_divides_a_stream_only_if_all_ranks_read_the_same(results):
    assert results["transformers stream"] == [[[0, 1], [4, 5]], [[2, 3], [6, 7]]]
    for refusal in results["transformers streams that differ"]:
        assert "the ranks read different examples" in refusal


def test_lightning_s_ranks_must_have_equally_many_batches(results):
    for refusal in results["Lightning uneven"]:
        assert "the ranks have [3, 2] batches" in refusal
