"""The built-in stages, each in the file of its name. They are written as a user's own would be.

A file opens with how its stage reads and saves. The `plan`, which checks the arguments, and the
optional hooks follow, and last the stage's `Role`. filter.py is the shortest example.
"""
