"""What loading a part of a pipeline has found to differ, and has accepted."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any


@dataclass
class Edit:
    """A stage that was added, removed, resized or edited. Each stage downstream has to accept it.

    Attributes:
        text: What was changed, for messages.
        summary: The same without the number of a lane, so that all lanes share one warning.
        stage: The kind of a stage that was added or removed, and which of the two it was.
        shifts: Whether later elements come at other positions than they would have.
        rekeys: Whether the random stages downstream get other draws.
        reshapes: Whether later elements have another shape than earlier ones.
        other_keys: Whether later elements are dicts with other keys or types than earlier ones.
        effect_on_held: What to say of the elements that are held downstream, if they matter.
        is_of_function: Whether it is the stage's function that differs.
        other_values: Whether a record now gives another element, and is not only kept or left out.
        is_harmless: Whether it is only reported, and no stage is asked.
        held: How many of those there are, by the running stage that holds them.
        uncounted: The stages that hold some, and cannot say how many.
        via: The running input through which the edit has reached the present stage.
    """

    text: str
    summary: str
    stage: tuple[str, str] = ("", "")
    shifts: bool = False
    rekeys: bool = False
    reshapes: bool = False
    other_keys: bool = False
    effect_on_held: str = ""
    is_of_function: bool = False
    other_values: bool = False
    is_harmless: bool = False
    held: dict[Any, int] = field(default_factory=dict)
    uncounted: list[str] = field(default_factory=list)
    via: Any = None


@dataclass(slots=True)
class Outcome:
    """What differs in one stage and in those upstream of it. `Node.load` returns it."""

    # All stages of a restore share these two, as every lane finds the same.
    moved_files: dict[str, str] = field(default_factory=dict)  # From the old path to the new.
    # The warnings for added and removed files, of which the sources have checked all consequences.
    file_changes: dict[str, None] = field(default_factory=dict)

    warnings: list[str] = field(default_factory=list)
    edits: list[Edit] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # The differences that need no `allow`.
    altered: bool = False  # If so, the pipeline's length no longer says when this pass ends.
    shifted_sources: int = 0  # How many sources have their old elements at new positions.
    shifts: list[Any] = field(default_factory=list)  # For each such source, how its files moved.
    # Each says whether a path is that of a removed file, or gives None if it does not know it.
    removed_paths: list[Callable[[str], bool | None]] = field(default_factory=list)

    def part(self) -> Outcome:
        """Return an empty outcome for a part of the same restore."""
        return Outcome(self.moved_files, self.file_changes)

    def add(self, part: Outcome) -> None:
        self.warnings += part.warnings
        self.edits += part.edits
        self.notes += part.notes
        self.altered |= part.altered
        self.shifted_sources += part.shifted_sources
        self.shifts += part.shifts
        self.removed_paths += part.removed_paths

    def all_warnings(self) -> list[str]:
        return [*_describe(self.edits), *self.file_changes, *self.warnings]


def _describe(edits: Iterable[Edit]) -> list[str]:
    """Return one sentence for each edit, or for one that was made alike in many lanes."""
    groups: dict[str, list[Edit]] = {}
    for edit in edits:
        groups.setdefault(edit.summary, []).append(edit)
    sentences = []
    for summary, group in groups.items():
        held = sum({node: n for edit in group for node, n in edit.held.items()}.values())
        uncounted = dict.fromkeys(kind for edit in group for kind in edit.uncounted)
        if effect := group[0].effect_on_held:
            count = f"{held} element{'s' * (held != 1)} held downstream"
            others = f", and any that {' or '.join(uncounted)} holds," if uncounted else ""
            summary += f"; {count}{others} {effect}" if held or uncounted else ""
        sentences.append(summary)
    return sentences
