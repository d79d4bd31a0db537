"""The training loop behind `Saver.loop`. Start with `loop.py`, which uses the other files."""
