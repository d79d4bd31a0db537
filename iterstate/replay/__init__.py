"""`Saver.replay` and `Saver.origins`: reading a step again, and following it back to its records.

This is a layer on top of the rest. All that a normal run does for it is to keep the loop's journal.
"""
