"""The saver, which writes and restores checkpoints.

Start with `saver.py`. It hands a save to `writing.py`, a restore to `reading.py` and the training
loop to `loop.py`. This package sees a pipeline only through its state, and knows no stages.
"""
