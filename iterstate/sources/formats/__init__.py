"""One file format in each module, on the common base in `reader`."""
