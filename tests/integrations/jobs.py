"""Running examples and other programs as real jobs."""

import contextlib
import json
import socket
import subprocess
import sys
import textwrap

from ..support import ROOT

EXAMPLES = ROOT / "docs" / "examples"

# Runs a script, and sends this process a signal when it prints a given step.
RUNNER = """
import builtins, os, runpy, sys
step, number, script = int(sys.argv[1]), int(sys.argv[2]), sys.argv[3]
sys.argv[:3] = []
real = builtins.print

def watching(*words, **options):
    if words[:1] != ("step",):
        return real(*words, **options)
    os.write(1, (" ".join(map(str, words)) + "\\n").encode())
    if words[1] == step:
        os.kill(os.getpid(), number)

builtins.print = watching
runpy.run_path(script, run_name="__main__")
"""


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def run(script, *args, ranks=0, stop_at=-1, signal=9, fails=False):
    """Run a script, under torchrun if there are ranks. Return its lines and its error output."""
    command = [sys.executable, "-c", RUNNER, stop_at, int(signal), script, *args]
    if ranks:
        address = ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
        launcher = ["-m", "torch.distributed.run", f"--nproc-per-node={ranks}", "--no-python"]
        command = [sys.executable, *launcher, *address, *command]
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    assert (done.returncode != 0) == (fails or stop_at >= 0), done.stderr[-4000:]
    return done.stdout.splitlines(), done.stderr


def run_forked(modules, runs, ranks=2):
    """Make several runs on forked ranks, importing `modules` once. See on_forked_ranks.py."""
    runner = ROOT / "tests/integrations/programs/on_forked_ranks.py"
    command = [sys.executable, runner, str(ranks), modules, json.dumps(runs, default=str)]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-6000:]
    return done.stdout.splitlines(), done.stderr


def script(folder, code):
    path = folder / "script.py"
    path.write_text("import json, sys\nimport iterstate as its\n" + textwrap.dedent(code))
    return path


def steps(lines):
    return [int(line.split()[1]) for line in lines if line.startswith("step ")]


def weights(folder):
    with contextlib.suppress(FileNotFoundError):
        import numpy as np

        with np.load(folder / "final.npz") as arrays:
            return {name: array.tobytes() for name, array in arrays.items()}
    import torch

    return {name: t.numpy().tobytes() for name, t in torch.load(folder / "final.pt").items()}


def assert_evaluated_alike(results):
    """Each form of the numbers 0 to 10 gave the loss and labels that their plain list gives."""
    assert results["list"][1] == list(range(11))
    assert results == dict.fromkeys(["list", "examples", "batches", "function"], results["list"])
