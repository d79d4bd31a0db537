"""Sequences laid end to end in rows of one length."""

import itertools
import logging
from bisect import bisect_left, bisect_right, insort
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeAlias

import numpy as np

from .. import args
from ..engine import Change, Edit, Node, Plan, Recipe, RestoreRules, Role, SavedStage
from ..engine.stage import GeneratorStage
from ..errors import MismatchError
from ..store import frameworks
from . import collate, locating

log = logging.getLogger("iterstate")

Columns: TypeAlias = dict[Any, Any]  # One-dimensional arrays of one length, by key.

_ADDED_KEYS = ("segment_ids", "positions")


class Pack(GeneratorStage):
    """Fills rows in the order of the sequences."""

    def __init__(self, upstream: Node, length: int, split: bool, pad: Any, too_long: str) -> None:
        self.upstream, self.length, self.split, self.pad = upstream, length, split, pad
        self.too_long = too_long
        self.rest: Columns | None = None  # What did not fit in the last row. It is never changed.
        self.dtype: Any = None  # That of the last element that was a plain array.
        self.steps = np.arange(length + 1, dtype=np.int32)

    def generate(self) -> Iterator[Any]:
        elements = self.upstream.read_each()
        for position in itertools.count(self.node.position):
            segments, sizes = self.next_segments(elements)
            if not segments:
                return
            yield self.node.call(position, self.row, segments, sizes)

    def sequence_of(self, element: Any) -> tuple[Columns, int]:
        """Return the columns of the element that was read last, and their size. 0 skips it."""
        if type(element) is np.ndarray and element.ndim == 1 and element.dtype.kind in "biuf":
            columns, size, self.dtype = {"tokens": element}, len(element), element.dtype
        else:
            columns = self.node.call(self.upstream.position - 1, _columns, element)
            size = _size(columns)
        if size > self.length and not self.split and self.too_long != "raise":
            return self.shorten(columns, size, is_new=True)
        return columns, size

    def has_place(self, element: Any) -> bool:
        """Return whether any of an element goes into a row."""
        size = _size(_columns(element))
        return size > 0 and (size <= self.length or self.too_long != "skip")

    def shorten(self, columns: Columns, size: int, is_new: bool = False) -> tuple[Columns, int]:
        """Do as `too_long` says with a sequence, just read if `is_new`. Size 0 skips it."""
        if self.too_long == "truncate":
            return {key: part[: self.length].copy() for key, part in columns.items()}, self.length
        position, label = self.upstream.position - 1, self.node.recipe.label
        text = f"a sequence of {size} does not fit in a row of {self.length}"
        if self.too_long == "raise":
            error = ValueError(f'{text}. Use split=True, or too_long="truncate" or "skip"')
            raise self.node.annotate(error, position)
        self.node.meter.row.skipped += 1
        upstream = self.upstream
        where = locating.describe(upstream.context, (upstream.snapshot(), -1)) if is_new else ""
        log.warning("%s, skipped the element at position %d%s: %s", label, position, where, text)
        return {}, 0

    def next_segments(self, elements: Iterator[Any]) -> tuple[list[Any], list[int]]:
        """Return the parts of the next row, each as columns or as its tokens alone."""
        segments, sizes, free = list[Any](), list[int](), self.length
        rest, self.rest, array, dtype = self.rest, None, np.ndarray, self.dtype
        for x in itertools.chain([rest], elements) if rest else elements:
            # The usual element is an array like an earlier one, which leaves room for more.
            if type(x) is array and x.dtype is dtype and x.ndim == 1 and 0 < len(x) < free:
                size = len(x)
            else:
                x, size = (rest, _size(rest)) if rest and x is rest else self.sequence_of(x)
                if size > free and self.split:
                    self.rest = {key: column[free:] for key, column in x.items()}
                    x, size = {key: column[:free] for key, column in x.items()}, free
                elif size > free and segments:
                    self.rest = x
                    break
                elif size > free:
                    x, size = self.shorten(x, size)
                if not size:
                    continue
                x = x.get("tokens", x) if len(x) == 1 else x
            segments.append(x)
            sizes.append(size)
            if not (free := free - size):
                break
        return segments, sizes

    def row(self, segments: list[Any], sizes: list[int]) -> Columns:
        parts, pad, steps = _by_key(segments), self.pad, self.steps
        keys = parts.keys()
        if isinstance(pad, dict) and (unknown := pad.keys() - keys):
            raise ValueError(f"pad has the keys {list(unknown)}, but the element has {list(keys)}")
        row = {key: _join(arrays, key) for key, arrays in parts.items()}
        counts = np.array(sizes)
        starts = np.array([0, *itertools.accumulate(sizes[:-1])], np.int32).repeat(counts)
        row["segment_ids"] = steps[1 : len(sizes) + 1].repeat(counts)
        row["positions"] = steps[: len(starts)] - starts
        if gap := self.length - len(starts):
            for key, column in row.items():
                fill = collate.pad_of(pad, key, 0) if key in keys else 0
                fill = collate.pad_for_dtypes(fill, [column.dtype])
                fill = collate.fill_value(fill, column.dtype, (key,))
                row[key] = np.concatenate([column, np.full(gap, fill, column.dtype)])
        return row

    def save(self) -> Any:
        return self.rest

    def restore(self, state: Any) -> None:
        self.rest = state

    @classmethod
    def plan(
        cls, _: Recipe, length: int, split: bool, pad: Any, lookahead: int | None, too_long: str
    ) -> Plan:
        length, split = args.whole("length", length, 1), bool(split)
        if pad is None:
            raise TypeError("pad must be a number, or a dict of numbers by key, not None")
        arguments = (length, split, pad := collate.check_pad(pad), too_long)
        # Settings that have their default are left out, as states and disk caches may lack them.
        more: dict[str, Any] = {}
        if lookahead is not None:
            more["lookahead"] = args.whole("lookahead", lookahead, 1)
        if args.choice("too_long", too_long, "raise", "truncate", "skip") != "raise":
            more["too_long"] = too_long
        if more and split:
            raise ValueError(f"{next(iter(more))} is for whole sequences, so it needs split=False")
        settings = {"length": length, "split": split} | more
        plan = Plan("pack", settings, {"pad": pad}, arguments=arguments, keeps_elements=True)
        return plan._replace(stage=BestFitPack if lookahead else Pack)

    def held(self) -> list[Columns]:
        return [self.rest] if self.rest else []

    def count_held(self, edit: Edit) -> int:
        return len(self.held())

    def accept_edit(self, edit: Edit, saved: SavedStage, rules: RestoreRules) -> None:
        edit.reshapes = False  # The rows have one length, whatever they are made of.

    def restore_from(self, saved: SavedStage, rules: RestoreRules) -> None:
        super().restore_from(saved, rules)
        longest = max(map(_size, self.held()), default=0)
        is_shorter = self.length < saved.settings["length"]
        if is_shorter and longest > self.length and not self.split and self.too_long == "raise":
            raise MismatchError(
                f"{rules.name(self.node.recipe)} holds a sequence of {longest}, which does not fit "
                f"its new length of {self.length}. Put that back to resume, or set "
                'too_long="truncate" or "skip"'
            )

    def accept_change(self, change: Change, rules: RestoreRules) -> bool:
        """Besides the length, `too_long` may change, for a run that stopped at a long sequence."""
        if change.name == "length":
            recipe, held = self.node.recipe, "will keep the old length"
            rules.accept_edit(recipe, change, shifts=True, reshapes=True, effect_on_held=held)
            return True
        # Under "raise" that sequence ends the row before it, and under "skip" it does not.
        alters_a_row = change.present == "skip" and type(self) is Pack
        is_shared = bool(rules.reread_by) or self.node.context.aligned
        return change[:2] == ("too_long", None) and not (alters_a_row and is_shared)

    def data_fingerprint(self) -> Any:
        return collate.pad_fingerprint(self.pad)


