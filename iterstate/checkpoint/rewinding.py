"""Giving elements back to a source of another library, by loading an earlier state of it."""

import pickle
from typing import Any

_MOST_BYTES = 1 << 16  # A larger state is too costly to copy before every step.


class Rewinder:
    """Keeps a source's state from before the loop's latest fetch, as long as that is cheap."""

    def __init__(self, source: Any) -> None:
        self.source, self.is_cheap = source, hasattr(source, "load_state_dict")
        self.state: bytes | None = None

    def note_place(self, is_needed: bool) -> None:
        self.state = None
        if is_needed and self.is_cheap:
            try:
                self.state = pickle.dumps(self.source.state_dict())
            except Exception:  # Some have no state before their first element.
                return
            self.is_cheap = len(self.state) <= _MOST_BYTES

    def go_back(self) -> bool:
        """Load the noted state. Return False if there is none."""
        if self.state is not None:
            self.source.load_state_dict(pickle.loads(self.state))
        return self.state is not None
