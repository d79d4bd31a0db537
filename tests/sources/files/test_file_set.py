"""Reading a file set by position: nearby ranges share a request, and few files stay open."""

import io
import random

import pytest

from iterstate.sources.files.file_set import FileSet, OpenFiles
from iterstate.sources.files.listing import Listing

CONTENT = random.Random(0).randbytes(1 << 20)
# Offsets of ranges of 100 bytes, and how many requests they take if gaps of 1000 bytes are joined.
RANGES = [
    ([5000], 1),
    ([5200, 5000, 5000, 5050], 1),
    ([900_000, 5000, 900_500, 5100, 400_000], 3),
    ([5000, len(CONTENT) - 30], 2),
]


@pytest.mark.parametrize(("offsets", "requests"), RANGES)
def test_ranges_come_in_the_order_asked_for_and_neighbours_share_a_request(
    put, proxied_s3, offsets, requests
):
    url, options, proxy, fs = proxied_s3
    fs.pipe(f"{url}/a", CONTENT)
    files = FileSet(Listing([str(put(CONTENT)), f"{url}/a"], options))
    proxy.forget()
    for place in 0, 1:
        with files.open(place) as file:
            found = file.read_ranges(offsets, [100] * len(offsets), 1000)
        assert found == [CONTENT[offset : offset + 100] for offset in offsets]
    assert len(proxy.requests) == requests and proxy.bytes_sent < 5000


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
