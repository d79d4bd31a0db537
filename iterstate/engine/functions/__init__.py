"""Telling whether a stage's function is the one that a state was saved with.

`source` and `bytecode` read a function's code, and find the variables that it uses. `identity`
follows those to plain values and to other functions, and `values` makes the digests.
"""

from .identity import Difference, Identity, identify
from .of_stage import NO_FUNCTIONS, Functions, built_on_the_run

__all__ = ["NO_FUNCTIONS", "Difference", "Functions", "Identity", "built_on_the_run", "identify"]
