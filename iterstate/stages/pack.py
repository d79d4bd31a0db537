"""Sequences laid end to end in rows of one length."""

from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np

from .. import args
from ..engine.recipe import Node
from ..engine.stage import Block, Unary
from ..store import frameworks
from .collate import check_pad, common_dtype, exact_array, fill_value

Columns: TypeAlias = dict[Any, Any]  # One-dimensional arrays of one length, by key.

_OURS = ("segment_ids", "positions")


def plan(upstream: Node, length: int, split: bool, pad: Any) -> Node:
    settings = {"length": args.whole("length", length, 1), "split": bool(split)}
    if pad is None:
        raise TypeError("pad must be a number, or a dict of numbers by key, not None")
    return Node("pack", Pack, (upstream,), settings, {"pad": check_pad(pad)}).keeping()


class Pack(Unary):
    def setup(self) -> None:
        self.length, self.split = self.node.settings["length"], self.node.settings["split"]
        self.rest: Columns | None = None  # What did not fit in the last row. It is never changed.
        self.steps = np.arange(self.length, dtype=np.int32)

    def produce(self, n: int) -> Block:
        out: list[Any] = []
        while len(out) < n and (segments := self.gather()):
            out.append(self.call(self.position + len(out), self.row, segments))
        return out

    def gather(self) -> list[Columns]:
        segments: list[Columns] = []
        room = self.length
        while room:
            columns, self.rest = self.rest, None
            if columns is None:
                if not (block := self.upstream.read(1)):
                    break
                columns = self.call(self.upstream.position - 1, _columns, block[0])
            size = _size(columns)
            if size > room and self.split:
                self.rest = {key: column[room:] for key, column in columns.items()}
                columns, size = {key: column[:room] for key, column in columns.items()}, room
            elif size > room and segments:
                self.rest = columns
                break
            elif size > room:
                text = f"a sequence of {size} does not fit in a row of {self.length}"
                advice = "Use split=True, or cut or filter it first"
                raise self.blame(ValueError(f"{text}. {advice}"), self.upstream.position - 1)
            if size:
                segments.append(columns)
                room -= size
        return segments

    def row(self, segments: list[Columns]) -> Columns:
        keys, pad = segments[0].keys(), self.node.options["pad"]
        for other in segments:
            if other.keys() != keys:
                raise ValueError(f"one element has the keys {list(keys)}, another {list(other)}")
        if isinstance(pad, dict) and (unknown := pad.keys() - keys):
            raise ValueError(f"pad has the keys {list(unknown)}, but the element has {list(keys)}")
        sizes = list(map(_size, segments))
        row = {key: _join([segment[key] for segment in segments], key) for key in keys}
        row["segment_ids"] = np.arange(1, len(sizes) + 1, dtype=np.int32).repeat(sizes)
        row["positions"] = np.concatenate([self.steps[:size] for size in sizes])
        if gap := self.length - sum(sizes):
            for key, column in row.items():
                fill = 0 if key in _OURS else pad.get(key, 0) if isinstance(pad, dict) else pad
                padding = np.full(gap, fill_value(fill, column.dtype, (key,)), column.dtype)
                row[key] = np.concatenate([column, padding])
        return row

    def save(self) -> Any:
        return self.rest

    def restore(self, state: Any) -> None:
        self.rest = state


def _join(parts: list[Any], key: Any) -> Any:
    joined = np.concatenate(parts)
    if joined.dtype.kind == "f":
        return np.concatenate(parts, dtype=common_dtype(parts, (key,)), casting="unsafe")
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
    if not columns.keys().isdisjoint(_OURS):
        raise ValueError(f"pack adds the keys {_OURS}, so an element cannot have them")
    return columns


def _column(name: str, value: Any) -> Any:
    if isinstance(value, bytes | bytearray):
        return np.frombuffer(value, np.uint8)
    if isinstance(value, list | tuple):
        column = exact_array(value, ())
    else:
        column = np.asarray(value.cpu() if frameworks.is_tensor(value) else value)
    if column.ndim != 1 or column.dtype.kind not in "biuf":
        found = f"{type(value).__name__} of {column.dtype} and shape {column.shape}"
        raise TypeError(f"{name} must be one-dimensional and hold numbers, but is a {found}")
    return column
