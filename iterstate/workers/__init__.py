"""Where a map's tasks run. A worker holds no state: it runs a job on the inputs that it is sent."""

from typing import Any

from ..engine.recipe import Context, Node
from .pool import Borrowed, Inline, Pool, Threaded


def pool_for(context: Context, node: Node) -> Any:
    """The pool of a map. The same stage of every lane, pass and epoch gets the same one."""
    workers, executor = node.options.get("workers", 0), node.options.get("executor")
    if not workers:
        return Inline()
    if not isinstance(executor, str):
        return Borrowed(executor)
    from .process import Subprocess

    kind = Threaded if executor == "thread" else Subprocess
    branch = tuple(step for step in context.path if isinstance(step, str))
    key = executor, workers, node.number, branch
    return context.run.pool(key, lambda: Pool(kind, workers))
