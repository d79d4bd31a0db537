"""Running a whole pipeline in a worker, for `lanes(workers=)` and `prefetch(executor=)`.

In the trainer, a `RemotePipeline` asks for one pipeline's chunks of elements, and a `Dispatcher`
chooses whose turn it is. In the worker, a `Host` reads them. Begin with `remote_pipeline.py`.
"""

from ...engine import Recipe


class Bundle:
    """Recipes that are sent to a worker together, so that it has one copy of what they share.

    The worker keeps them, and so their caches, for as long as this object lives.
    """

    def __init__(self, recipes: dict[int, Recipe]) -> None:
        self.recipes = recipes
