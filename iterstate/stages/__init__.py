"""One stage a file: a function that checks the arguments and plans the node, and the stage."""

from . import restart as restart  # It tells the engine when a pass has to start again.
