"""CSV and its relatives.

`layout` finds a file's delimiter and header, `rows` cuts it into rows of text, and `reader` gives
those. With `dtypes`, the reader in `typed` takes its place. There `values` says what each text
means, `decimals` what a point in it means, and `columns` lets pyarrow parse many rows at once
wherever that gives the same.
"""
