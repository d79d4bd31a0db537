"""Turning values into bytes, and keeping bytes in folders and buckets.

`codec.py` encodes a value, `frames.py` adds compression and checksums, and `storage.py` writes the
result. This package knows nothing about pipelines.
"""
