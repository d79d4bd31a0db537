"""Sources over Python objects: ranges, arrays, sequences and iterables."""
