"""One file format in each module. `reader` is their base.

`indexed` is the stage for `indexed=True`. Its `indexed_files` each have an `index`, which
`indexing` finds or builds.

To add a format, follow `TfRecords` in `tfrecord`, or `Lines` in `text` for a format of lines.

1. Subclass `Reader`, and set `kind` to the name of the public function. States store that name.
   Add it to `_FORMATS` in `reader`, so that `iterstate show` can say in which file a state stands.
2. Write `scan(file, cursor)`, which yields the file's raw records in pages. Each page has a cursor,
   a storable value from which `scan` gives that page and the rest again; None is the file's start.
   If a byte offset will do, yield `(offset, record)` pairs from `file.stream(cursor or 0)`, and
   pass them to `paged`. The stream is unpacked, and may be remote.
3. Yield a `Bad` in place of a record that is wrong, or is larger than `self.limit`. Raise `Damage`
   if the rest of the file cannot be read. The base raises or skips, as `on_error` says.
4. If a raw record is not yet an element, write `parse`, which raises ValueError for a bad one, and
   `parse_one`, which returns a `Bad` for it.
5. For `indexed=True`, write `locate`, and `decode` unless the stored bytes are the element. An
   indexed read calls `decode` in place of `parse`, and has no `self.config`. The two must agree.
6. Add a function to `api/readers.py`, and export it from `iterstate`. Check the format's own
   arguments there, and pass them by keyword. They become settings, which a restore compares, and
   the reader finds them in `self.config`.
7. Add the format to `READERS` in `tests/sources/sample_files.py`, for the tests of all readers.
   As for a stage, also add it to `tests/test_api.py` and `tests/frozen.py`, and to the manual.

The base does all the rest: going from file to file, saving, restoring, and changed files.
"""
