import pytest

from .runs import BlockRun, Run

pytestmark = pytest.mark.filterwarnings("ignore:.*follows a repeat of too few files")


def check(seed, folder, workers=0):
    run = Run(seed, folder / str(seed), workers)
    run.check()
    assert run.kind == "reader" or not run.refusals, run


@pytest.mark.slow_except("1")
@pytest.mark.parametrize("seed", [*range(30), 494])
def test_no_record_is_lost_or_repeated_as_files_come_and_go(tmp_path, seed):
    check(seed, tmp_path)


@pytest.mark.slow_except("0")
@pytest.mark.parametrize("seed", range(20))
def test_the_same_holds_under_block_shuffles_and_block_shards(tmp_path, seed):
    run = BlockRun(seed, tmp_path)
    run.check()
    refusals = [text for text in run.refusals if "earlier world size" not in text]
    assert run.kind == "reader" or not refusals, run


@pytest.mark.slow
@pytest.mark.soak
@pytest.mark.parametrize(("seeds", "workers"), [(range(30, 600), 0), (range(8), 1)])
def test_the_same_holds_in_many_more_runs_and_in_worker_processes(tmp_path, seeds, workers):
    for seed in seeds:
        check(seed, tmp_path, workers)
