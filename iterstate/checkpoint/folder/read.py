"""One restore: find a checkpoint that is intact on every rank, check all items, then load them."""

import contextlib
import os
from collections.abc import Iterator, Sequence, Set
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from ...engine.resumable import RestoreOptions, unpack_all
from ...errors import CorruptError, Error, MismatchError, quoted, warn
from ...store.frames import Entry, naming_memory
from ...store.storage import Bucket, Folder, open_store
from ..items.collection import Extras, Items
from ..items.external import Destination, FileHandler
from ..items.handler import Load, Saved
from ..items.pipeline import PipelineHandler, shards_of
from ..listener import Listener, Restored
from ..ranks import Ranks
from .catalog import Catalog, read_manifest, storage_errors
from .manifest import (
    PER_RANK,
    REPLICATED,
    Manifest,
    check_external,
    decode,
    rank_part,
    read_items,
    read_part,
)


@dataclass
class Search:
    """Finds an intact checkpoint, while a running job may prune them. A subclass reads it."""

    store: Folder
    ranks: Ranks
    listing: Catalog | None = field(default=None, init=False)
    of_source = ""  # For messages, it names the folder if that is another run's.

    def steps(self) -> list[int]:
        def choose() -> list[int]:
            self.listing = Catalog(self.store, self.listing)
            return self.choose(self.listing)

        return self.ranks.run_on_rank_zero("list", choose)

    def choose(self, catalog: Catalog) -> list[int]:
        return catalog.steps

    def manifest_bytes(self, step: int) -> bytes | None:
        read = storage_errors(self.store, f"read step {step}")(read_manifest)
        return self.ranks.run_on_rank_zero(f"restore({step})", lambda: read(self.store, step))

    def storage_errors(self, manifest: Manifest) -> Any:
        return storage_errors(self.store, f"read step {manifest.step}")

    def run(self, step: int | None) -> int | None:
        return self.restore_newest() if step is None else self.restore_step(step)

    def restore_newest(self) -> int | None:
        """Restore the newest intact checkpoint and return its step, or None if none exists."""
        damaged: dict[int, str] = {}
        while steps := [step for step in self.steps() if step not in damaged]:
            if self.try_step(steps[-1], damaged):
                return steps[-1]
        if damaged:
            raise CorruptError(
                f"every checkpoint in {quoted(self.store.root)} is damaged. "
                f"{' '.join(damaged.values())} Bring back a copy, or use a new folder."
            )
        return None

    def restore_step(self, step: int) -> int:
        """Restore this step, and never fall back to another."""
        damaged: dict[int, str] = {}
        while step in (steps := self.steps()):
            if self.try_step(step, damaged):
                return step
            if damaged:
                raise CorruptError(f"{damaged[step]} Restore another of the steps {steps}.")
        raise NoSuchStepError(f"{quoted(self.store.root)} has no checkpoint {step}, only {steps}")

    def try_step(self, step: int, damaged: dict[int, str]) -> bool:
        """Read one step. Return False if it is damaged, or was pruned or replaced meanwhile.

        Damage is described in `damaged`, whose entries become warnings once a step loads.
        """
        if (data := self.manifest_bytes(step)) is None:
            return False
        try:
            manifest = decode(data, step)
            found = self.read(manifest)
        except CorruptError as error:
            if self.manifest_bytes(step) == data:
                damaged[step] = f"Checkpoint {step}{self.of_source} is damaged: {error}."
            return False
        return self.use(manifest, data, found, list(damaged.values()))

    def read(self, manifest: Manifest) -> Any:
        """Read and verify what is wanted of a checkpoint, and change nothing."""
        raise NotImplementedError

    def use(self, manifest: Manifest, data: bytes, found: Any, damage: list[str]) -> bool:
        """Use what `read` has found. Return False if the manifest is no longer `data`."""
        raise NotImplementedError


@dataclass
class _Prepared:
    """A checkpoint that fits the items: the function that loads each, and what each accepts."""

    extras: Extras
    loads: dict[str, Load] = field(default_factory=dict)
    changes: dict[str, list[str]] = field(default_factory=dict)


