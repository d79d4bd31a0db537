"""What a user installs works outside the checkout. This test needs a package index."""

import os
import subprocess
import sys
import zipfile

import pytest

import iterstate as its

from .support import ROOT


@pytest.mark.slow
@pytest.mark.soak
def test_the_wheel_holds_only_the_package_and_its_demo_runs(tmp_path):
    def run(*command):
        env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    run(sys.executable, "-m", "venv", "venv")
    pip, command = tmp_path / "venv/bin/pip", tmp_path / "venv/bin/iterstate"
    run(pip, "wheel", "--no-deps", ROOT)
    (wheel,) = tmp_path.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        names = {name for name in archive.namelist() if ".dist-info/" not in name}
    modules = {path.relative_to(ROOT).as_posix() for path in (ROOT / "iterstate").rglob("*.py")}
    assert names == {*modules, "iterstate/py.typed"}

    run(pip, "install", wheel)
    assert run(command, "--version") == f"iterstate {its.__version__}\n"
    assert "The runs are identical" in run(command, "demo")
