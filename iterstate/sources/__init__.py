"""The stages that start a pipeline.

`memory` reads Python objects. `files` finds and opens files, and `formats` and `tokens` read what
is in them. `changes` lets a restore go on after files were added or removed.
"""
