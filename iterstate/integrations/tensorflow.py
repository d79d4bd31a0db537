"""Iterators and loaders inside TensorFlow's checkpoints."""

import json
from collections.abc import Iterable
from typing import Any

from ..engine.resumable import Gathered, Resumable, allowances
from ..errors import CorruptError, need

tf = need("tensorflow", "tensorflow")

__all__ = ["Trackable"]


class Trackable(tf.train.experimental.PythonState):  # type: ignore[misc,name-defined]
    """Lets a `tf.train.Checkpoint` save and restore the position of an input pipeline.

    A restore moves `item` itself, and raises `MismatchError` if the saved state does not fit it.

    Args:
        item: The `Iterator`, `Loader` or `Switch` whose position is saved, or a `Gathered` of one.
        allow: The changes to accept at a restore, with a warning: "data" for changed input data,
            "mix" for changed sources or weights of a mix, "stages" for added, removed or resized
            stages, and "functions" for edited functions that give the same results.

    Raises:
        TypeError: If `item` is none of these. For a pipeline, pass `iter(pipeline)`.
        ValueError: If `allow` has an unknown name.

    Example:
        >>> import iterstate as its
        >>> import tensorflow as tf
        >>> from iterstate.integrations.tensorflow import Trackable
        >>> numbers = iter(its.range(5))
        >>> next(numbers)
        0
        >>> path = tf.train.Checkpoint(data=Trackable(numbers)).save("run/checkpoint")
        >>> resumed = iter(its.range(5))
        >>> _ = tf.train.Checkpoint(data=Trackable(resumed)).restore(path).assert_consumed()
        >>> list(resumed)
        [1, 2, 3, 4]
    """

    def __init__(self, item: Resumable | Gathered, *, allow: Iterable[str] = ()) -> None:
        if not isinstance(item, Resumable | Gathered):
            raise TypeError(f"item must be an Iterator, Loader or Switch, not {item!r}")
        self.item, self._allow = item, allowances(allow)

    def serialize(self) -> str:
        """Return the item's state as text. TensorFlow calls this when it saves."""
        return json.dumps(self.item.state_dict())

    def deserialize(self, string_value: Any) -> None:
        """Move the item to a saved position. TensorFlow calls this when it restores.

        Args:
            string_value: A result of `serialize`.

        Raises:
            MismatchError: If the state does not fit the pipeline.
            CorruptError: If the state is damaged.
        """
        try:
            state = json.loads(string_value)
        except ValueError as error:
            raise CorruptError(f"the state is damaged: {error}") from error
        self.item.load_state_dict(state, allow=self._allow)

    def _serialize_to_tensors(self) -> dict[str, Any]:
        # The base class gives a constant, so a tf.function would always save its first position.
        return {"py_state": tf.py_function(self.serialize, [], tf.string)}

    def _copy_trackable_to_cpu(self, object_map: dict[Any, Any]) -> None:
        """Take the position when an asynchronous save begins, and not when it is written."""
        if self not in object_map:
            object_map[self] = _Captured(self.item)
        tf.py_function(object_map[self].capture, [], [])  # This method runs in a tf.function.


class _Captured(Trackable):
    """What an asynchronous checkpoint writes: the position at the last call of `capture`."""

    def capture(self) -> None:
        self.state = super().serialize()

    def serialize(self) -> str:
        return self.state
