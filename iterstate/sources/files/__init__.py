"""Finding, opening and unpacking input files, on disk or in a remote store. Begin with `file_set`.

`patterns` finds the files, remote ones through `lookups` and `hub`. A `Listing` holds their names
and sizes. A `FileSet` is the listing of one source: it completes the source's plan, and opens each
`File`. That reads byte ranges through `access`, unpacks them through `compression`, and raises if
the file changes meanwhile.

A remote file's bytes are requested ahead by `remote_bytes`, within the bound that `prefetcher`
keeps. `next_files` opens the files that come next. `expected` and `remote_records` do the same for
records that are read by position. With `cache_dir`, `cache` stands in front of `access`, and keeps
pages in a `cache_entry` of a `cache_folder`.

`catalog` inspects files concurrently, and keeps what it learns in `packs` in `index_dir`.

`identity` is what a state records of a file set, and `source` compares that at a restore. `paths`
is the stage behind `its.files`, and the smallest source of this kind.

Format 1 has no digests in the state of `files`, and only `Listing.names_in_format_1` is there for
its sake. For format 2 there is only `_TOKENS_IN_FORMAT_2` in `tokens.source`.
"""
