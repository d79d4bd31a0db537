"""The accuracy of a model that is trained through each shuffle, on digits sorted by label.

The model and the data are those of docs/examples/shuffle_sorted_data.py. A figure is over ten
seeds, and is the same in every round. The workload is left out if MNIST's files are absent.
"""

import runpy
import statistics
from functools import partial

from ..support import DATA, ROOT
from .harness import entry

FILES = [DATA / "idx" / f"t10k-{name}-ubyte.gz" for name in ("images-idx3", "labels-idx1")]
SEEDS = range(10)


def accuracies(shuffle):
    example = runpy.run_path(str(ROOT / "docs" / "examples" / "shuffle_sorted_data.py"))
    accuracy = partial(example["accuracy"], *example["load"](*FILES), **shuffle)
    figures = {}
    for schedule, decay in [("decaying rate", True), ("constant rate", False)]:
        found = [accuracy(decay=decay, seed=seed) for seed in SEEDS]
        figures[f"{schedule}: mean %"] = statistics.mean(found)
        figures[f"{schedule}: deviation"] = statistics.stdev(found)
    return figures


def shuffles():
    yield {}
    for held in (512, 2048):
        yield from ({"block": held // window, "window": window} for window in (256, 64, 16, 4))
        yield {"buffer": held}


if all(path.exists() for path in FILES):
    for shuffle in shuffles():
        arguments = ", ".join(f"{name}={value}" for name, value in shuffle.items())
        entry("shuffle quality", f"shuffle({arguments})")(partial(accuracies, shuffle))
