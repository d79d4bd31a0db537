"""One restore: find a checkpoint that is intact on every rank, check all items, then load them."""

from collections.abc import Callable, Set
from functools import partial
from typing import Any, TypeAlias

from ...engine.resumable import RestoreOptions, Resumable, unpack_all
from ...errors import CorruptError, Error, MismatchError, quoted, warn
from ...store.frames import Entry, naming_memory
from ...store.generators import GlobalRNG
from ...store.storage import Folder
from .. import extras
from ..coordinator import SaverContext
from ..items.collection import prepare_item, prepare_resized_item
from ..items.external import Destination, FileItem
from ..ranks import Ranks
from .catalog import Catalog, read_manifest, storage_errors
from .manifest import REPLICATED, Manifest, check_external, decode, rank_part, read_items, read_part

Loaders: TypeAlias = dict[str, Callable[[], None]]  # For each item, the function that loads it.


class Search:
    """Finds an intact checkpoint, while a running job may prune them. A subclass reads it."""

    def __init__(self, store: Folder, ranks: Ranks) -> None:
        self.store, self.ranks = store, ranks
        self.listing: Catalog | None = None

    def steps(self) -> list[int]:
        return self.ranks.run_on_rank_zero("list", lambda: self.list_again().steps)

    def list_again(self) -> Catalog:
        self.listing = Catalog(self.store, self.listing)
        return self.listing

    def manifest_bytes(self, step: int) -> bytes | None:
        read = storage_errors(self.store, f"read step {step}")(read_manifest)
        return self.ranks.run_on_rank_zero(f"restore({step})", lambda: read(self.store, step))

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
        """Read one step. Return False if it is gone, or is damaged as described in `damaged`."""
        raise NotImplementedError


