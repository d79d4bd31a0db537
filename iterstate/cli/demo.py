"""`iterstate demo`: compare a training run that is killed four times with one that is not."""

import os
import signal
import sys
import sysconfig
import tempfile
from itertools import pairwise
from subprocess import PIPE, Popen
from typing import NamedTuple

from tqdm import tqdm

from ..errors import Error
from . import demo_trainer
from .common import Report, UsageError
from .demo_trainer import STEPS

_KILLS = [(70, signal.SIGKILL), (141, signal.SIGKILL), (233, signal.SIGTERM), (317, signal.SIGKILL)]


class Step(NamedTuple):
    """What the trainer prints after a step. `batch` and `weights` are hashes."""

    number: int
    rows: int
    batch: str
    loss: float
    weights: str


def run(files: list[str]) -> Report:
    text = "your text" if files else "Python's standard library"
    files = files or [os.path.join(sysconfig.get_path("stdlib"), "*.py")]
    with demo_trainer.batches(files).iterate() as batches:
        if next(batches, None) is None:
            raise UsageError("there is no text in these files")
    print(f"Training a byte-level language model for {STEPS} steps on {text}.", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        with tqdm(total=STEPS, desc="unbroken", unit="step", disable=None) as bar:
            unbroken = _train(f"{folder}/unbroken", files, bar, None)
        jobs = []
        with tqdm(total=STEPS, desc="  killed", unit="step", disable=None) as bar:
            for kill in [*_KILLS, None]:
                jobs.append(_train(f"{folder}/killed", files, bar, kill))
    return _compare(unbroken, jobs)


def _train(folder: str, files: list[str], bar: tqdm, kill: tuple[int, int] | None) -> list[Step]:
    """Run the trainer in a child process, up to its end or to the step where it gets a signal."""
    steps = []
    threads = dict.fromkeys(("OPENBLAS_NUM_THREADS", "OMP_NUM_THREADS", "MKL_NUM_THREADS"), "1")
    code = f"from {demo_trainer.__name__} import run; run()"
    command, env = [sys.executable, "-c", code, folder, *files], os.environ | threads
    with Popen(command, stdin=PIPE, stdout=PIPE, stderr=PIPE, env=env, bufsize=0) as child:
        assert child.stdin and child.stdout and child.stderr
        for line in child.stdout:
            number, rows, batch, loss, weights = line.decode().split()
            steps.append(Step(int(number), int(rows), batch, float(loss), weights))
            bar.set_postfix_str(f"loss {steps[-1].loss:.3f}", refresh=False)
            bar.update(steps[-1].number - bar.n)
            if kill and kill[0] == steps[-1].number:
                child.send_signal(kill[1])
                if kill[1] == signal.SIGKILL:
                    break
            child.stdin.write(b"\n")
        stderr = child.stderr.read().decode(errors="replace").strip().splitlines()
    if child.returncode not in ((-signal.SIGKILL, 128 + signal.SIGTERM) if kill else (0,)):
        raise Error(f"the trainer ended with {child.returncode}: {''.join(stderr[-2:])}")
    return steps


def _compare(unbroken: list[Step], jobs: list[list[Step]]) -> Report:
    starts = [job[0].number - 1 for job in jobs]
    lines = [
        f"  {signal.Signals(number).name} at step {step}, went on from checkpoint {start}"
        for (step, number), start in zip(_KILLS, starts[1:], strict=True)
    ]
    steps = [step for job in jobs for step in job]
    all_came = {step.number for step in steps} == set(range(1, STEPS + 1))
    batches = all_came and all(step.batch == unbroken[step.number - 1].batch for step in steps)
    weights = steps[-1].weights == unbroken[-1].weights
    # Without a saved iterator, each job would start at batch 1, so all but the longest only repeat.
    lengths = sorted(stop - start for start, stop in pairwise([*starts, STEPS]))
    repeated = sum(step.rows for length in lengths[:-1] for step in unbroken[:length])
    total = sum(step.rows for step in unbroken)
    lines += [
        "",
        f"{'':10}{'unbroken':>18}{'killed':>18}",
        f"{'last batch':10}{unbroken[-1].batch:>18}{steps[-1].batch:>18}",
        f"{'weights':10}{unbroken[-1].weights:>18}{steps[-1].weights:>18}",
        f"{'loss':10}{unbroken[-1].loss:>18.8f}{steps[-1].loss:>18.8f}",
        f"The loss began at {unbroken[0].loss:.2f}.",
        "",
        f"The runs are identical: the same {STEPS} batches and the same weights, bit for bit."
        if batches and weights
        else f"THE RUNS DIFFER in their {'weights' if batches else 'batches'}.",
        f"Restarts without the iterator's state would have repeated {repeated} of {total} samples.",
    ]
    return Report(batches and weights, None, lines)
