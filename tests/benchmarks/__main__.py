"""Run the workloads beside the peers, and print a table for each.

    python -m tests.benchmarks [--rounds N] [WORKLOAD ...]

Each measurement has a process of its own. The systems take turns, and a figure is the median over
the rounds. Run nothing else meanwhile.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys

from . import checkpoints, hosted, readers, scaling, streams, tokens  # noqa: F401 - they register their entries
from .harness import SCRATCH, WORKLOADS

QUIET = {"AWS_EC2_METADATA_DISABLED": "true", "NO_GCE_CHECK": "true", "HF_HUB_OFFLINE": "1"}


def measure(workload, system):
    command = [sys.executable, "-m", __package__, "--one", workload, system]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | QUIET)
    if done.returncode:
        sys.exit(f"{workload}, {system} failed:\n{done.stderr[-2000:]}")
    return json.loads(done.stdout.splitlines()[-1])


def number(value):
    return f"{float(f'{value:.3g}'):,.{0 if value >= 100 else 1 if value >= 10 else 2}f}"


def print_table(workload, rounds):
    runs = [
        {system: measure(workload, system) for system in WORKLOADS[workload]} for _ in range(rounds)
    ]
    columns = list(dict.fromkeys(name for figures in runs[0].values() for name in figures))
    ours = next(iter(runs[0]))
    print(f"\n| {workload} | {' | '.join(columns)} |\n| --- |{' ---: |' * len(columns)}")
    for system, figures in runs[0].items():
        cells = dict.fromkeys(columns, "")
        for name in figures:
            cells[name] = number(statistics.median(run[system][name] for run in runs))
            if system != ours and ours.startswith("iterstate"):
                ratio = statistics.median(run[system][name] / run[ours][name] for run in runs)
                cells[name] += f" ({ratio:.2g}×)" if ratio < 10 else f" ({ratio:.0f}×)"
        print(f"| {system} | {' | '.join(cells.values())} |", flush=True)


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=f"starts of {list(WORKLOADS)}")
parser.add_argument("--rounds", type=int, default=3)
parser.add_argument("--one", nargs=2, help=argparse.SUPPRESS)
given = parser.parse_args()
SCRATCH.mkdir(exist_ok=True)
if given.one:
    print(json.dumps(WORKLOADS[given.one[0]][given.one[1]]()), flush=True)
    if "torch" not in given.one[1]:  # Some peers take minutes to end their threads.
        os._exit(0)
else:
    for name in WORKLOADS:
        if name.startswith(tuple(given.workloads) or ""):
            print_table(name, given.rounds)
