"""Finding, opening and unpacking input files, on disk or in a remote store."""
