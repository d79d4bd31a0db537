"""Parquet, through pyarrow. Data stays in columns until its rows are needed.

Both readers stand on four modules. `footer` finds a file's footer and the bytes of its column
chunks, `table` decodes its row groups, and `rows` makes dicts and batches of the decoded `columns`.
`numpy_format` and `numpy_columns` do that for format="numpy".

`reader` goes through the files in order, and `read_ahead` names the bytes that it will need.
`indexed` reads by position: `file_set` has what the footers say of all files, and a group in
`groups` fetches the rows of some positions, which it keeps in the classes of `held`.
"""
