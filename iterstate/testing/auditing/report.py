"""What `audit` returns."""

import os
import textwrap
from collections.abc import Iterable
from typing import Any

from ...errors import printable, quoted
from . import diagnosis, foresight, plot
from .findings import Findings
from .overlaps import plural
from .shares import Share
from .unknowns import is_comparable, unknowns

_WIDTH = 100


class AuditReport:
    """What a job would train on. Print it, or test `problems`. A figure is None if it is unknown.

    Attributes:
        problems: Sentences that name what is wrong, the likely stage, and the mend.
        unknown: Sentences that say what this audit could not see.
        files: How many files the sources hold, of those that any rank has listed.
        records: How many records the sources hold.
        missed: How many of them an epoch never delivered. For several epochs, the worst.
        repeated: How many it delivered more than once, on purpose or not.
        left_out: For each stage that leaves records out on purpose, how many.
        steps: The steps of each rank, in all epochs together.
        shared: How many records also came out of `against`, in any epoch.
        shares: For each source of a mix, its `share` of what was delivered, and its `weight`.
        order_correlation: Between a record's place in its file and its time in the first epoch.
            It is about 0 for a good shuffle, and 1 for none.
    """

    def __init__(self, findings: Findings) -> None:
        counts, mixes = findings.counts, findings.books.mixes
        whole = [one for one in counts if one.epoch.is_complete] or counts
        groups = (group for one in counts for group in one.groups)
        self.files = len({one.path for group in groups for one in group.sets if one.is_file})
        self.records = _worst(one.records for one in whole)
        self.missed = None if findings.unlisted else _worst(one.missed for one in whole)
        self.repeated = _worst(one.repeated for one in counts)
        labels = dict.fromkeys(label for one in whole for label in one.left_out)
        self.left_out = {x: _worst(one.left_out.get(x, 0) for one in whole) for x in labels}
        self.steps: list[int] = [*map(sum, zip(*(one.epoch.steps for one in counts), strict=True))]
        self.shared: int | None = None
        if findings.shared:
            is_lost = any(epoch.unknown for epoch in [*findings.against, counts[0].epoch])
            is_lost |= bool(findings.unmatched or findings.copy) or findings.is_against_empty
            is_lost |= bool(foresight.overlapping_windows(findings))
            if not all(epoch.is_complete for epoch in [*findings.against, counts[0].epoch]):
                is_lost |= bool(findings.ours.keys() & findings.theirs.keys())
            is_certain = not is_lost and is_comparable(findings)
            self.shared = int(findings.shared[-1].sum()) or (0 if is_certain else None)
        self.shares: dict[str, Share] = {
            mixes.name(place, name): share
            for place, mixed in mixes.items()
            for name, share in mixed.shares(mixes.delivered(place, findings.tag_counts)).items()
        }
        self.order_correlation = findings.points.correlation()
        self.problems, self.unknown = diagnosis.problems(findings), unknowns(findings)
        self._epochs, self._has_against = len(counts), bool(findings.against)
        self._picture = plot.Picture.of(findings)

    def plot(self, file: str | os.PathLike[str]) -> None:
        """Draw the first epoch: place in the data against time, and each source's share over time.

        Args:
            file: Where to write it. Its ending gives the format, such as ".png" or ".svg".

        Raises:
            ImportError: If matplotlib, which the "plot" extra brings, is missing.
        """
        plot.draw(self._picture, self.order_correlation, file)

    def _as_dict(self) -> dict[str, Any]:
        found = {name: value for name, value in vars(self).items() if name[0] != "_"}
        return found | {"shares": {name: share._asdict() for name, share in self.shares.items()}}

    def __repr__(self) -> str:
        least, most = min(self.steps), max(self.steps)
        steps = f"{least:,} to {most:,}" if least < most else f"{least:,} on each rank"
        rows = [("files", _count(self.files))] * bool(self.files)
        rows += [(name, _count(getattr(self, name))) for name in ("records", "missed", "repeated")]
        rows += [("left out", f"{_count(n)} by {label}") for label, n in self.left_out.items()]
        shared = _count(self.shared)
        shared += " (copies of records in other files are not compared)" * (self.shared == 0)
        rows += [("steps", steps)] + [("shared", shared)] * self._has_against
        for name, (share, weight) in self.shares.items():
            found = "unknown" if share is None else f"{share:.1%}"
            rows.append(("share", f"{found} from {quoted(name)}, whose weight is {weight:.1%}"))
        order = "unknown"
        if (correlation := self.order_correlation) is not None:
            order = f"{round(correlation, 2) + 0:.2f} (0 is a good shuffle, and 1 is none)"
        lines = [f"Audit of {plural(self._epochs, 'epoch')} on {plural(len(self.steps), 'rank')}"]
        lines += [f"  {name:<19}{text}" for name, text in [*rows, ("order correlation", order)]]
        if self.unknown:
            lines += ["", "What this audit cannot show:", *_bullets(self.unknown)]
        if self.problems:
            lines += ["", f"{plural(len(self.problems), 'problem')}:", *_bullets(self.problems)]
        else:
            lines += ["", f"No problem was found{' in the rest' * bool(self.unknown)}."]
        return "\n".join(map(printable, lines))


def _worst(figures: Iterable[int | None]) -> int | None:
    found = list(figures)
    return None if None in found else max(figure or 0 for figure in found)


def _count(figure: int | None) -> str:
    return "unknown" if figure is None else f"{figure:,}"


def _bullets(sentences: list[str]) -> list[str]:
    wrapper = textwrap.TextWrapper(
        _WIDTH, "  - ", "    ", break_long_words=False, break_on_hyphens=False
    )
    return [line for sentence in sentences for line in wrapper.wrap(printable(sentence))]
