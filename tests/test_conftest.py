"""The rule that no test may be skipped in CI."""

import os
import shutil
import subprocess
import sys

import pytest

from .support import ROOT

TESTS = {
    "at_import": "pytest.importorskip('no_such_library')",
    "in_a_test": "def test_it(): pytest.importorskip('no_such_library')",
    "by_a_mark": "@pytest.mark.skipif(True, reason='no GPU')\ndef test_it(): pass",
    "expected_failure": "@pytest.mark.xfail(strict=True)\ndef test_it(): assert False",
    "without_gpus": "@pytest.mark.gpu(count=1000)\ndef test_it(): assert False",
    "without_data": "def test_it(data): pass",
}


@pytest.mark.slow
@pytest.mark.soak
def test_every_skip_fails_in_ci_except_for_absent_data_files_and_gpus(tmp_path):
    (folder := tmp_path / "suite").mkdir()
    for name in ("__init__.py", "conftest.py", "support.py"):
        shutil.copy(ROOT / "tests" / name, folder)
    for name, code in TESTS.items():
        (folder / f"test_{name}.py").write_text(f"import pytest\n{code}\n")

    def summary(flag):
        env = {"ITERSTATE_NO_SKIPS": flag, "ITERSTATE_TEST_DATA": str(tmp_path / "absent")}
        command = [sys.executable, "-m", "pytest", "-q", "--continue-on-collection-errors"]
        done = subprocess.run(
            command, cwd=tmp_path, env=os.environ | env, capture_output=True, text=True
        )
        return done.returncode, done.stdout.splitlines()[-1].partition(" in ")[0]

    assert summary("") == (0, "5 skipped, 1 xfailed")
    assert summary("1") == (1, "1 failed, 2 skipped, 1 xfailed, 2 errors")
