"""Reading a file set by position, with few files open."""

import io
import random

import pytest

from iterstate.sources.files.file_set import FileSet, OpenFiles
from iterstate.sources.files.listing import Listing

CONTENT = random.Random(0).randbytes(1 << 20)
RANGES = [
    [5000],
    [5200, 5000, 5000, 5050],
    [900_000, 5000, 900_500, 5100, 400_000],
    [5000, len(CONTENT) - 30],
]


@pytest.mark.parametrize("offsets", RANGES)
def test_ranges_come_in_the_order_asked_for(put, offsets):
    with FileSet(Listing([str(put(CONTENT))], None)).open(0) as file:
        found = file.read_ranges(offsets, [100] * len(offsets))
    assert found == [CONTENT[offset : offset + 100] for offset in offsets]


def test_the_file_that_was_used_longest_ago_is_closed_first():
    opened = []

    def open_file(index):
        opened.append((index, io.BytesIO()))
        return opened[-1][1]

    files = OpenFiles(open_file, limit=2)
    for index in 0, 1, 0, 2, 0:
        files.use(index, io.BytesIO.read)
    assert [(index, file.closed) for index, file in opened] == [(0, False), (1, True), (2, False)]
    files.close()
    assert all(file.closed for _, file in opened)
