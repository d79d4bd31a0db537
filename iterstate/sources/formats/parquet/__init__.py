"""Parquet, through pyarrow. Data stays in columns until its rows are needed.

Both readers stand on three modules. `footer` finds a file's footer and the bytes of its column
chunks, `table` decodes its row groups, and `rows` makes dicts and batches of the decoded columns.

`reader` goes through the files in order. `indexed` reads by position: `file_set` has what the
footers say of all files, and a group in `groups` fetches and holds the rows of some positions.
"""
