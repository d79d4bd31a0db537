"""The Switch: one iterator that reads from whichever of several pipelines is selected."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Generic, NamedTuple, Self, TypeVar

from ..engine.iterator import Iterator, IteratorSnapshot
from ..engine.recipe import Recipe, recipe_of
from ..engine.resumable import Bookmark, LoopSource, RestoreOptions
from ..errors import MismatchError, quoted
from . import spec as specs
from .pipeline import Pipeline

T = TypeVar("T")


class _SwitchSnapshot(NamedTuple):
    active: str
    snapshots: dict[str, IteratorSnapshot]
    structure: dict[str, str] | None
    added: frozenset[str] = frozenset()  # The names that came from `add`.
    unclaimed: Mapping[str, Any] = {}  # Restored states of pipelines that are not added again yet.


class Switch(LoopSource, Generic[T]):
    """One iterator that reads from whichever of several named pipelines is selected.

    Each pipeline keeps its own position, and all are saved together. All elements must have the
    same structure and dtypes, but their shapes may differ. As a context manager, it calls `close`
    on exit.

    Args:
        pipelines: The pipelines, by name. The first is selected at the start.
        spec: The structure that the elements must have, from `Pipeline.element_spec`. By default it
            is that of the first element read.

    Raises:
        TypeError: If `pipelines` is not a dict of pipelines with strings as names.
        ValueError: If it is empty.
        MismatchError: While iterating, if an element has another structure.

    Example:
        >>> import iterstate as its
        >>> switch = its.Switch({"train": its.range(9), "val": its.range(100, 102)})
        >>> next(switch)
        0
        >>> switch.restart("val")
        >>> list(switch)
        [100, 101]
        >>> switch.select("train")
        >>> next(switch)
        1
    """

    _kind = "Switch"

    def __init__(self, pipelines: Mapping[str, Pipeline[T]], *, spec: Any = None) -> None:
        if not isinstance(pipelines, Mapping):
            raise TypeError('pipelines must be a dict by name, as in {"train": pipeline}')
        if not pipelines:
            raise ValueError("a Switch needs at least one pipeline")
        self._iterators = {name: _new_iterator(name, one) for name, one in pipelines.items()}
        self._spec = None if spec is None else specs.structure(spec)
        snapshots = {name: iterator._snapshot() for name, iterator in self._iterators.items()}
        self._delivered = _SwitchSnapshot(next(iter(pipelines)), snapshots, self._spec)
        self._set_bookmark()

    @property
    def active(self) -> str:
        """The name of the selected pipeline.

        Example:
            >>> import iterstate as its
            >>> switch = its.Switch({"train": its.range(9), "val": its.range(100, 102)})
            >>> switch.active
            'train'
        """
        return self._delivered.active

    def select(self, name: str) -> None:
        """Select a pipeline, which goes on from the position where it was left.

        Args:
            name: The name of the pipeline.

        Raises:
            ValueError: If there is no pipeline of that name.

        Example:
            >>> import iterstate as its
            >>> switch = its.Switch({"train": its.range(9), "val": its.range(100, 102)})
            >>> switch.select("val")
            >>> next(switch)
            100
        """
        is_move = name != self.active
        self._record(name, active=name)
        if is_move:
            self._set_bookmark(is_restored=self._is_as_restored(name))

    def restart(self, name: str) -> None:
        """Select a pipeline, and start its next epoch.

        Args:
            name: The name of the pipeline.

        Raises:
            ValueError: If there is no pipeline of that name.

        Example:
            >>> import iterstate as its
            >>> switch = its.Switch({"train": its.range(9), "val": its.range(100, 102)})
            >>> for _ in range(2):
            ...     switch.restart("val")
            ...     print(list(switch))
            [100, 101]
            [100, 101]
        """
        iterator = self._iterator(name)
        given = iterator._snapshot()
        iterator._begin(given[0].epoch + 1, after=given)
        self._record(name, active=name)
        self._set_bookmark()

    def add(self, name: str, pipeline: Pipeline[T]) -> None:
        """Add a pipeline, without selecting it.

        If a restored state held a pipeline that was added under this name, it goes on from there.

        Args:
            name: A name that is not in use.
            pipeline: The pipeline to add.

        Raises:
            ValueError: If the name is in use.
            MismatchError: If the restored state does not fit the pipeline.

        Example:
            >>> import iterstate as its
            >>> switch = its.Switch({"train": its.range(9)})
            >>> switch.add("test", its.range(50, 52))
            >>> switch.select("test")
            >>> list(switch)
            [50, 51]
        """
        if name in self._iterators:
            raise ValueError(f"there is a pipeline named {quoted(name)} already")
        iterator, unclaimed = _new_iterator(name, pipeline), dict(self._delivered.unclaimed)
        if name in unclaimed:
            _prepare_pipeline(name, iterator, *unclaimed.pop(name))()
        self._iterators[name] = iterator
        self._record(name, added=self._delivered.added | {name}, unclaimed=unclaimed)
        if name == self.active:  # It was selected in the restored state.
            self._set_bookmark(is_restored=True)

    def stats(self) -> list[dict[str, Any]]:
        """Report what each stage of each pipeline has done, as `Iterator.stats` does.

        Returns:
            The rows of all the pipelines, each with its pipeline's name under `pipeline`.

        Example:
            >>> import iterstate as its
            >>> switch = its.Switch({"train": its.range(9), "val": its.range(100, 102)})
            >>> _ = next(switch)
            >>> [(row["pipeline"], row["elements"]) for row in switch.stats()]
            [('train', 1), ('val', 0)]
        """
        return [
            {"pipeline": name} | row
            for name, snapshot in self._delivered.snapshots.items()
            for row in self._iterators[name]._stats_at(snapshot)
        ]

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> T:
        before = self._delivered
        name, iterator = before.active, self._iterator(before.active)
        try:
            element = next(iterator)
            found = specs.structure(element)
            if notes := specs.disagreements(before.structure or found, found):
                raise MismatchError(
                    f"element {iterator.position - 1} of {quoted(name)} has another structure than "
                    f"this Switch: {'; '.join(notes)}. Map it to the same structure"
                )
            self._record(name, structure=before.structure or found)
        except StopIteration:
            self._note_end()
            raise
        except BaseException:
            self._delivered = before
            iterator._rewind(before.snapshots[name])
            raise
        return element

    def close(self) -> None:
        for iterator in self._iterators.values():
            iterator.close()

    def __repr__(self) -> str:
        return f"<Switch of {list(self._iterators)}, at {self.active!r}>"

    def _iterator(self, name: str) -> Iterator[T]:
        if name not in self._iterators:
            problem = f"there is no pipeline {quoted(name)}, only {list(self._iterators)}"
            restored = name in self._delivered.unclaimed
            raise ValueError(f"{problem}. It was restored: add() it again" if restored else problem)
        return self._iterators[name]

    def _record(self, name: str, **changes: Any) -> None:
        """Note the new position of one pipeline, and any other changes, in one assignment."""
        snapshots = self._delivered.snapshots | {name: self._iterator(name)._snapshot()}
        self._delivered = self._delivered._replace(snapshots=snapshots, **changes)

    def _snapshot(self) -> _SwitchSnapshot:
        return self._delivered

    def _has_moved_since(self, snapshot: _SwitchSnapshot) -> bool:
        before = snapshot.snapshots.get(self.active)  # Reading another, to validate, costs nothing.
        return before is not None and self._iterators[self.active]._has_moved_since(before)

    def _is_as_restored(self, name: str) -> bool:
        """Return whether a pipeline has not moved since a restore left it in mid-epoch."""
        iterator = self._iterators[name]
        bookmark = iterator._bookmark
        return bool(bookmark and bookmark.is_resumed and not iterator._passed_bookmark())

    def _go_back(self, bookmark: Bookmark) -> None:
        """Rewind the selected pipeline alone, as others may have been added since."""
        self._iterators[self.active]._rewind(bookmark.snapshot.snapshots[self.active])
        self._record(self.active)

    def _progress(self) -> tuple[int, float | None]:
        iterator = self._iterators.get(self.active)  # A restored one may not be added again yet.
        return iterator.position if iterator is not None else 0, None  # A step may select another.

    def _pipelines(self) -> list[tuple[Recipe, int | None]]:
        return [
            (self._iterators[name]._recipe, snapshot[0].epoch if name == self.active else None)
            for name, snapshot in self._delivered.snapshots.items()
        ]

    def _rewind(self, snapshot: _SwitchSnapshot) -> None:
        self._delivered = snapshot
        self._iterators[snapshot.active]._rewind(snapshot.snapshots[snapshot.active])

    def _saved_form(self, snapshot: _SwitchSnapshot) -> Any:
        active, snapshots, structure, added, unclaimed = snapshot
        states = {name: [self._iterators[name]._saved_form(at)] for name, at in snapshots.items()}
        states |= {name: restored for name, (restored, _) in unclaimed.items()}
        header = {"active": active, "structure": structure, "added": sorted(added)}
        return header | {"pipelines": states}

    def _shards(self) -> list[tuple[tuple[int, int], ...]]:
        return [iterator._recipe.shards for iterator in self._iterators.values()]

    def _prepare(self, states: list[Any], options: RestoreOptions) -> Callable[[], None]:
        state, commits, unclaimed = states[0], [], {}
        if any(other["pipelines"].keys() != state["pipelines"].keys() for other in states):
            raise MismatchError("its ranks had different pipelines. Load this rank's own state")
        for name in state["pipelines"]:
            ranks = _states_of(name, lambda: states)
            if name in self._iterators:
                all_states = options.all_states and partial(_states_of, name, options.all_states)
                own = options._replace(all_states=all_states)
                commits.append(_prepare_pipeline(name, self._iterators[name], ranks, own))
            elif name in state["added"]:
                unclaimed[name] = (ranks, options._replace(all_states=None))
            else:
                raise MismatchError(
                    f"it was saved with the pipeline {quoted(name)} and now has only "
                    f"{list(self._iterators)}. Put that pipeline back to resume"
                )
        structure = self._spec or state["structure"]
        if notes := specs.disagreements(state["structure"] or structure or {}, structure or {}):
            raise MismatchError(f"it was saved with another spec: now {'; '.join(notes)}")

        def commit() -> None:
            for name in self._iterators.keys() - state["pipelines"].keys():
                self._iterators[name]._begin(0)
            for load in commits:
                load()
            snapshots = {name: iterator._snapshot() for name, iterator in self._iterators.items()}
            active, added = state["active"], self._delivered.added | set(state["added"])
            self._delivered = _SwitchSnapshot(active, snapshots, structure, added, unclaimed)
            self._set_bookmark(is_restored=True)

        return commit


def _new_iterator(name: str, pipeline: Pipeline[T]) -> Iterator[T]:
    if not isinstance(name, str):
        raise TypeError(f"a pipeline's name must be a string, not {name!r}")
    return Iterator(recipe_of(pipeline, f"pipeline {quoted(name)}"))


def _states_of(name: str, all_states: Callable[[], list[Any]]) -> list[Any]:
    """Pick the states of one pipeline out of the states of all ranks' switches."""
    return [one for state in all_states() for one in state["pipelines"].get(name, ())]


def _prepare_pipeline(
    name: str, iterator: Iterator[Any], states: list[Any], options: RestoreOptions
) -> Callable[[], None]:
    try:
        return iterator._prepare(states, options)
    except MismatchError as error:
        error.args = (f"in pipeline {quoted(name)}, {error.args[0]}",)
        raise
