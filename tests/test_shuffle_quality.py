"""The claim of docs/examples/shuffle_sorted_data.py, on real digits."""

import runpy
import statistics

from .support import ROOT


def test_blocks_train_as_well_as_a_full_shuffle_and_a_buffer_of_their_size_does_not(data):
    example = runpy.run_path(str(ROOT / "docs" / "examples" / "shuffle_sorted_data.py"))
    files = [data / "idx" / f"t10k-{name}-ubyte.gz" for name in ("images-idx3", "labels-idx1")]
    digits = example["load"](*files)

    def accuracy(**shuffle):
        return statistics.mean(example["accuracy"](*digits, seed=s, **shuffle) for s in range(3))

    full = accuracy()
    assert full > 85
    assert accuracy(block=8, window=64) > full - 1
    assert accuracy(buffer=512) < full - 10
