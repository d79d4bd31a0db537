"""JSON Lines readers for the peers that have none, on the same fast parser as ours."""

import gzip

import msgspec

parse = msgspec.json.Decoder().decode


def lines_of(path):
    return (gzip.open if path.endswith(".gz") else open)(path, "rb")


def infinibatch_jsonl(paths):
    from infinibatch import iterators

    source = iterators.NativeCheckpointableIterator(paths)
    return iterators.SelectManyIterator(source, lambda path: map(parse, lines_of(path)))


def grain_jsonl(path):
    import grain

    class Position(grain.DatasetIterator):
        def __init__(self):
            super().__init__()
            self.lines = lines_of(path)

        def __next__(self):
            return parse(next(self.lines))

        def get_state(self):
            return {"at": self.lines.tell()}

        def set_state(self, state):
            self.lines.seek(state["at"])

    return type("JsonLines", (grain.IterDataset,), {"__iter__": lambda _: Position()})()
