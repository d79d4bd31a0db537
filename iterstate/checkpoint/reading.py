"""One restore: choose a checkpoint that is whole on every rank, check all items, then load them."""

from collections.abc import Callable
from functools import partial
from typing import Any

from ..engine.state import RestoreOptions, Resumable, unpack_all
from ..errors import CorruptError, Error, MismatchError, quoted, warn
from ..store.frames import Entry
from . import items as kinds
from .catalog import Catalog, explained, read_manifest
from .context import Setup
from .items import External
from .manifest import REPLICATED, Manifest, check_external, decode, rank_part, read_part


class Restore:
    def __init__(self, setup: Setup, only: frozenset[str] | None, allow: frozenset[str]) -> None:
        self.setup, self.only, self.allow = setup, only, allow
        self.store, self.ranks = setup.store, setup.ranks
        self.names = [name for name in setup.items if only is None or name in only]
        self.loaded: bytes | None = None  # The manifest of the checkpoint that was last loaded.

    def steps(self) -> list[int]:
        steps: list[int] = self.ranks.lead("list", lambda: Catalog(self.store).steps)
        return steps

    def manifest_bytes(self, step: int) -> bytes | None:
        def get() -> bytes | None:
            with explained(self.store, f"read step {step}"):
                return read_manifest(self.store, step)

        data: bytes | None = self.ranks.lead(f"restore({step})", get)
        return data

    def newest(self) -> int | None:
        """Restore the newest checkpoint that is whole."""
        damaged: dict[int, CorruptError] = {}
        while steps := [step for step in self.steps() if step not in damaged]:
            try:
                if self.attempt(steps[-1], damaged):
                    return steps[-1]
            except _DamagedError as error:
                damaged[steps[-1]] = error
        if damaged:
            raise CorruptError(
                f"every checkpoint in {quoted(self.store.root)} is damaged. "
                f"{' '.join(map(str, damaged.values()))} Bring back a copy, or use a new folder."
            )
        return None

    def exactly(self, step: int) -> int:
        while step in (steps := self.steps()):
            try:
                if self.attempt(step, {}):
                    return step
            except _DamagedError as error:
                raise CorruptError(f"{error} Restore another of the steps {steps}.") from error
        raise _NoSuchStepError(f"{quoted(self.store.root)} has no checkpoint {step}, only {steps}")

    def attempt(self, step: int, passed_over: dict[int, CorruptError]) -> bool:
        """Restore one step. False, with nothing loaded, if it was pruned or replaced meanwhile."""
        data = self.manifest_bytes(step)
        if data is None:
            return False
        commits: list[Callable[[], None]] = []
        try:
            manifest = decode(data, step)
            cuts = self.ranks.agree("check", lambda: self.prepare(manifest, commits))
        except CorruptError as error:
            if self.manifest_bytes(step) != data:
                return False
            raise _DamagedError(f"Checkpoint {step} is damaged: {error}.") from error
        if manifest.world_size != self.ranks.size:
            self.check_cover(manifest, cuts)
        for damage in passed_over.values():
            warn(f"{damage} Restoring checkpoint {step} instead.")
        interrupted, self.setup.loading = self.setup.loading, True  # The caller clears it.
        try:
            self.ranks.agree("load", lambda: _run(commits))
        except Exception:
            self.setup.loading = interrupted
            if manifest.external and self.manifest_bytes(step) != data:
                return False  # Its files went while the other library was reading them.
            raise
        self.setup.ending = manifest.ending if self.only is None else None
        self.loaded = data
        return True

    def prepare(self, manifest: Manifest, commits: list[Callable[[], None]]) -> dict[str, Any]:
        self.check_names(manifest)
        with explained(self.store, f"read step {manifest.step}"):
            entries, resized = self.read(manifest)
        others, pipelines, cuts, aliases = [], [], {}, self.setup.aliases()
        for name in self.names:
            item = self.setup.items[name]
            if isinstance(item, External):
                folder = self.store.locate(f"{manifest.folder}/{manifest.items[name]}")
                others.append(partial(_noting, name, partial(item.load, folder)))
                continue
            try:
                commit = kinds.prepare(
                    name,
                    item,
                    entries[name],
                    RestoreOptions(self.allow, partial(self.all_states, manifest, name)),
                    resized=name in resized,
                    replicated=name in self.setup.replicated,
                    aliases=aliases.get(name, {}),
                )
            except MismatchError as error:
                error.args = (self.misfit(manifest, name, str(error)),)
                raise
            if isinstance(item, Resumable):
                pipelines.append(commit)
                if name in resized:
                    cuts[name] = [cut for pipeline in item._shards() for cut in pipeline]
            else:
                others.append(partial(_noting, name, commit))
        commits += others + pipelines  # If another item raises, no pipeline has moved.
        return cuts

    def all_states(self, manifest: Manifest, name: str) -> list[Any]:
        """Every rank's saved state of one pipeline."""
        ranks = range(manifest.world_size * (manifest.items[name] == "rank"))
        with explained(self.store, f"read step {manifest.step}"):
            return unpack_all(
                read_part(self.store, manifest, rank_part(rank), [name])[name] for rank in ranks
            )

    def misfit(self, manifest: Manifest, name: str, why: str) -> str:
        others = [other for other in self.names if other != name]
        way_out = f"restore(only={others[:6]})" if len(others) <= 6 else "leave it out of only="
        way_out = way_out if others else "use a new folder"
        return (
            f"checkpoint {manifest.step} does not fit {quoted(name)}: {why}, or {way_out} "
            "to start it afresh."
        )

    def check_names(self, manifest: Manifest) -> None:
        missing = [name for name in self.names if name not in manifest.items]
        extra = [n for n in manifest.items if self.only is None and n not in self.setup.items]
        if missing or extra:
            sides = [f"has no item {missing}"] * bool(missing)
            sides += [f"has the item {extra}, which this saver lacks"] * bool(extra)
            common = [name for name in self.names if name in manifest.items]
            way_out = f"To load the others, restore(only={common})"
            way_out = way_out if common else "Use the saved names, or a new folder"
            raise MismatchError(f"checkpoint {manifest.step} {' and '.join(sides)}. {way_out}.")
        for name in self.names:
            was = manifest.items[name].startswith("external")
            if was != isinstance(self.setup.items[name], External):
                why = f"it was{'' if was else ' not'} saved as an External. Put that back"
                raise MismatchError(self.misfit(manifest, name, why))

    def read(self, manifest: Manifest) -> tuple[dict[str, list[Entry]], set[str]]:
        """The saved states of each item, and the items whose states are those of other ranks."""
        homes = {name: manifest.items[name] for name in self.names}
        parts, resized = [REPLICATED] * (REPLICATED in homes.values()), set[str]()
        if manifest.world_size != self.ranks.size:
            shared = self.setup.replicated
            resized = {
                name for name, home in homes.items() if home == "rank" and name not in shared
            }
        if resized:
            parts += map(rank_part, range(manifest.world_size))
        elif "rank" in homes.values():
            parts.append(
                rank_part(self.ranks.rank if manifest.world_size == self.ranks.size else 0)
            )
        entries: dict[str, list[Entry]] = {name: [] for name in homes}
        for part in parts:
            later = bool(resized) and part not in (REPLICATED, rank_part(0))
            # Of another rank's items only the pipelines can be used, and the rest may be large.
            wanted = [n for n in homes if not later or isinstance(self.setup.items[n], Resumable)]
            for name, entry in read_part(self.store, manifest, part, wanted).items():
                if name in homes and (name in resized or not later):
                    entries[name].append(entry)
        for name, home in homes.items():
            if not entries[name] and not home.startswith("external"):
                raise CorruptError(f"no part holds {quoted(name)}")
        files = [name for name in manifest.external if name.partition("/")[0] in homes.values()]
        check_external(self.store, manifest, files[self.ranks.rank :: self.ranks.size])
        return entries, resized

    def check_cover(self, manifest: Manifest, cuts: list[dict[str, Any]]) -> None:
        """At a new world size, every shard must still be read by somebody."""
        for name in cuts[0]:
            taken = {(index, count) for rank in cuts for index, count in rank.get(name, ())}
            for count in {count for _, count in taken}:
                if left := [index for index in range(count) if (index, count) not in taken]:
                    why = (
                        f"it was saved at world size {manifest.world_size}; now that is "
                        f"{self.ranks.size}, and no rank reads shard {left[0]} of {count}. "
                        "Restore on all ranks, with group="
                    )
                    raise MismatchError(self.misfit(manifest, name, why))


class _DamagedError(CorruptError):
    """Found before anything was loaded, so an earlier checkpoint can still be tried."""


class _NoSuchStepError(Error, ValueError):
    pass


def _run(commits: list[Callable[[], None]]) -> None:
    for commit in commits:
        commit()


def _noting(name: str, load: Callable[[], object]) -> None:
    try:
        load()
    except Exception as error:
        error.add_note(f"while loading the item {quoted(name)}, which may now be partly loaded")
        raise
