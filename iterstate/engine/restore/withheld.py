"""Getting back the secrets of URLs, which `saved.withhold` has kept out of a state.

A stage that holds such a URL is stored with its public form, and with a mark that says which leaf
that is. The restore takes the URL as the pipeline gives it then, and so with a fresh signature.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Mapping
from itertools import count
from typing import Any

from ...errors import MismatchError, quoted
from ...store import trees, urls
from ..context import RunningStage
from ..saved import Mark

_BLOCK = 256


class Withheld(str):
    """The public form of a URL in a state that is being loaded, until `RestoreRules.relocate`."""

    mark: Mark
    search: _Search
    found: Any = None

    def with_secret(self, moves: Mapping[str, str]) -> Any:
        """Return the URL with its secret. The stage's upstream must have been loaded."""
        self.search.run(moves)
        if self.found is not None:
            return self.found
        if self.mark.is_listed:  # Its file has moved, or was removed.
            return moves.get(self, str(self))
        raise MismatchError(
            f"{self.search.node.recipe.label}, holds {quoted(self[:200])}, which was saved without "
            "its signature or storage_options, and which its upstream does not give any more. Put "
            "that URL back to resume, signed anew if need be"
        )


def with_marks(state: Any, marks: Iterable[list[Any]], node: RunningStage) -> Any:
    """Return a saved state of `node` with a `Withheld` for each marked leaf."""
    by_number, numbers, search = {mark[0]: Mark(*mark) for mark in marks}, count(), _Search(node)

    def replace(leaf: Any) -> Any:
        if mark := by_number.get(next(numbers)):
            urls.add_signed_hosts(mark.signed_hosts)  # A save may come before any file is opened.
            leaf = Withheld(leaf)
            leaf.mark, leaf.search = mark, search
            search.wanted.setdefault(str(leaf), []).append(leaf)
        return leaf

    return trees.map_leaves(replace, state)


class _Search:
    """Finds all the URLs of one stage. It prefers one with the very secret that was withheld."""

    def __init__(self, node: RunningStage) -> None:
        self.node, self.wanted = node, dict[str, list[Withheld]]()
        self.is_ambiguous = False  # Whether different URLs with one public form have been seen.

    def run(self, moves: Mapping[str, str]) -> None:
        if not self.wanted:
            return
        upstream = [one for node in self.node.inputs for one in node.walk()]
        for listed in {id(r): r for node in upstream if (r := node.recipe.plan.redacted)}.values():
            for url, public in listed.items():
                self.offer(url, public)
        # A source that listed a URL may be one that this very stage is about to open for it.
        wanted = (one for some in self.wanted.values() for one in some)
        missing = [x for x in wanted if not (x.mark.is_listed and (x.found or x in moves))]
        self.is_ambiguous = False
        for node in upstream:  # The sources come first, as they are the cheapest to read again.
            if any(one.found is None for one in missing):
                self.look_in(node, missing)
        self.wanted = {}

    def look_in(self, node: RunningStage, missing: list[Withheld]) -> None:
        """Search the elements that a stage has given in this pass, by reading a copy of it."""
        with contextlib.closing(node.inline_copy()) as copy:
            while block := copy.read(min(_BLOCK, node.position - copy.position)):
                for _, leaf in trees.leaves(block):
                    if isinstance(leaf, urls.UrlWithOptions) or urls.is_signed(leaf):
                        self.offer(leaf, urls.public_form(leaf))
                if not self.is_ambiguous and all(one.found is not None for one in missing):
                    return

    def offer(self, url: Any, public: str) -> None:
        for one in self.wanted.get(public, ()):
            check = urls.check_of(url)
            self.is_ambiguous |= one.found is not None and check != urls.check_of(one.found)
            if one.found is None or check == one.mark.check:
                one.found = url
