"""Files of token ids, read in place.

Begin with `source`, which is the stage. `finding` matches its files, `token_files` describes them,
and `layouts` knows each format's headers. `elements` cuts an open file into windows or documents.
`spans` looks up where documents lie, for remote files in an `index_copy`.
"""
