"""Run the workloads beside the peers, and print a table for each as soon as it is done.

    python -m tests.benchmarks [--rounds N] [--output FILE] [WORKLOAD ...]

Each measurement has a process of its own. The systems take turns, and a figure is the median over
the rounds. A row that fails is marked, and the run goes on. Run nothing else meanwhile.
"""

import argparse
import contextlib
import json
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time

from . import (  # noqa: F401 - they register their entries
    audits,
    bucket_memory,
    bucket_restarts,
    buckets,
    checkpoints,
    dynamic_batches,
    hosted,
    readers,
    sampling,
    scaling,
    shuffle_quality,
    streams,
    tables,
    tokens,
)
from .harness import ON_REQUEST, SCRATCH, WORKLOADS

QUIET = {"AWS_EC2_METADATA_DISABLED": "true", "NO_GCE_CHECK": "true", "HF_HUB_OFFLINE": "1"}


def measure(workload, system, timeout):
    """The figures of one row, or None if it fails. Its workers end with it."""
    command = [sys.executable, "-m", __package__, "--one", workload, system]
    start = time.monotonic()
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+", errors="replace") as err:
        process = subprocess.Popen(
            command, stdout=out, stderr=err, env=os.environ | QUIET, start_new_session=True
        )
        try:
            problem = process.wait(timeout) and f"exit code {process.returncode}"
        except subprocess.TimeoutExpired:
            problem = f"no result in {timeout} s"
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGTERM)
        out.seek(0)
        err.seek(0)
        if problem:
            print(f"{workload}, {system} failed: {problem}\n{err.read()[-2000:]}", file=sys.stderr)
            return None
        print(f"{workload}, {system}: {time.monotonic() - start:.1f} s", file=sys.stderr)
        return json.loads([line for line in out if line.startswith("{")][-1])


def run(workload, rounds, timeout):
    """Each system's figures, round by round. A system that fails once has none."""
    results = {system: [] for system in WORKLOADS[workload]}
    for _ in range(rounds):
        for system in list(results):
            if figures := measure(workload, system, timeout):
                results[system].append(figures)
            else:
                del results[system]
    return results


def number(value):
    return f"{float(f'{value:.3g}'):,.{0 if value >= 100 else 1 if value >= 10 else 2}f}"


def cell(name, runs, ours):
    if name not in runs[0]:
        return ""
    text = number(statistics.median(figures[name] for figures in runs))
    if ours and runs is not ours:
        ratio = statistics.median(a[name] / b[name] for a, b in zip(runs, ours, strict=True))
        text += f" ({ratio:.2g}×)" if ratio < 10 else f" ({ratio:.0f}×)"
    return text


def table(workload, results):
    columns = list(dict.fromkeys(name for runs in results.values() for name in runs[0])) or [""]
    first = next(iter(WORKLOADS[workload]))
    ours = results.get(first) if first.startswith("iterstate") else None
    lines = [f"| {workload} | {' | '.join(columns)} |", f"| --- |{' ---: |' * len(columns)}"]
    for system in WORKLOADS[workload]:
        runs = results.get(system)
        cells = [cell(name, runs, ours) if runs else "failed" for name in columns]
        lines.append(f"| {system} | {' | '.join(cells)} |")
    return "\n".join(lines)


def chosen(words):
    """A word is a workload's name, or else the start of some."""
    if not words:
        return [name for name in WORKLOADS if name not in ON_REQUEST]
    names = []
    for word in words:
        found = [word] if word in WORKLOADS else [n for n in WORKLOADS if n.startswith(word)]
        names += found or parser.error(f"no workload starts with {word!r}")
    return list(dict.fromkeys(names))


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=f"starts of {list(WORKLOADS)}")
parser.add_argument("--rounds", type=int, default=3)
parser.add_argument("--output", default=SCRATCH / "results.md", help="tables are added to this")
parser.add_argument("--timeout", type=int, default=180, help="seconds for one measurement")
parser.add_argument("--one", nargs=2, help=argparse.SUPPRESS)
given = parser.parse_args()
SCRATCH.mkdir(exist_ok=True)
if given.one:
    print(json.dumps(WORKLOADS[given.one[0]][given.one[1]]()), flush=True)
    os._exit(0)  # Some peers take minutes to end their threads.

failed = []
with open(given.output, "a", encoding="utf-8") as output:
    for name in chosen(given.workloads):
        start = time.monotonic()
        results = run(name, given.rounds, given.timeout)
        note = f"Rounds: {given.rounds}. Seconds: {time.monotonic() - start:.0f}."
        for file in (sys.stdout, output):
            print(f"\n{table(name, results)}\n\n{note}", file=file, flush=True)
        failed += [f"{name}, {system}" for system in WORKLOADS[name] if system not in results]
if failed:
    sys.exit(f"These rows failed: {'; '.join(failed)}")
