"""Cutting one open token file into windows or documents. Each element is a copy."""

from typing import Any, TypeAlias

import numpy as np

from ...engine.blocks import Positions
from ...errors import DataError, quoted
from .layouts import Layout
from .views import MappedView, RangedView

Views: TypeAlias = list[MappedView | RangedView]  # The tokens, and then the index if it is needed.


class Elements:
    def __init__(self, views: Views, layout: Layout) -> None:
        self.views, self.layout, self.tokens = views, layout, views[0].tokens(layout)
        # Such a file holds a descriptor of its own until it is closed.
        self.is_ranged = any(type(view) is RangedView for view in views)

    def read(self, numbers: list[int]) -> list[Any]:
        """Return the elements with these numbers, which count from the start of the file."""
        raise NotImplementedError

    def read_many(self, numbers: Positions) -> list[Any]:
        """Do as `read` does, in a way that may take longer to start."""
        return self.read(numbers.tolist())

    def close(self) -> None:
        for view in self.views:
            view.file.close()

    def damaged(self, number: int) -> DataError:
        data, index = (quoted(view.file.path) for view in self.views)
        return DataError(f"{index} is damaged: its entry for document {number} does not fit {data}")


class Windows(Elements):
    def __init__(self, views: Views, layout: Layout, length: int, stride: int) -> None:
        super().__init__(views, layout)
        self.length, self.stride = length, stride
        self.rows: Any = None

    def read(self, numbers: list[int]) -> list[Any]:
        self.views[0].check()
        tokens, length, stride = self.tokens, self.length, self.stride
        return [tokens[number * stride : number * stride + length].copy() for number in numbers]

    def stack(self, numbers: Positions) -> Any:
        """Return windows as the rows of one array. The file must be mapped."""
        if self.rows is None:
            every_window = np.lib.stride_tricks.sliding_window_view(self.tokens, self.length)
            self.rows = every_window[:: self.stride]
        self.views[0].check()
        return np.ascontiguousarray(self.rows[numbers])


class DatatroveDocuments(Elements):
    def __init__(self, views: Views, layout: Layout) -> None:
        super().__init__(views, layout)
        self.ends = views[1].column(layout.columns[0])

    def read(self, numbers: list[int]) -> list[Any]:
        for view in self.views:
            view.check()
        tokens, ends, total, out = self.tokens, self.ends, self.layout.tokens, []
        for number in numbers:
            start, stop = ends[number - 1] if number else 0, ends[number]
            if not 0 <= start <= stop <= total:
                raise self.damaged(number)
            out.append(tokens[start:stop].copy())
        return out


class MegatronDocuments(Elements):
    """A document is a run of sequences. Each has a length in tokens, and a pointer in bytes."""

    def __init__(self, views: Views, layout: Layout) -> None:
        super().__init__(views, layout)
        self.columns = tuple(map(views[1].column, layout.columns))
        self.sizes = layout.columns[0].length, layout.dtype.itemsize, views[0].file.size
        self.arrays = None if self.is_ranged else tuple(map(np.asarray, self.columns))

    def read_many(self, numbers: Positions) -> list[Any]:
        """Look up all the documents at once if each is one sequence, as is usual."""
        if self.arrays is None:
            return self.read(numbers.tolist())
        for view in self.views:
            view.check()
        (lengths, pointers, documents), (sequences, width, size) = self.arrays, self.sizes
        first, end = documents[numbers], documents[numbers + 1]
        if not ((end - first == 1) & (first >= 0) & (first < sequences)).all():
            return self.read(numbers.tolist())
        start = pointers[first]
        stop = np.where(end < sequences, pointers[end % sequences], size)
        fits = (stop - start == lengths[first] * np.int64(width)) & (start % width == 0)
        if not (fits & (start >= 0) & (start <= stop) & (stop <= size)).all():
            return self.read(numbers.tolist())  # It names the document.
        tokens, spans = self.tokens, ((start // width).tolist(), (stop // width).tolist())
        return [tokens[start:stop].copy() for start, stop in zip(*spans, strict=True)]

    def read(self, numbers: list[int]) -> list[Any]:
        for view in self.views:
            view.check()
        tokens, out = self.tokens, []
        (lengths, pointers, documents), (sequences, width, size) = self.columns, self.sizes
        for number in numbers:
            first, end = documents[number], documents[number + 1]
            if not 0 <= first <= end <= sequences:
                raise self.damaged(number)
            start = pointers[first] if first < sequences else size
            stop = pointers[end] if end < sequences else size
            if end - first == 1:
                length = lengths[first]
            else:
                length = sum(map(lengths.__getitem__, range(first, end)))
            if stop - start != length * width or not 0 <= start <= stop <= size or start % width:
                raise self.damaged(number)
            start //= width
            out.append(tokens[start : start + length].copy())
        return out
