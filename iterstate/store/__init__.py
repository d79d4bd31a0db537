"""Turning values into bytes, and keeping bytes in folders and buckets.

`codec.py` encodes a value, `frames.py` adds compression and checksums, and `storage.py` writes the
result. `buffers.py` keeps the memory that background saves copy into. `trees.py` walks an element's
containers, `objects.py` looks into a user's other objects, and `generators.py` reads and sets
random generators. This package knows nothing about pipelines.
"""
