"""Waiting out a store's rate limit, in all threads of the process together."""

import contextlib
import logging
import re
import threading
import time
from typing import Any

log = logging.getLogger("iterstate")

_held_until: dict[str, float] = {}  # For each store, a time of `time.monotonic`.


def requested_pause(headers: Any) -> float:
    """Return how many seconds a reply asks its client to wait, or 0 if it does not say."""
    named = {name.lower(): str(value) for name, value in headers.items()}
    pauses = [0.0]
    if (after := named.get("retry-after", "").strip()).isdecimal():
        pauses.append(float(after))
    elif after:
        import email.utils

        with contextlib.suppress(ValueError):
            pauses.append(email.utils.parsedate_to_datetime(after).timestamp() - time.time())
    # Such as `"api";r=0;t=55`: no requests remain, and the window ends in 55 s, rounded down.
    for limit in named.get("ratelimit", "").split(","):
        if re.search(r"; *r=0\b", limit) and (reset := re.search(r"; *t=(\d+)", limit)):
            pauses.append(float(reset[1]) + 1)
    return max(pauses)


def hold(store: str, seconds: float) -> None:
    """Keep requests from a store for a while. Of the threads that it refuses, the first logs."""
    until = time.monotonic() + seconds
    if (earlier := _held_until.setdefault(store, until)) is until:
        log.warning("%s limits the rate of requests. Waiting %.0f s, as it asks", store, seconds)
    elif until > earlier:
        _held_until[store] = until


def wait(store: str, abandoned: threading.Event) -> bool:
    """Wait until a store takes requests. Return False if `abandoned` was set before that."""
    while (until := _held_until.get(store)) is not None:
        if (left := until - time.monotonic()) <= 0:
            _held_until.pop(store, None)
        elif abandoned.wait(left):
            return False
    return True