class BestFitPack(Pack):
    """Fills rows from a window of the next sequences.

    Each row begins with the oldest one, so none waits for more rows than the window has places.
    """

    def __init__(self, upstream: Node, *settings: Any) -> None:
        super().__init__(upstream, *settings)
        self.lookahead, self.window = self.node.recipe.settings["lookahead"], Window()
        # Filling gaps as small as this would use up the short sequences that larger gaps need.
        self.slack = self.length // 256

    def next_segments(self, elements: Iterator[Any]) -> tuple[list[Any], list[int]]:
        segments: list[Columns] = []
        sizes, free, window = [], self.length, self.window
        while free:
            self.fill_window(elements)
            size = window.best_size(free, self.slack) if segments else window.oldest_size()
            if not size:
                break
            segments.append(window.take(size))
            sizes.append(size)
            free -= size
        return segments, sizes

    def fill_window(self, elements: Iterator[Any]) -> None:
        window = self.window
        for element in elements if len(window.held) < self.lookahead else ():
            columns, size = self.sequence_of(element)
            if size > self.length:
                columns, size = self.shorten(columns, size)
            if size:
                window.add(size, columns)
            if len(window.held) == self.lookahead:
                break

    def save(self) -> Any:
        return self.window.snapshot()

    def restore(self, state: Any) -> None:
        for columns in state["held"]:
            size = _size(columns)
            if size > self.length and self.too_long != "raise":  # The rows have become shorter.
                columns, size = self.shorten(columns, size)
            if size:
                self.window.add(size, columns)

    def held(self) -> list[Columns]:
        return [columns for _, columns in self.window.held.values()]


