from pathlib import Path

import pytest

from .jobs import run

pytestmark = [pytest.mark.slow, pytest.mark.soak]


@pytest.mark.parametrize("ranks", [0, 2])
def test_a_prepared_loader_is_sharded_as_torch_s_and_resumes_from_save_state(tmp_path, ranks):
    pytest.importorskip("accelerate")
    lines, _ = run(Path(__file__).with_name("under_accelerate.py"), tmp_path, ranks=ranks)
    assert "".join(lines).count("checked") == 10 * max(ranks, 1)
