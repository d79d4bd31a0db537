"""Stages of one's own: a sliding window, a random drop, a sorted merge, and the FASTA format."""

import copy

import iterstate as its


class Window(its.Stage):
    """Lists of `size` elements, one starting at every `step`-th. A short tail is dropped."""

    def __init__(self, upstream, size, step=1):
        super().__init__(upstream)
        if size < 1 or step < 1:
            raise ValueError("size and step must be at least 1")
        self.size, self.step, self.last = size, step, ()

    def read(self, n):
        out = []
        while len(out) < n:
            need = self.step if self.last else self.size
            block = self.upstream.read(need)
            if len(block) < need:
                break
            self.last = (*self.last, *block)[-self.size :]
            out.append(copy.deepcopy(list(self.last)))
        return out

    def save(self):
        return self.last

    def restore(self, state):
        self.last = state

    def settings(self):
        return {"size": self.size, "step": self.step}


class RandomDrop(its.Stage):
    """Drops each element with probability `p`."""

    def __init__(self, upstream, p, seed=0):
        super().__init__(upstream)
        self.p, self.seed = p, seed

    def read(self, n):
        out = []
        while len(out) < n:
            start = self.upstream.position
            if not (block := self.upstream.read(n - len(out))):
                break
            out += [x for i, x in enumerate(block, start) if self.keeps(i)]
        return out

    def keeps(self, position):
        return self.rng(position, seed=self.seed).random() >= self.p

    def settings(self):
        return {"p": self.p, "seed": self.seed}


class MergeSorted(its.Stage):
    """Merges a list of sorted inputs, for `its.combine`. The earlier input wins a tie."""

    def __init__(self, upstream, key=lambda x: x):
        super().__init__(upstream)
        self.key, self.heads = key, [() for _ in upstream]

    def read(self, n):
        out = []
        while len(out) < n:
            self.heads = [h or tuple(self.upstream[i].read(1)) for i, h in enumerate(self.heads)]
            live = [i for i, head in enumerate(self.heads) if head]
            if not live:
                break
            i = min(live, key=lambda i: self.key(self.heads[i][0]))
            out.append(copy.deepcopy(self.heads[i][0]))
            self.heads[i] = ()
        return out

    def save(self):
        return tuple(self.heads)

    def restore(self, state):
        self.heads = list(state)


def parse_fasta(file):
    name, parts = None, []
    for raw in file:
        line = raw.decode().strip()
        if line.startswith(">"):
            if name is not None:
                yield {"name": name, "sequence": "".join(parts)}
            name, parts = line[1:], []
        elif line:
            if name is None:
                raise ValueError("a sequence before the first '>' line")
            parts.append(line)
    if name is not None:
        yield {"name": name, "sequence": "".join(parts)}


def read_fasta(paths, **options):
    """Gives {"name", "sequence"} for each record of FASTA files."""
    return its.read_files(paths, parse_fasta, **options)