class Window:
    """Waiting sequences, found by age or by size. The choices depend only on what it holds.

    For snapshots it also lists what has arrived and what has been taken. Those lists are only
    appended to, or replaced, so a snapshot is the lists and their lengths.
    """

    def __init__(self) -> None:
        self.held: OrderedDict[int, tuple[int, Any]] = OrderedDict()  # With sizes, by number.
        self.numbers: dict[int, deque[int]] = {}  # For each size, the oldest first.
        self.sizes: list[int] = []  # The keys of `numbers`, ascending.
        self.added = 0
        self.arrived: list[tuple[int, Any]] = []
        self.taken: list[int] = []

    def add(self, size: int, sequence: Any) -> None:
        self.added = number = self.added + 1
        self.held[number] = size, sequence
        self.arrived.append((number, sequence))
        if size not in self.numbers:
            self.numbers[size] = deque()
            insort(self.sizes, size)
        self.numbers[size].append(number)

    def take(self, size: int) -> Any:
        """Remove and return the oldest sequence of this size."""
        number = self.numbers[size].popleft()
        if not self.numbers[size]:
            del self.numbers[size], self.sizes[bisect_left(self.sizes, size)]
        _, sequence = self.held.pop(number)
        self.taken.append(number)
        if len(self.taken) > len(self.held):  # This bounds the memory, at a constant mean cost.
            self.arrived, self.taken = [(n, kept) for n, (_, kept) in self.held.items()], []
        return sequence

    def oldest_size(self) -> int:
        """Return the size of the sequence that has waited longest, or 0 if there is none."""
        return next(iter(self.held.values()))[0] if self.held else 0

    def best_size(self, free: int, slack: int) -> int:
        """Return the size to put into `free` places next, or 0 if none fits.

        It is the largest that fits. But if that leaves more than `slack` places, and two sequences
        together leave none, it is the larger of those two.
        """
        sizes, numbers = self.sizes, self.numbers
        if not (fitting := bisect_right(sizes, free)):
            return 0
        if free - (largest := sizes[fitting - 1]) <= slack:
            return largest
        for index in reversed(range(bisect_left(sizes, free / 2), fitting)):
            size = sizes[index]
            if free - size in numbers and (2 * size != free or len(numbers[size]) > 1):
                return size
        return largest

    def snapshot(self) -> Callable[[], Any]:
        """Return a function that gives the present sequences, the oldest first."""
        arrived, taken = self.arrived, self.taken
        arrived_count, taken_count = len(arrived), len(taken)

        def state() -> Any:
            gone = set(taken[:taken_count])
            return {"held": [kept for n, kept in arrived[:arrived_count] if n not in gone]}

        return state


class _PackRole(Role, kinds=["pack"]):
    keeps_all, gives_batches = True, False


def _by_key(segments: list[Any]) -> dict[Any, list[Any]]:
    if dict not in map(type, segments):
        return {"tokens": segments}
    segments = [one if type(one) is dict else {"tokens": one} for one in segments]
    keys = segments[0].keys()
    for other in segments:
        if other.keys() != keys:
            raise ValueError(f"one element has the keys {list(keys)}, another {list(other)}")
    return {key: [segment[key] for segment in segments] for key in keys}


def _join(parts: list[Any], key: Any) -> Any:
    joined = np.concatenate(parts)
    if joined.dtype.kind == "f":
        return np.concatenate(parts, dtype=collate.common_dtype(parts, (key,)), casting="unsafe")
    return joined


def _size(columns: Columns) -> int:
    return len(next(iter(columns.values())))


def _columns(element: Any) -> Columns:
    if not isinstance(element, Mapping):
        return {"tokens": _column("a sequence", element)}
    columns = {key: _column(f"element[{key!r}]", value) for key, value in element.items()}
    lengths = {key: len(column) for key, column in columns.items()}
    if len(set(lengths.values())) != 1:
        raise ValueError(f"the sequences of one element must have one length, not {lengths}")
    if not columns.keys().isdisjoint(_ADDED_KEYS):
        raise ValueError(f"pack adds the keys {_ADDED_KEYS}, so an element cannot have them")
    return columns


def _column(name: str, value: Any) -> Any:
    if isinstance(value, (bytes, bytearray)):
        return np.frombuffer(value, np.uint8)
    if type(column := value) is not np.ndarray:
        value_on_cpu = value.cpu() if frameworks.is_tensor(value) else value
        is_list = isinstance(value, list | tuple)
        column = collate.exact_array(value, ()) if is_list else np.asarray(value_on_cpu)
    if column.ndim != 1 or column.dtype.kind not in "biuf":
        found = f"{type(value).__name__} of {column.dtype} and shape {column.shape}"
        raise TypeError(f"{name} must be one-dimensional and hold numbers, but is a {found}")
    return column
