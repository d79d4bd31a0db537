"""Lines of text."""

import re

from hypothesis import given
from hypothesis import strategies as st

import iterstate as its

from ...support import assert_exact, read, unless_all_is_bad
from .text_support import in_tiny_blocks


@given(
    st.text("ab\n\r\u0a0a\u0100é", max_size=40),
    st.sampled_from(["utf-8", "utf-16"]),
    st.integers(1, 50),
)
def test_lines_equal_a_plain_split(text, encoding, limit):
    with in_tiny_blocks(text.encode(encoding)) as path:
        lines = re.split("\r?\n" if "\n" in text else "\r", text)
        lines = lines if lines[-1] else lines[:-1]
        assert read(its.read_lines(path)) == lines
        if "\r" not in text:
            short = [
                line for line in lines if len(line.encode(encoding.replace("16", "16-le"))) <= limit
            ]
            with unless_all_is_bad(short):
                assert read(its.read_lines(path, max_record_bytes=limit, on_error="skip")) == short
        with unless_all_is_bad([line for line in lines if len(line) * 4 + 2 <= limit]):
            assert_exact(lambda: its.read_lines(path, max_record_bytes=limit, on_error="skip"))


def test_blank_lines_are_records(put):
    assert read(its.read_lines(put("\n \n\r\n"))) == ["", " ", ""]
