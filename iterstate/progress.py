"""Progress bars, which show on stderr if that is a terminal."""

import threading
from typing import Any


def progress_bar(text: str, total: float | None, **options: Any) -> Any:
    """Return a tqdm bar that erases itself. It counts bytes unless `options` say otherwise."""
    from tqdm import tqdm

    # By default tqdm starts a thread, and makes a lock that fixes multiprocessing's start method.
    bar: Any = type("Bar", (tqdm,), {"monitor_interval": 0})
    bar.set_lock(threading.RLock())
    options = {"unit": "B", "unit_scale": True} | options
    return bar(total=total, desc=text, disable=None, leave=False, **options)
