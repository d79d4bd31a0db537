"""Our files in a `checkpoint-N` folder, and telling a whole checkpoint from one cut short."""

import json
import re
from pathlib import Path
from typing import Any

from ...engine.resumable import Resumable, merge_states
from ...errors import CorruptError, MismatchError, quoted, warn
from ..common import for_trainer, rank_files, refusal

LAST_FILE = "trainer_state.json"  # transformers writes it after all others.


def is_whole(folder: Path) -> bool:
    try:
        json.loads((folder / LAST_FILE).read_text())
    except (FileNotFoundError, ValueError):
        return False
    return True


def latest(output_dir: str) -> Path | None:
    """Return the latest whole checkpoint, or else the earliest, or None if there is none at all."""
    paths = Path(output_dir).glob("checkpoint-*")
    found = [path for path in paths if re.fullmatch(r"checkpoint-\d+", path.name) and path.is_dir()]
    found.sort(key=lambda path: int(path.name.removeprefix("checkpoint-")))
    while len(found) > 1 and not is_whole(found[-1]):
        warn(f"{quoted(found.pop())} was cut short while it was saved, and is passed over")
    return found[-1] if found else None


def check_whole(folder: Path) -> None:
    if folder.is_dir() and not is_whole(folder):
        advice = "There is no whole checkpoint beside it, so delete it and train from the start"
        if any(map(is_whole, filter(Path.is_dir, folder.parent.glob("checkpoint-*")))):
            advice = "Delete that folder, or pass resume_from_checkpoint=True to use a whole one"
        raise CorruptError(
            f"{quoted(folder)} was cut short while it was saved: its {LAST_FILE} is missing or "
            f"damaged. {advice}"
        )


def begin(folder: Path, world_size: int) -> None:
    """Remove what would make an earlier attempt at this checkpoint pass for the new one."""
    (folder / LAST_FILE).unlink(missing_ok=True)
    for path, size in rank_files(folder).items():
        if size != world_size:
            path.unlink(missing_ok=True)


def load(
    loader: Resumable,
    states: list[dict[str, Any]],
    resized: bool,
    settings: dict[str, Any],
    allow: frozenset[str],
) -> None:
    """Load what `read_rank_files` returned, unless it was saved with other `settings`."""
    # In format 1, a file held only the state of a train_pipeline's loader.
    states = [state if "loader" in state else {"loader": state} for state in states]
    saved = states[0].get("settings", {})
    if bool(saved) != bool(settings):
        source = "train_dataset" if saved else "train_pipeline"
        raise MismatchError(f"the checkpoint was saved from a {source}. Resume with the same one")
    for name, value in settings.items():
        if saved.get(name, value) != value:
            raise MismatchError(
                f"the checkpoint was saved with {name}={saved[name]!r}, which is now {value!r}. "
                "Set it back, or set ignore_data_skip=True to start the data again"
            )
    try:
        merged = merge_states(state["loader"] for state in states)
        loader._load(merged, allow, resized=resized)
    except MismatchError as error:
        first = "" if settings else "delete the checkpoint's iterstate-*.json files and "
        advice = f"To start the data again instead, {first}set ignore_data_skip=True"
        raise refusal(f"{for_trainer(error, 'Trainer')}. {advice}", error.comparison) from None
