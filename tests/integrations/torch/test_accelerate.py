from pathlib import Path

import pytest

from ...support import python
from ..jobs import run

pytestmark = [pytest.mark.slow, pytest.mark.soak]


@pytest.mark.parametrize("ranks", [0, 2])
def test_a_prepared_loader_is_sharded_as_torch_s_and_resumes_from_save_state(tmp_path, ranks):
    pytest.importorskip("accelerate")
    lines, _ = run(
        Path(__file__).parents[1] / "programs/under_accelerate.py", tmp_path, ranks=ranks
    )
    assert "".join(lines).count("checked") == 12 * max(ranks, 1)


def test_load_state_takes_allow(tmp_path):
    pytest.importorskip("accelerate")
    code = """
        import accelerate, torch
        from iterstate.integrations.torch import DataLoader
        def prepared(size):
            accelerator, loader = accelerate.Accelerator(cpu=True), DataLoader(range(size), 2)
            return accelerator, accelerator.prepare(loader, torch.nn.Linear(1, 1))[0]
        accelerator, loader = prepared(6)
        for batch in loader:
            accelerator.save_state(sys.argv[1])
            break
        accelerator, loader = prepared(8)
        accelerator.load_state(sys.argv[1], allow={"data"})
        print([batch.tolist() for batch in loader])
    """
    assert python(code, tmp_path).strip() == "[[2, 3], [4, 5], [6, 7]]"


def test_a_state_without_the_loader_needs_allow_and_skipped_batches_stay_skipped(tmp_path):
    pytest.importorskip("accelerate")
    code = """
        import accelerate, iterstate, pytest, torch
        from iterstate.integrations.torch import DataLoader
        def prepared(kind=DataLoader):
            accelerator = accelerate.Accelerator(cpu=True)
            return accelerator, accelerator.prepare(kind(range(8), 2), torch.nn.Linear(1, 1))[0]
        prepared(torch.utils.data.DataLoader)[0].save_state(sys.argv[1])
        accelerator, loader = prepared()
        with pytest.raises(iterstate.MismatchError, match="would start afresh"):
            accelerator.load_state(sys.argv[1])
        with pytest.warns(UserWarning, match="starts afresh"):
            accelerator.load_state(sys.argv[1], allow={"data"})
        with pytest.raises(TypeError, match="method accelerator.skip_first_batches"):
            accelerate.skip_first_batches(loader, 1)
        for batch in accelerator.skip_first_batches(loader, 1):
            accelerator.save_state(sys.argv[1])
            break
        accelerator, loader = prepared()
        accelerator.load_state(sys.argv[1])
        print(batch.tolist(), [batch.tolist() for batch in loader])
    """
    assert python(code, tmp_path).strip() == "[2, 3] [[4, 5], [6, 7]]"
