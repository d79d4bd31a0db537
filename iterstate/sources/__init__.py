"""One source or one file format a file, and what the readers share."""
