"""The files of a checkpoint folder. Start with `manifest.py`, which says what a checkpoint holds.

`catalog.py` lists, commits and prunes. `write.py` is one save, and `read.py` one restore.
"""
