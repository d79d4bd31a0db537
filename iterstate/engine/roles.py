"""What each kind of stage does in a pipeline, and how its saved state is read.

A `Plan` has what depends on a stage's arguments. A `Role` has what holds for its whole kind, and so
is also known of a saved stage, which has a name but no class. Code that reasons about other stages
asks `recipe.role` or `saved.role`. It never tests a kind's name, and never looks into a state.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, TypeAlias

# For each mix, by the keys of the inputs that lead to it: for each source, "elements" and "size".
Counts: TypeAlias = dict[tuple[str, ...], dict[str, dict[str, Any]]]

# The names of the settings, and of the arguments, in which a stage takes its rank's share.
_SHARE_NAMES = ("rank", "world_size"), ("index", "count")

_ROLES: dict[str, list[type["Role"]]] = {}


@dataclass
class Role:
    """A view of one stage. A built-in stage has a subclass in its file, with `kinds=` its names.

    The role of a recipe has only `settings`. That of a saved stage also has `state` and `inputs`.
    """

    settings: Mapping[str, Any]
    state: Any = None
    inputs: Sequence[Any] = ()

    # Where two roles share a kind, the one that names a setting is for the stages that have it.
    setting: ClassVar[str] = ""

    # What it does with elements.
    is_stateless = False  # It holds none, so it meets its input's end only as its reader does.
    keeps_positions = False  # Each output stands for the input at the same position.
    keeps_all = False  # Each input, or each number of a range, comes out in some form.
    transforms = False  # It gives a user's function of each element.
    expands = False  # It gives all that a user's function makes of each element.
    only_drops = False  # Its function chooses which elements pass, and changes none.
    splits = False  # It is one part of a split, and leaves out the others' elements on purpose.
    selects_by_value = False  # A user's function decides how many elements come, or in what order.
    gives_batches: ClassVar[bool | None] = None  # None means that it does if its input does.
    wraps = ""  # What a source's first argument is, if that is its data: "sequence" or "arrays".
    reads_records = False  # It is a source that reads a format of files.
    gives_paths = False  # It is a source of the paths of files.
    may_read_files = False  # It may be given a path, and give what is in that file.
    prefetches = False
    caches = False  # It gives its input's first epoch again and again.

    # What it does with their order.
    shuffles = False
    is_sampler = False  # It picks its input's elements by position: a shard or a full shuffle.
    has_blocks = False  # It is a sampler that picks whole blocks.
    reorders = False  # Data that is added at a source's end may come out before older data.
    cuts = False  # It gives only the start of its input, or only the rest.
    skips_start = False  # It cuts, and gives the rest.
    repeats = False
    resamples = False  # It draws with replacement, so it leaves out and repeats elements by chance.
    takes_global_seed = False

    # What it does with its inputs.
    is_shard = False
    has_lanes = False  # Its inputs are lanes, of which the first can stand for all.
    pairs_inputs = False  # If it has several, it may pair their elements by position.
    concatenates = False
    mixes = False  # It draws from named sources, and `counts` has what each has given.
    opens_pipelines = False  # Its function returns pipelines, which become its later inputs.

    def __init_subclass__(cls, kinds: Sequence[str] = ()) -> None:
        for kind in kinds:
            _ROLES.setdefault(kind, []).append(cls)
            _ROLES[kind].sort(key=lambda role: not role.setting)

    # These need only the settings.

    @property
    def share(self) -> tuple[int, int] | None:
        """The index and the count of the ranks, for a stage that divides its stream among them."""
        names = share_names(self.settings)
        return (self.settings[names[0]], self.settings[names[1]]) if names else None

    @property
    def pass_count(self) -> float:
        """How often it reads its input. A fraction stands for the start of one more pass."""
        return 1

    @property
    def augments(self) -> bool:
        """Whether it runs a user's function with random draws of each element's own."""
        return "global_seed" in self.settings

    @property
    def run_length(self) -> int | None:
        """How many elements in a row are meant for one step of all ranks, if it plans for that."""
        return None

    @property
    def drops_remainder(self) -> bool:
        """Whether it may leave out last elements that make no whole batch, run or round."""
        return bool(self.settings.get("drop_remainder"))

    def check_restart(self, recipe: Any, saved: Any, rules: Any) -> None:
        """Raise for a difference from `saved` that matters even if the pass starts again."""

    @property
    def passes_unparsed(self) -> bool:
        """Whether it hands elements on as they are, and neither looks at them nor keeps them."""
        only_orders = self.mixes or self.opens_pipelines or self.repeats or self.concatenates
        return (only_orders or self.is_shard or self.reads_records) and "size" not in self.settings

    # These read the state.

    def state_for_ranks(self, count: int) -> Any:
        """Return a state that leaves whole steps for `count` ranks, if it has a `run_length`."""
        raise NotImplementedError

    @property
    def pass_number(self) -> int:
        """The pass over its input in which it stands, if it `repeats`."""
        return 0

    def state_at_pass(self, number: int) -> Any:
        """Return the state for the start of a pass, if it `repeats`."""
        raise NotImplementedError

    @property
    def order_length(self) -> int | None:
        """How many elements a full shuffle had put in order."""
        return None

    @property
    def input_names(self) -> list[Any] | None:
        """The name of each saved input, if they may differ from the inputs that were planned."""
        return None

    def has_finished(self, index: int) -> bool:
        """Return whether it has found the end of an input, and gone on with others."""
        return False

    def counts(self) -> list[Any]:
        """Return the counts of mixes that the state holds, as `saved_form` in stats/counts.py."""
        return []

    def counted_inputs(self) -> Sequence[Any]:
        """Return the inputs whose counts are to be added to its own."""
        return self.inputs

    def summary(self) -> dict[str, Any]:
        """Return what `iterstate show` says of the state: its "held", "pass" or "file"."""
        return {}


class _Unknown(Role):
    """The role of a user's stage, which is taken to do whatever is hardest to follow."""

    may_read_files = pairs_inputs = True


def role_of(
    kind: str, settings: Mapping[str, Any], state: Any = None, inputs: Sequence[Any] = ()
) -> Role:
    for role in _ROLES.get(kind, ()):
        if not role.setting or role.setting in settings:
            return role(settings, state, inputs)
    return _Unknown(settings, state, inputs)


def share_names(values: Mapping[str, Any]) -> tuple[str, str] | None:
    return next((names for names in _SHARE_NAMES if all(name in values for name in names)), None)
