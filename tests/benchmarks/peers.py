"""The parts that the peers lack, with the same fast JSON parser and gzip library as ours.

The readers give lines, since a buffer of lines is quicker to shuffle, save and restore than one of
records, and a whole batch is then parsed in one call.
"""

from functools import partial

import msgspec
import numpy as np
from isal import igzip

parse = msgspec.json.Decoder().decode


def lines_of(path):
    return (igzip.open if path.endswith(".gz") else open)(path, "rb")


def tokenized(tokenize, lines):
    return joined([tokenize(parse(line)) for line in lines])


def joined(sequences):
    """The tokens of some sequences end to end, and a flag on the first token of each."""
    tokens = np.concatenate(sequences)
    starts = np.zeros(len(tokens), bool)
    starts[0] = starts[np.cumsum(list(map(len, sequences[:-1])), dtype=int)] = True
    return tokens, starts


def packed(flat, length=2048):
    """Cut what `joined` gives into the same rows, segment ids and positions as `pack` does."""
    tokens, starts = flat[0], flat[1].copy()
    starts[::length] = True
    bounds = np.flatnonzero(starts).astype(np.int32)
    sizes = np.diff(bounds, append=len(tokens))
    ids = np.arange(len(bounds), dtype=np.int32).repeat(sizes).reshape(-1, length)
    positions = np.arange(len(tokens), dtype=np.int32) - bounds.repeat(sizes)
    return {
        "tokens": tokens.reshape(-1, length),
        "segment_ids": ids - (ids[:, :1] - 1),
        "positions": positions.reshape(-1, length),
    }


def infinibatch_lines(paths):
    from infinibatch import iterators

    return iterators.SelectManyIterator(iterators.NativeCheckpointableIterator(paths), lines_of)


def grain_lines(path):
    import grain

    class Position(grain.DatasetIterator):
        def __init__(self):
            super().__init__()
            self.lines, self.at = lines_of(path), 0

        def __next__(self):
            line = next(self.lines)
            self.at += len(line)
            return line

        def get_state(self):
            return {"at": self.at}

        def set_state(self, state):
            self.lines, self.at = lines_of(path), state["at"]
            self.lines.seek(self.at)

    return type("Lines", (grain.IterDataset,), {"__iter__": lambda _: Position()})()


def grain_shards(paths):
    """Each worker goes round its own files. In workers, an unbuffered interleave garbles lines."""
    import grain

    class Position(grain.DatasetIterator):
        def __init__(self, paths):
            super().__init__()
            self.paths = paths
            self.set_state({"file": 0, "at": 0})

        def __next__(self):
            while not (line := self.lines.readline()):
                self.set_state({"file": (self.file + 1) % len(self.paths), "at": 0})
            self.at += len(line)
            return line

        def get_state(self):
            return {"file": self.file, "at": self.at}

        def set_state(self, state):
            self.file, self.at = state["file"], state["at"]
            self.lines = lines_of(self.paths[self.file])
            self.lines.seek(self.at)

    class Shards(grain.IterDataset):
        own = paths

        def set_slice(self, part, sequential_slice=False):
            self.own = paths[part]

        def __iter__(self):
            return Position(self.own)

    return Shards()


def grain_interleaved(readers):
    """By default each line would pass through a thread's queue, which takes most of the time."""
    from grain import experimental as gx

    return gx.InterleaveIterDataset(readers, cycle_length=2, iter_buffer_size=0)


def grain_packed(lines, tokenize, rows=8, length=2048):
    """Rebatching flat tokens is quicker than `ConcatThenSplitIterDataset`, and also resumes."""
    from grain import experimental as gx

    flat = lines.batch(512, batch_fn=partial(tokenized, tokenize))
    return gx.RebatchIterDataset(flat, rows * length).map(lambda batch: packed(batch, length))


def untuned(dataset):
    """tf.data's autotuner times every element, which costs more than it wins on cheap ones."""
    import tensorflow as tf

    options = tf.data.Options()
    options.autotune.enabled = False
    options.threading.max_intra_op_parallelism = 1
    return dataset.with_options(options)