class Restore(Search):
    """Reads checkpoints into a saver's items. All ranks call the same methods together.

    It reads from the saver's own folder, or from `source`, which is another run's.
    """

    def __init__(
        self,
        context: SaverContext,
        only: Set[str] | None,
        allow: frozenset[str],
        source: Folder | None = None,
    ) -> None:
        self.context, self.only, self.allow, self.source = context, only, allow, source
        super().__init__(source or context.store, context.ranks)
        self.of_source = f" of {quoted(source.root)}" if source else ""  # For messages.
        self.changes: dict[str, list[str]] = {}  # What each item has accepted.
        self.names = [name for name in context.items if only is None or name in only]
        self.read_part = read_part if only is None else read_items
        self.loaded: bytes | None = None  # The manifest of the checkpoint last loaded.
        self.extras, self.loads_generators = extras.Extras(), False
        self.has_loaded_generators = False

    def run(self, step: int | None) -> int | None:
        """Restore a step, or the newest. The whole of the run's own also has the global generators.

        `restore_newest` alone, as a follower calls it, leaves those as they are.
        """
        self.loads_generators = self.only is None and self.source is None
        found = super().run(step)
        if step is None:
            self.check_manifests_have_come(found)
        return found

    def check_manifests_have_come(self, found: int | None) -> None:
        """Keep a copy of a run that is still under way from looking like a new or a shorter run."""

        def find() -> list[str]:
            with storage_errors(self.store, "list the checkpoints"):
                return (self.listing or self.list_again()).awaiting_manifests()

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

    def try_step(self, step: int, damaged: dict[int, str]) -> bool:
        """Restore one step. Return False if it is damaged, or was pruned or replaced meanwhile.

        Damage is described in `damaged`, whose entries become warnings once a step loads. Loading
        sets `context.partly_loaded`, and the caller clears it once it has recorded the new step.
        """
        if (data := self.manifest_bytes(step)) is None:
            return False
        loaders: Loaders = {}
        try:
            manifest = decode(data, step)
            shards = self.ranks.run_on_all("check", lambda: self.prepare(manifest, loaders))
        except CorruptError as error:
            if self.manifest_bytes(step) == data:
                damaged[step] = f"Checkpoint {step}{self.of_source} is damaged: {error}."
            return False
        if manifest.world_size != self.ranks.size:
            self.check_all_shards_are_read(manifest, shards)
        if any(isinstance(self.context.items[name], FileItem) for name in self.names):
            try:  # Another library may read its files only once all ranks have verified them.
                self.ranks.run_on_all("check files", lambda: self.prepare_files(manifest, loaders))
            except Exception:
                if self.manifest_bytes(step) != data:
                    return False
                raise
        for damage in damaged.values():
            warn(f"{damage} Restoring checkpoint {step} instead.")
        interrupted, self.context.partly_loaded = self.context.partly_loaded, True
        try:
            self.ranks.run_on_all("load", lambda: self.load(loaders))
        except Exception:
            self.context.partly_loaded = interrupted
            if manifest.external and self.manifest_bytes(step) != data:
                return False  # It was pruned while an item was reading its own files.
            raise
        self.loaded = data
        self.go_on_from(manifest)
        return True

    def load(self, loaders: Loaders) -> None:
        """Load the generators after what may draw, and the pipelines after what may raise."""
        items = self.context.items

        def load_all(wanted: Callable[[Any], bool]) -> None:
            for name in self.names:
                if wanted(items[name]):
                    loaders[name]()

        load_all(lambda item: not isinstance(item, GlobalRNG | Resumable))
        self.extras.load_counts(items, is_resuming=self.loads_generators)
        self.extras.load_generators()
        self.has_loaded_generators = bool(self.extras.generators)
        load_all(lambda item: isinstance(item, GlobalRNG))
        load_all(lambda item: isinstance(item, Resumable))

    def go_on_from(self, manifest: Manifest) -> None:
        """Take over what a checkpoint says of its run. A branch does not inherit a stop."""
        context, source = self.context, self.source.root if self.source else None
        context.put_off, self.extras = [], extras.Extras()
        context.finishing_epoch = manifest.ending if self.only is None else None
        context.stopped = bool(manifest.stopped) and source is None
        context.scoring.note_restore(manifest, source is None)
        left_out = [name for name in context.items if name not in self.names]
        context.history.resume(manifest, source, self.ranks.size, self.changes, left_out)

    def prepare(self, manifest: Manifest, loaders: Loaders) -> dict[str, Any]:
        """Read and check every item, and add the functions that load them to `loaders`.

        If the world size has changed, return the shards that each pipeline reads on this rank.
        """
        self.check_names(manifest)
        with storage_errors(self.store, f"read step {manifest.step}"):
            entries, resized = self.read(manifest)
            items = {name: self.context.items[name] for name in self.names}
            place = self.ranks.rank, self.ranks.size
            self.extras = extras.read(self.store, manifest, *place, items, self.loads_generators)
        shards, aliases = {}, self.context.aliases()
        self.changes = {name: [] for name in self.names}
        for name in self.names:
            item, saved = self.context.items[name], entries[name]
            try:
                if isinstance(item, Resumable):
                    all_states = partial(self.all_states, manifest, name)
                    is_first = self.ranks.rank == 0 and manifest.world_size == self.ranks.size
                    is_own = is_first or name not in self.context.replicated
                    options = RestoreOptions(self.allow, all_states, self.changes[name], is_own)
                    with naming_memory(name, sum(entry.packed.size for entry in saved)):
                        loaders[name] = item._prepare_entries(saved, options, name in resized)
                    if name in resized:
                        shards[name] = [shard for found in item._shards() for shard in found]
                    continue
                if isinstance(item, FileItem):
                    continue
                with naming_memory(name, size := saved[0].packed.size):
                    if name in resized:
                        load = prepare_resized_item(name, item, saved)
                    else:
                        replicated = name in self.context.replicated
                        load = prepare_item(item, saved[0], replicated, aliases.get(name, {}))
                loaders[name] = partial(_load_item, name, naming_memory(name, size)(load))
            except MismatchError as error:
                error.args = (self.mismatch_message(manifest, name, error.args[0]),)
                raise
        return shards

    def prepare_files(self, manifest: Manifest, loaders: Loaders) -> None:
        """Check the items that read their own files, and add their functions to `loaders`."""
        for name in self.names:
            if isinstance(item := self.context.items[name], FileItem):
                location, paths = manifest.items[name], manifest.external
                files = {p.partition("/")[2] for p in paths if p.startswith(f"{location}/")}
                where = Destination(self.store, f"{manifest.folder}/{location}", self.ranks)
                try:
                    with storage_errors(self.store, f"read step {manifest.step}"):
                        loaders[name] = partial(_load_item, name, item._prepare_load(where, files))
                except MismatchError as error:
                    error.args = (self.mismatch_message(manifest, name, str(error)),)
                    raise

    def all_states(self, manifest: Manifest, name: str) -> list[Any]:
        """Return every rank's saved state of one pipeline."""
        ranks = range(manifest.world_size if manifest.items[name] == "rank" else 0)
        with storage_errors(self.store, f"read step {manifest.step}"):
            parts = (
                self.read_part(self.store, manifest, rank_part(rank), [name]) for rank in ranks
            )
            return unpack_all(part[name] for part in parts)

    def mismatch_message(self, manifest: Manifest, name: str, why: str) -> str:
        others = [other for other in self.names if other != name]
        advice = f"restore(only={others[:6]})" if len(others) <= 6 else "leave it out of only="
        advice = advice if others else "use a new folder"
        problem = f"checkpoint {manifest.step}{self.of_source} does not fit {quoted(name)}"
        return f"{problem}: {why}, or {advice} to start it afresh."

    def check_names(self, manifest: Manifest) -> None:
        missing = [name for name in self.names if name not in manifest.items]
        extra = [n for n in manifest.items if self.only is None and n not in self.context.items]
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
            if was_external != isinstance(self.context.items[name], FileItem):
                was = "was" if was_external else "was not"
                why = f"it {was} saved as an External or a Sharded. Put the saved kind back"
                raise MismatchError(self.mismatch_message(manifest, name, why))

    def read(self, manifest: Manifest) -> tuple[dict[str, list[Entry]], set[str]]:
        """Return the saved states of each item, and the names of the resized items.

        An item is resized if each rank saved its own state and the world size has changed since. It
        then gets the states of all the old ranks.
        """
        locations = {name: manifest.items[name] for name in self.names}
        per_rank = {name for name, location in locations.items() if location == "rank"}
        same_size = manifest.world_size == self.ranks.size
        resized = set() if same_size else per_rank - self.context.replicated
        parts = [REPLICATED] if REPLICATED in locations.values() else []
        if resized:
            parts += map(rank_part, range(manifest.world_size))
        elif per_rank:
            parts.append(rank_part(self.ranks.rank if same_size else 0))
        entries: dict[str, list[Entry]] = {name: [] for name in locations}
        pipelines = [name for name in locations if isinstance(self.context.items[name], Resumable)]
        for part in parts:
            other_rank = bool(resized) and part not in (REPLICATED, rank_part(0))
            # Only another rank's pipelines can be used, and its other items may be large.
            wanted = pipelines if other_rank else list(locations)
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


def _load_item(name: str, load: Callable[[], object]) -> None:
    try:
        load()
    except Exception as error:
        error.add_note(f"while loading the item {quoted(name)}, which may now be partly loaded")
        raise
