"""One stage a file: a function that checks the arguments and plans the node, and the stage."""
