"""Anything with `len` and `[]`."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from ... import args
from ...engine import Change, Plan, RestoreRules, Role, draws
from ...engine.blocks import Block, LazyBlock, Positions
from ...engine.recipe import HasRecipe
from ...engine.watch import FOR_SEQUENCES, read_without_draws, seeding, watch_for
from ...store import generators, trees, urls
from .content import content_of
from .sample import SampledSource, by_position, is_container, sample_of, sample_of_first

_CHECKED_ROWS = 32  # So many rows of a list are searched for signed URLs.


class FromSequence(SampledSource):
    @classmethod
    def plan(cls, _: None, seq: Any) -> Plan:
        is_indexable = hasattr(seq, "__len__") and hasattr(seq, "__getitem__")
        if isinstance(seq, HasRecipe) or not is_indexable:
            raise TypeError(
                f"from_sequence needs len() and [], which a {type(seq).__name__} does not have. "
                "For a stream, use its.from_iterable"
            )
        if isinstance(seq, Mapping) and seq and 0 not in seq:
            raise TypeError("from_sequence needs positions, not keys. For columns, use from_arrays")
        data = {"length": len(seq), "_sample": sample_of(seq)}
        return Plan("from_sequence", data=data, arguments=(seq,), length=len(seq), indexed=True)

    def __init__(self, _: None, seq: Any) -> None:
        self.seq, self.rows = seq, by_position(seq)
        self.get_many = getattr(self.rows, "__getitems__", None)
        self.get_one: Callable[[int], Any] | None = None  # It is set if the items are watched.
        if not (is_container(seq) or "global_seed" in self.node.recipe.settings):
            watch = watch_for(self.node.context, seq, "the data set", FOR_SEQUENCES, False)
            if watch.is_ahead:
                self.get_one = watch.around(self.rows.__getitem__)
                self.get_many = self.get_many and watch.around(self.get_many)
        self.is_unread = True
        self.held = _generators_of(seq)
        if type(seq) in (list, tuple):
            urls.note_signed_hosts(seq[:: 1 + len(seq) // _CHECKED_ROWS])

    def note_first(self, item: Any) -> None:
        urls.note_signed_hosts(item)
        self.is_unread = False
        self.held = _generators_of(self.seq)  # A data set may make one when it is first read.

    def watched(self, read: Callable[[Any], Any], where: Any) -> Any:
        return read_without_draws(self.held, read, where, self.node.context.in_background)

    def items_at(self, indices: Iterable[int]) -> Iterator[Any]:
        get = self.get_one or self.rows.__getitem__
        for index in indices:
            try:
                row = self.watched(get, index) if self.held else get(index)
                item = trees.copy(row)
            except Exception as error:
                raise self.node.annotate(error, index)
            if self.is_unread:
                self.note_first(item)
            yield item

    def read_at(self, positions: Positions) -> Block:
        if not self.get_many:
            return list(self.items_at(positions.tolist()))
        indices = positions.tolist()
        items = self.watched(self.get_many, indices) if self.held else self.get_many(indices)
        if isinstance(items, Mapping) or len(items) != len(positions):
            raise TypeError("__getitems__ must return a list with one item for each index")
        if self.is_unread:
            self.note_first(list(items)[:1])
        return trees.copy_each(list(items))

    def read_available(self) -> LazyBlock | None:
        if self.get_many:
            return None
        start = self.node.position
        indices = range(start, min(start + 1024, self.node.recipe.length))
        return LazyBlock(indices, self.items_at, save_after=lambda _: (None,))

    def starts_with(self, data: dict[str, Any]) -> bool:
        return bool(sample_of_first(self.seq, data["length"]) == data.get("_sample", {}))

    def data_fingerprint(self) -> Any:
        return content_of(self.seq)


class SeededSequence(FromSequence):
    """Seeds the global generators for each item, as `range(n).map(..., global_seed=)` would.

    It also seeds those that the data set keeps for itself.
    """

    @classmethod
    def plan(cls, _: None, seq: Any, global_seed: int = 0) -> Plan:
        settings = {"global_seed": args.whole("global_seed", global_seed, None)}
        plan = super().plan(None, seq)._replace(settings=settings, needs_callers_thread=True)
        return plan._replace(random=True, varies_by_epoch=True)

    def __init__(self, _: None, seq: Any) -> None:
        super().__init__(None, seq)
        if self.node.context.in_background:
            raise ValueError(
                "global_seed cannot work on a background thread, which shares the global "
                "generators with the training loop. Load the items in a map with global_seed, "
                'workers and executor="process"'
            )
        self.key = self.node.random_key(self.node.recipe.settings["global_seed"])

    def watched(self, read: Callable[[Any], Any], where: Any) -> Any:
        return read(where)

    def accept_change(self, change: Change, rules: RestoreRules) -> bool:
        if is_added := change.name == "global_seed" and change.saved is None:
            rules.accept_edit(self.node.recipe, change, rekeys=True)
        return is_added

    def read_at(self, positions: Positions) -> Block:
        known = self.held.keys()
        indices, items = positions.tolist(), list[Any]()
        with seeding(self.held) as seed:
            for index, word in zip(indices, draws.words(self.key, indices).tolist(), strict=True):
                seed(word)
                items += self.items_at([index])
        # A generator that the first item has made was not seeded.
        return items if self.held.keys() == known else self.read_at(positions)

    def read_available(self) -> None:
        return None


def _generators_of(seq: Any) -> dict[str, Any]:
    """Return the generators that reading an item may draw from, by their paths."""
    if is_container(seq) or by_position(seq) is not seq:
        return {}
    return generators.held_by(seq)


class _SequenceRole(Role, kinds=["from_sequence"]):
    wraps, takes_global_seed = "sequence", True
