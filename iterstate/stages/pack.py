"""Sequences laid end to end in rows of one length."""

from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np

from .. import args
from ..engine import Node, Plan, Recipe, Stage
from ..engine.blocks import Block
from ..store import frameworks
from .collate import check_pad, common_dtype, exact_array, fill_value

Columns: TypeAlias = dict[Any, Any]  # One-dimensional arrays of one length, by key.

_ADDED_KEYS = ("segment_ids", "positions")


class Pack(Stage):
    @classmethod
    def plan(cls, upstream: Recipe, length: int, split: bool, pad: Any) -> Plan:
        settings = {"length": args.whole("length", length, 1), "split": bool(split)}
        if pad is None:
            raise TypeError("pad must be a number, or a dict of numbers by key, not None")
        arguments = (*settings.values(), pad := check_pad(pad))
        return Plan("pack", settings, {"pad": pad}, arguments=arguments, keeps_elements=True)

    def __init__(self, upstream: Node, length: int, split: bool, pad: Any) -> None:
        self.upstream, self.length, self.split, self.pad = upstream, length, split, pad
        self.rest: Columns | None = None  # What did not fit in the last row. It is never changed.
        self.steps = np.arange(length, dtype=np.int32)

    def read(self, n: int) -> Block:
        out: list[Any] = []
        while len(out) < n and (segments := self.next_segments()):
            out.append(self.node.call(self.node.position + len(out), self.row, segments))
        return out

    def next_segments(self) -> list[Columns]:
        segments: list[Columns] = []
        free = self.length
        while free:
            columns, self.rest = self.rest, None
            if columns is None:
                if not (block := self.upstream.read(1)):
                    break
                columns = self.node.call(self.upstream.position - 1, _columns, block[0])
            size = _size(columns)
            if size > free and self.split:
                self.rest = {key: column[free:] for key, column in columns.items()}
                columns, size = {key: column[:free] for key, column in columns.items()}, free
            elif size > free and segments:
                self.rest = columns
                break
            elif size > free:
                text = f"a sequence of {size} does not fit in a row of {self.length}"
                error = ValueError(f"{text}. Use split=True, or cut or filter it first")
                raise self.node.annotate(error, self.upstream.position - 1)
            if size:
                segments.append(columns)
                free -= size
        return segments

    def row(self, segments: list[Columns]) -> Columns:
        keys = segments[0].keys()
        pad = self.pad if isinstance(self.pad, dict) else dict.fromkeys(keys, self.pad)
        for other in segments:
            if other.keys() != keys:
                raise ValueError(f"one element has the keys {list(keys)}, another {list(other)}")
        if unknown := pad.keys() - keys:
            raise ValueError(f"pad has the keys {list(unknown)}, but the element has {list(keys)}")
        sizes = list(map(_size, segments))
        row = {key: _join([segment[key] for segment in segments], key) for key in keys}
        row["segment_ids"] = np.arange(1, len(sizes) + 1, dtype=np.int32).repeat(sizes)
        row["positions"] = np.concatenate([self.steps[:size] for size in sizes])
        if gap := self.length - sum(sizes):
            for key, column in row.items():
                fill = fill_value(pad.get(key, 0), column.dtype, (key,))
                row[key] = np.concatenate([column, np.full(gap, fill, column.dtype)])
        return row

    def save(self) -> Any:
        return self.rest

    def restore(self, state: Any) -> None:
        self.rest = state

    def data_fingerprint(self) -> Any:
        return [self.pad]


def _join(parts: list[Any], key: Any) -> Any:
    joined = np.concatenate(parts)
    if joined.dtype.kind == "f":
        return np.concatenate(parts, dtype=common_dtype(parts, (key,)), casting="unsafe")
    return joined


def _size(columns: Columns) -> int:
    return len(next(iter(columns.values())))


def _columns(element: Any) -> Columns:
    if type(element) is np.ndarray or not isinstance(element, Mapping):  # The first test is quick.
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
        array = value.cpu() if frameworks.is_tensor(value) else value
        column = exact_array(value, ()) if isinstance(value, list | tuple) else np.asarray(array)
    if column.ndim != 1 or column.dtype.kind not in "biuf":
        found = f"{type(value).__name__} of {column.dtype} and shape {column.shape}"
        raise TypeError(f"{name} must be one-dimensional and hold numbers, but is a {found}")
    return column
