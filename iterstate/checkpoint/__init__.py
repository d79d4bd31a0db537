"""The saver, which writes and restores checkpoints.

Start with `saver.py`, the public interface, and `coordinator.py`, which does its work. That hands a
save to `folder/write.py` and a restore to `folder/read.py`, which ask `items/` for each item's
state. `records/` and `scores/` take part through the events in `listener.py`, and `loop/` drives
the coordinator. `shutdown.py` has the signals and the exit hooks. This package sees a pipeline only
through its state and its recipe.
"""
