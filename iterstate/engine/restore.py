"""The saved form of a pipeline, and the rules by which it is held against the present one."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from os import PathLike
from typing import Any, NamedTuple, TypeAlias

from ..errors import CorruptError, MismatchError
from ..store import codec, trees
from .recipe import Node

# (node, position, state, *the inputs' snapshots). It is a bare tuple because one is taken for every
# element. The state may be a function that gives the state.
Snapshot: TypeAlias = tuple[Any, ...]

USE_LANES = (
    "The world size can change only where shard() or its.lanes() is followed by nothing but map, "
    "batch, prefetch and to_device, with no skipping. Put the other stages inside its.lanes()"
)


class Saved(NamedTuple):
    kind: str
    settings: dict[str, Any]
    data: dict[str, Any]
    position: int
    state: Any
    inputs: list[Saved]

    def walk(self) -> Iterator[Saved]:
        for saved in self.inputs:
            yield from saved.walk()
        yield self

    def written(self) -> list[str]:
        """The kinds of the stages, without those that were opened as the pipeline ran."""
        inputs = self.inputs[:1] if self.kind in ("interleave", "lanes") else self.inputs
        return [*(kind for saved in inputs for kind in saved.written()), self.kind]

    def outline(self) -> list[Any]:
        """What was built, without how far it had come."""
        return [[saved.kind, saved.settings, saved.data] for saved in self.walk()]


def describe(snapshot: Snapshot, redacted: dict[str, str] | None = None) -> Saved:
    """The saved form of a snapshot. `redacted` collects the secrets of the sources met so far."""
    if isinstance(snapshot, Saved):
        return snapshot
    node, position, state, *inputs = snapshot
    state = state() if callable(state) else state
    secrets = {} if redacted is None else redacted
    upstream = [describe(one, secrets) for one in inputs]
    secrets.update(node.redacted)
    if secrets:  # `Rules.relocate` puts the URLs back, as they are signed at the restore.
        state = trees.map_leaves(lambda x: secrets.get(x, x) if type(x) is str else x, state)
    return Saved(node.kind, node.settings, node.data, position, state, upstream)


def flatten(tree: Saved) -> list[dict[str, Any]]:
    """The stages from the source on, each with the number of its inputs."""
    return [saved._asdict() | {"inputs": len(saved.inputs)} for saved in tree.walk()]


def unflatten(rows: list[dict[str, Any]]) -> Saved:
    stack: list[Saved] = []
    try:
        for row in rows:
            inputs = [stack.pop() for _ in range(row["inputs"])][::-1]
            stack.append(Saved(**row)._replace(inputs=inputs))
        (tree,) = stack
    except (LookupError, TypeError, ValueError) as error:
        raise CorruptError(f"its stages do not form a pipeline: {error!r}") from error
    return tree


class OtherShardError(MismatchError):
    """The state is another rank's."""


@dataclass
class Findings:
    """What a restore found and let pass."""

    warnings: list[str] = field(default_factory=list)
    altered: bool = False  # The pipeline's length no longer says when this pass ends.
    shifts: int = 0  # How many sources have their old elements at new positions.
    moves: dict[str, str] = field(default_factory=dict)  # Where files were, and where they are.


