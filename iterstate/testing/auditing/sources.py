"""The followers of sources, which give each record its id."""

import contextlib
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ...engine.blocks import Block, Offsets, Positions, shifted
from ...engine.node import Node
from ...engine.stage import Tracer
from ...errors import DataError
from .followers import Follower
from .numbering import SHIFT, RecordSet

_FEW = 16  # For fewer positions than this, NumPy is slower than Python.


class Source(Follower):
    def __init__(self, node: Any, tracer: Tracer, sets: tuple[RecordSet, ...]) -> None:
        super().__init__(node, tracer)
        self.sets, self.marks = sets, node.scope.marks
        self.follows_each = not node.recipe.stage._implements("read_each")
        node.epoch.note_reading(node.place, sets, node.scope.worker)

    def add(self, runs: Iterator[range], count: int, offsets: Offsets | None) -> None:
        """Add the ids at the first `count` offsets among consecutive runs, or all of them."""
        start, wanted = 0, offsets and offsets[:count]
        for run in runs:
            if wanted is None:
                self.out += run
            elif type(part := shifted(wanted, start, start := start + len(run))) is range:
                self.out += run[part.start : max(0, part.stop) : part.step] if part else ()
            else:
                self.out += map(run.__getitem__, part)


class Layout:
    """The ids at the positions of an indexed source, as runs of consecutive records."""

    def __init__(self, sets: Sequence[RecordSet], sizes: Sequence[int], gaps: Any) -> None:
        """`gaps` has, for some of the sets, how many good records precede each bad one."""
        self.starts: list[int] = []  # The first position of each run.
        self.shifts: list[int] = []  # A record's address less its position.
        self.bad: list[int] = []
        position = 0
        for index, (one, size) in enumerate(zip(sets, sizes, strict=True)):
            bad = [good + before for before, good in enumerate(gaps.get(index, ()))]
            one.set_size(size := size + len(bad))
            one.reserve(size)
            for start, stop in zip([-1, *bad], [*bad, size], strict=True):
                self.bad += next(one.runs(start, start + 1)) if start >= 0 else ()
                for run in one.runs(start + 1, stop):
                    if [shift := (run.start >> SHIFT) - position] != self.shifts[-1:]:
                        self.starts.append(position)
                        self.shifts.append(shift)
                    position += len(run)
        self.start_array, self.shift_array = np.array(self.starts), np.array(self.shifts)
        self.starts.append(position)

    def runs(self, start: int, stop: int, marks: int) -> Iterator[range]:
        while start < stop:
            run = bisect_right(self.starts, start) - 1
            shift, end = self.shifts[run], min(stop, self.starts[run + 1])
            yield range(start + shift << SHIFT | marks, end + shift << SHIFT | marks, 1 << SHIFT)
            start = end

    def ids_at(self, positions: Positions, marks: int) -> list[int]:
        if len(positions) < _FEW:
            starts, shifts = self.starts, self.shifts
            at = positions.tolist()
            return [p + shifts[bisect_right(starts, p) - 1] << SHIFT | marks for p in at]
        runs = self.start_array.searchsorted(positions, "right") - 1 if len(self.shifts) > 1 else 0
        return (positions + self.shift_array[runs] << SHIFT | marks).tolist()  # type: ignore[no-any-return]


class Indexed(Source):
    """For a source whose length is known, so that a position says which record it is."""

    def __init__(self, node: Any, tracer: Tracer, sets: tuple[RecordSet, ...]) -> None:
        super().__init__(node, tracer, sets)
        files, layouts = node.recipe.plan.inventory, node.epoch.layouts
        key = node.place, id(sets) if len(sets) > 1 else sets[0], node.recipe.length
        if key not in layouts:
            headers = enumerate(getattr(files, "headers", ()))
            gaps = {index: files.gaps(index) for index, header in headers if header.skipped}
            sizes = np.diff(files.starts).tolist() if files else [node.recipe.length]
            layouts[key] = Layout(sets, sizes, gaps)
            self.drop(layouts[key].bad)
        self.layout: Layout = layouts[key]

    def settle(self, start: int, mark: int, count: int, passed: int, offsets: Any) -> None:
        if count:
            self.add(self.layout.runs(start, start + passed, self.marks), count, offsets)

    def read_at(self, positions: Positions) -> Block:
        self.out += self.layout.ids_at(positions, self.marks)
        return Node.read_at(self.node, positions)


class Counted(Source):
    """For a stream with no files, whose records are numbered as they come."""

    def settle(self, start: int, mark: int, count: int, passed: int, offsets: Any) -> None:
        self.add(self.sets[0].runs(start, start + passed, self.marks), count, offsets)

    def close(self) -> None:
        if not self.node.is_interrupted:
            self.sets[0].set_size(self.node.position)


class Streamed(Source):
    """For a reader, which has passed all records between where it stood and where it stands."""

    def __init__(self, node: Any, tracer: Tracer, sets: tuple[RecordSet, ...]) -> None:
        super().__init__(node, tracer, sets)
        self.index = self.number = 0
        self.ahead = range(0)  # The ids of the next records of that file, if all are good.
        self.bad = defaultdict[int, list[int]](list)  # By file, those that were skipped lately.
        if (reader := self.stage).skips:
            make = reader.elements

            def make_and_note(indices: Sequence[int], records: list[Any]) -> list[Any]:
                elements: list[Any] = make(indices, records)
                if len(elements) < len(records):
                    pairs = zip(indices, records, strict=True)
                    bad = [reader.before + at for at, record in pairs if reader.is_bad(record)]
                    self.bad[reader.index] += bad
                return elements

            reader.elements = make_and_note

    def settle(self, start: int, mark: int, count: int, passed: int, offsets: Any) -> None:
        reader, ahead = self.stage, self.ahead
        if offsets is None and count < len(ahead) and reader.index == self.index and not self.bad:
            self.out += ahead[:count]
            self.ahead, self.number = ahead[count:], self.number + count
        else:
            self.add(self.runs(), count, offsets)

    def runs(self) -> Iterator[range]:
        reader = self.stage
        while self.index < reader.index:
            self.sets[self.index].set_size(size := reader.files.records_seen[self.index])
            yield from self.runs_up_to(size)
            self.index, self.number, self.ahead = self.index + 1, 0, range(0)
        if self.index < len(self.sets):
            file, page_end = self.sets[self.index], reader.before + len(reader.records)
            file.reserve(page_end)
            yield from self.runs_up_to(reader.before + reader.used)
            self.ahead = next(file.runs(self.number, page_end, self.marks), range(0))

    def runs_up_to(self, stop: int) -> Iterator[range]:
        file = self.sets[self.index]
        for bad in self.bad.pop(self.index, ()):
            yield from file.runs(self.number, bad, self.marks)
            self.drop(next(file.runs(bad, bad + 1)))
            self.number = bad + 1
        yield from file.runs(self.number, stop, self.marks)
        self.number = stop

    def finish(self) -> None:
        """A `zip` stops before its later inputs see their ends, so look whether this is at one."""
        if self.node.is_interrupted and self.node.position:
            with contextlib.suppress(DataError, OSError):
                self.stage.advance_to_record()

    def close(self) -> None:
        for index in range(self.index, self.stage.index):
            self.sets[index].set_size(self.stage.files.records_seen[index])