@dataclass
class Restore(Search):
    """Reads checkpoints into a saver's items. All ranks call the same methods together.

    Attributes:
        is_branch: Whether `store` is another run's folder.
        choosers: The listeners that are asked which checkpoints it may choose from.
        restored: What was last loaded. `loaded` has the bytes of its manifest.
    """

    items: Items
    only: Set[str] | None
    allow: frozenset[str] = frozenset()
    is_branch: bool = False
    choosers: Sequence[Listener] = ()

    def __post_init__(self) -> None:
        self.of_source = f" of {quoted(self.store.root)}" if self.is_branch else ""
        self.names = [name for name in self.items if self.only is None or name in self.only]
        names = set(self.names)
        self.file_items = [name for name in self.items.values_of(FileHandler) if name in names]
        self.pipelines = [name for name in self.items.values_of(PipelineHandler) if name in names]
        self.read_part = read_part if self.only is None else read_items
        self.loads_generators = False
        self.restored: Restored | None = None
        self.loaded: bytes | None = None

    def choose(self, catalog: Catalog) -> list[int]:
        steps = catalog.steps
        for listener in self.choosers:
            steps = listener.steps_to_resume(catalog, steps, self.only is not None)
        return steps

    def run(self, step: int | None) -> int | None:
        """Restore a step, or the newest. The whole of the run's own also has the global generators.

        `restore_newest` alone, as a follower calls it, leaves those as they are.
        """
        self.loads_generators = self.only is None and not self.is_branch
        found = super().run(step)
        if step is None:
            self.check_manifests_have_come(found)
        return found

    def run_from(self, source: Folder, step: int | None) -> "Restore":
        """Restore as `run` would, but from `source`. Return the restore that did so."""
        if self.ranks.run_on_rank_zero("find the source", lambda: _is_same(source, self.store)):
            restore, abandoned = self, []
        else:
            restore = Restore(source, self.ranks, self.items, self.only, self.allow, is_branch=True)
            abandoned = self.steps()
        if not restore.steps() or restore.run(step) is None:
            raise NoSuchStepError(
                f"the source {quoted(source.root)} does not exist, or holds no checkpoint. Give "
                "the folder that the other run's Saver was given"
            )
        if abandoned:
            warn(
                f"{quoted(self.store.root)} already holds checkpoints, up to step {abandoned[-1]}, "
                "and the next save sets them all aside. To go on from those when there are any, "
                "write saver.restore() or saver.restore(..., source=...)"
            )
        return restore

    def check_manifests_have_come(self, found: int | None) -> None:
        """Keep a copy of a run that is still under way from looking like a new or a shorter run."""

        def find() -> list[str]:
            with storage_errors(self.store, "list the checkpoints"):
                return (self.listing or Catalog(self.store)).awaiting_manifests()

        if not (folders := self.ranks.run_on_rank_zero("find data without manifests", find)):
            return
        problem = (
            f"{quoted(self.store.root)} has the data of a checkpoint, {folders[-1]}, but not its "
            "manifest. If the folder is being copied, let that finish and run again. Otherwise "
            f"delete {', '.join(folders)}"
        )
        if found is None:
            raise CorruptError(f"{problem}, or use a new folder.")
        warn(f"{problem}. Checkpoint {found} was restored.")

    def read(self, manifest: Manifest) -> _Prepared:
        prepared = _Prepared(Extras(self.items, self.names))
        shards = self.ranks.run_on_all("check", lambda: self.prepare(manifest, prepared))
        if manifest.world_size != self.ranks.size:
            self.check_all_shards_are_read(manifest, shards)
        return prepared

    def use(self, manifest: Manifest, data: bytes, found: _Prepared, damage: list[str]) -> bool:
        """Load the items. The caller clears `is_partly_loaded` once it has recorded the step."""
        items, step = self.items, manifest.step
        if self.file_items:
            try:  # Another library may read its files only once all ranks have verified them.
                self.ranks.run_on_all("check files", lambda: self.prepare_files(manifest, found))
            except Exception:
                if self.manifest_bytes(step) != data:
                    return False
                raise
        for text in damage:
            warn(f"{text} Restoring checkpoint {step} instead.")
        interrupted, items.is_partly_loaded = items.is_partly_loaded, True
        try:
            self.ranks.run_on_all("load", lambda: self.load(found))
        except Exception:
            items.is_partly_loaded = interrupted
            if manifest.external and self.manifest_bytes(step) != data:
                return False  # It was pruned while an item was reading its own files.
            raise
        has_item = any(items.kind(name) == "GlobalRNG" for name in self.names)
        outcome = found.changes, self.allow, has_item or found.extras.has_generators
        self.loaded = data
        self.restored = Restored(manifest, self.store.root, self.is_branch, *outcome)
        return True

    def load(self, prepared: _Prepared) -> None:
        """Load the items by their `load_order`, and the extras after the ordinary ones."""
        handlers = self.items.handlers
        loads = [(handlers[name].load_order, prepared.loads[name]) for name in self.names]
        loads.append((0, partial(prepared.extras.load, is_resuming=self.loads_generators)))
        for _, load in sorted(loads, key=lambda pair: pair[0]):
            load()

    def prepare(self, manifest: Manifest, prepared: _Prepared) -> dict[str, Any]:
        """Read and check every item but those that read their own files.

        If the world size has changed, return the shards that each pipeline reads on this rank.
        """
        self.check_names(manifest)
        with self.storage_errors(manifest):
            entries, resized = self.read_entries(manifest)
            prepared.extras.read(self.store, manifest, self.ranks, self.loads_generators)
        shards, aliases = {}, self.items.aliases()
        is_first = self.ranks.rank == 0 and manifest.world_size == self.ranks.size
        for name in self.names:
            handler, prepared.changes[name] = self.items.handlers[name], []
            if name in self.file_items:
                continue
            all_states = partial(self.all_states, manifest, name)
            is_own = is_first or not handler.is_replicated
            options = RestoreOptions(self.allow, all_states, prepared.changes[name], is_own)
            saved = Saved(entries[name], name in resized, aliases.get(name, {}), options)
            size = sum(entry.packed.size for entry in saved.entries)
            with self.naming_mismatch(manifest, name), naming_memory(name, size):
                load = handler.prepare(saved)
            if not isinstance(handler, PipelineHandler):
                load = partial(_load_item, name, naming_memory(name, size)(load))
            elif name in resized:
                shards[name] = shards_of(handler.value)
            prepared.loads[name] = load
        return shards

    def prepare_files(self, manifest: Manifest, prepared: _Prepared) -> None:
        """Check the items that read their own files."""
        for name in self.file_items:
            files = {path.partition("/")[2] for path in manifest.files_of(name)}
            where = Destination(self.store, f"{manifest.folder}/{manifest.items[name]}", self.ranks)
            with self.naming_mismatch(manifest, name), self.storage_errors(manifest):
                load = self.items[name]._prepare_load(where, files)
            prepared.loads[name] = partial(_load_item, name, load)

    @contextlib.contextmanager
    def naming_mismatch(self, manifest: Manifest, name: str) -> Iterator[None]:
        try:
            yield
        except MismatchError as error:
            keep_others = not error.affects_other_items
            error.args = (self.mismatch_message(manifest, name, error.args[0], keep_others),)
            raise

    def all_states(self, manifest: Manifest, name: str) -> list[Any]:
        """Return every rank's saved state of one pipeline."""
        ranks = range(manifest.world_size if manifest.items[name] == PER_RANK else 0)
        with self.storage_errors(manifest):
            parts = map(rank_part, ranks)
            return unpack_all(self.read_part(self.store, manifest, p, [name])[name] for p in parts)

    def mismatch_message(
        self, manifest: Manifest, name: str, why: str, keep_others: bool = True
    ) -> str:
        others = [other for other in self.names if other != name and keep_others]
        advice = f"restore(only={others[:6]})" if len(others) <= 6 else "leave it out of only="
        advice = advice if others else "use a new folder"
        problem = f"checkpoint {manifest.step}{self.of_source} does not fit {quoted(name)}"
        return f"{problem}: {why}, or {advice} to start it afresh."

    def check_names(self, manifest: Manifest) -> None:
        missing = [name for name in self.names if name not in manifest.items]
        extra = [n for n in manifest.items if self.only is None and n not in self.items]
        if missing or extra:
            sides = [f"has no item {missing}"] * bool(missing)
            sides += [f"has the item {extra}, which this saver lacks"] * bool(extra)
            common = [name for name in self.names if name in manifest.items]
            advice = f"To load the others, give only={common}"
            advice = advice if common else "Use the saved names, or a new folder"
            problem = f"checkpoint {manifest.step}{self.of_source} {' and '.join(sides)}"
            raise MismatchError(f"{problem}. {advice}.")
        for name in self.names:
            was_external = manifest.items[name].startswith("external")
            if was_external != (name in self.file_items):
                was = "was" if was_external else "was not"
                why = f"it {was} saved as an External or a Sharded. Put the saved kind back"
                raise MismatchError(self.mismatch_message(manifest, name, why))

    def read_entries(self, manifest: Manifest) -> tuple[dict[str, list[Entry]], set[str]]:
        """Return the saved states of each item, and the names of the resized items.

        An item is resized if each rank saved its own state and the world size has changed since. It
        then gets the states of all the old ranks.
        """
        locations = {name: manifest.items[name] for name in self.names}
        per_rank = {name for name, location in locations.items() if location == PER_RANK}
        same_size = manifest.world_size == self.ranks.size
        resized = set() if same_size else per_rank - self.items.replicated
        parts = [REPLICATED] if REPLICATED in locations.values() else []
        if resized:
            parts += map(rank_part, range(manifest.world_size))
        elif per_rank:
            parts.append(rank_part(self.ranks.rank if same_size else 0))
        entries: dict[str, list[Entry]] = {name: [] for name in locations}
        for part in parts:
            other_rank = bool(resized) and part not in (REPLICATED, rank_part(0))
            # Only another rank's pipelines can be used, and its other items may be large.
            wanted = self.pipelines if other_rank else self.names
            for name, entry in self.read_part(self.store, manifest, part, wanted).items():
                if name in locations and (name in resized or not other_rank):
                    entries[name].append(entry)
        for name, location in locations.items():
            if not entries[name] and not location.startswith("external"):
                raise CorruptError(f"no part holds {quoted(name)}")
        files = [name for name in manifest.external if name.partition("/")[0] in locations.values()]
        check_external(self.store, manifest, files[self.ranks.rank :: self.ranks.size])
        return entries, resized

    def check_all_shards_are_read(self, manifest: Manifest, shards: list[dict[str, Any]]) -> None:
        """After a change of world size, check that some rank reads every shard."""
        for name in shards[0]:
            taken = {(index, count) for rank in shards for index, count in rank.get(name, ())}
            for count in {count for _, count in taken}:
                if left := [index for index in range(count) if (index, count) not in taken]:
                    why = (
                        f"it was saved at world size {manifest.world_size}; now that is "
                        f"{self.ranks.size}, and no rank reads shard {left[0]} of {count}. "
                        "Restore on all ranks, with group="
                    )
                    raise MismatchError(self.mismatch_message(manifest, name, why))


class NoSuchStepError(Error, ValueError):
    """The step that was asked for has no checkpoint."""


def open_source(source: str | os.PathLike[str], own: Folder, options: Any) -> Folder:
    """Open the source, with the saver's storage options unless those are for another protocol."""
    if not isinstance(source, str | os.PathLike):
        raise TypeError(f"source must be a folder or a URL, not {source!r}")
    if not (path := os.fspath(source)):
        raise ValueError("source is an empty string")
    is_foreign = isinstance(own, Bucket) and own.url.partition("://")[0] != path.partition("://")[0]
    return open_store(path, None if is_foreign else options)


def _is_same(one: Folder, other: Folder) -> bool:
    if isinstance(one, Bucket) and isinstance(other, Bucket):
        return one.root == other.root or (one.path == other.path and one.fs == other.fs)
    with contextlib.suppress(OSError):
        return os.path.samefile(one.root, other.root)
    return one.root == other.root


def _load_item(name: str, load: Load) -> None:
    try:
        load()
    except Exception as error:
        error.add_note(f"while loading the item {quoted(name)}, which may now be partly loaded")
        raise