@dataclass(frozen=True)
class Rules:
    """What may differ at one point of the walk from the last stage to the sources."""

    allow: frozenset[str] = frozenset()
    epoch: int = 0
    findings: Findings = field(default_factory=Findings)
    branch: str = ""
    last: bool = True  # Only passive stages follow.
    reread_by: str = ""  # The stage downstream that will read these elements again, if any.
    all_ranks: Callable[[], list[Saved]] = list  # Gives the ranks' states, as far as it can.

    def above(self, node: Node) -> Rules:
        return replace(self, last=False) if self.last and not node.passive else self

    def within(self, branch: str) -> Rules:
        return replace(self, last=False, branch=f" in {branch}{self.branch}")

    def reread(self, by: str) -> Rules:
        return replace(self, last=False, reread_by=by)

    def name(self, node: Node) -> str:
        return f"{node.label}{self.branch},"

    def check_kind(self, node: Node, saved: Saved) -> None:
        if saved.kind != node.kind:
            before = " > ".join(saved.written())
            now = " > ".join(stage.kind for stage in node.walk() if not stage.transparent)
            raise MismatchError(
                f"{self.name(node)} stands where {saved.kind} was saved: the stages were {before} "
                f"and now are {now}. Put the saved stages back to resume"
            )

    def check_setting(self, node: Node, name: str, before: Any, now: Any) -> None:
        """Judge a setting that differs."""
        text = f"{self.name(node)} was saved with {name}={before!r} and now has {name}={now!r}"
        if node.strict and name != "after_to_device":
            raise MismatchError(f"{text}. Set {name}={before!r} to resume")
        if name == "weights" and node.kind == "mix":
            return self.tolerate("mix", text)
        # A reader's limit is a setting only while it skips, so it comes and goes with on_error.
        lenient = name == "on_error" and (now == "skip" or not self.reread_by)
        lenient |= name == "max_record_bytes" and (before is None or not self.reread_by)
        if lenient or (name in node.resizable and self.last):
            self.findings.altered = True
            return None
        if node.regroup and name in ("index", "rank"):
            raise OtherShardError(
                f"{text}: this is the state of another shard. Give each rank its own state, or "
                "all of them through its.merge_states"
            )
        if node.regroup and name in ("world_size", "count" if node.kind == "shard" else ""):
            raise OtherShardError(
                f"{text}. A new world size needs all ranks' states (its.merge_states). {USE_LANES}"
            )
        if name == "after_to_device":
            raise MismatchError(
                f"{self.name(node)} keeps elements, and a to_device before it was "
                f"{'removed' if before else 'added'}. Undo that to resume"
            )
        raise MismatchError(f"{text}. Set {name}={before!r} to resume")

    def tolerate(self, what: str, text: str, error: type[MismatchError] = MismatchError) -> None:
        """Let a difference in the data or the mix pass with a warning, if that was allowed."""
        if self.reread_by:
            raise error(f"{text}. Put it back to resume: {self.reread_by} has to read it again")
        if what not in self.allow:
            raise error(f'{text}. Put it back to resume, or accept that with allow={{"{what}"}}')
        self.findings.altered = True
        self.findings.warnings.append(text)

    def relocate(self, state: Any) -> Any:
        """Point the paths in a state, which `files` delivered, at the place of the data now."""
        moves = self.findings.moves

        def move(leaf: Any) -> Any:
            moved = isinstance(leaf, str | PathLike) and str(leaf) in moves
            return type(leaf)(moves[str(leaf)]) if moved else leaf

        return trees.map_leaves(move, state) if moves else state


def differences(before: dict[str, Any], now: dict[str, Any]) -> Iterator[tuple[str, Any, Any]]:
    for name in before | now:
        old, new = before.get(name), now.get(name)
        if not _same(old, new):
            yield name, old, new


def _same(old: Any, new: Any) -> bool:
    try:
        if old == new:
            return True
    except (ValueError, RuntimeError):  # Arrays have no one truth value.
        pass
    return codec.fingerprint(old) == codec.fingerprint(new)  # NaN equals itself here.


def regroup(node: Node, ranks: list[Saved], rules: Rules) -> Saved | None:
    """This rank's state, from those of all ranks at another world size, if that is possible."""
    if node.transparent:
        return regroup(node.inputs[0], ranks, rules)
    if any(saved.kind != node.kind for saved in ranks):
        return None
    if node.regroup:
        found: Saved | None = node.regroup(node, ranks, rules)
        return found
    if not node.reshards or any(saved.settings.get("on_error") == "skip" for saved in ranks):
        return None
    upstream = regroup(node.inputs[0], [saved.inputs[0] for saved in ranks], rules)
    furthest = max(ranks, key=lambda saved: saved.position)
    return upstream and furthest._replace(inputs=[upstream])


def one_each(ranks: list[Saved], index: str, count: str) -> list[Saved]:
    """One state for each shard, in order. Ranks that share a shard must agree."""
    by_index: dict[int, Saved] = {}
    for saved in ranks:
        if by_index.setdefault(saved.settings[index], saved).position != saved.position:
            raise MismatchError(f"two ranks with {index}={saved.settings[index]} stood apart")
    counts = {saved.settings[count] for saved in ranks}
    if counts != {len(by_index)}:
        raise MismatchError(
            f"a new world size needs the states of all ranks, but these have {index} "
            f"{sorted(by_index)} of {count} {max(counts)}. Join them all with its.merge_states. "
            + USE_LANES
        )
    return [by_index[i] for i in sorted(by_index)]
