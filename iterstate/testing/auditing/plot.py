"""The picture of an audit. It uses no pyplot, so the user's figures and backend stay."""

import os
import unicodedata
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from ...engine.stats.counts import OPENED
from ...errors import need, printable
from .findings import Findings
from .order import Floats

_MOST_DOTS, _MOST_NAMES, _MOST_BINS, _LONGEST_NAME = 12_000, 12, 40, 20
_ENOUGH_FOR_A_BIN = 200


class Band(NamedTuple):
    """The records of one source."""

    name: str
    times: Floats
    places: Floats


class Line(NamedTuple):
    """One source of a mix."""

    name: str
    times: Floats
    shares: Floats
    weight: float | None  # It is None under a schedule.


class Picture(NamedTuple):
    bands: list[Band]
    files: list[tuple[str, float, float]]  # The name, the start and the end of each, if few.
    lines: list[Line]
    steps: int
    size: float

    @classmethod
    def of(cls, findings: Findings) -> "Picture":
        counts, points = findings.counts[0], findings.points
        chosen = np.random.default_rng(0).permutation(len(points.sets))[:_MOST_DOTS]
        points, starts = points.where(chosen), np.zeros(len(findings.books.numbering.sets))
        bands, files, size = [], [], 0.0
        for group in counts.counted:
            source, sets = group.places[0], [one for one in group.sets if one.bounds[-1]]
            for one in sorted(sets, key=lambda one: one.name) if source.is_opened else sets:
                starts[one.index], size = size, size + (one.size or one.bounds[-1])
                files.append((one.name if one.is_file else "", starts[one.index], size))
            own = points.where(np.isin(points.sets, group.indices))
            name = "/".join(key for key in source.route if type(key) is str and key != OPENED)
            bands.append(Band(name, own.times, starts[own.sets] + own.numbers + 0.5))
        is_named = 1 < len(files) <= _MOST_NAMES and all(name for name, *_ in files)
        if len({os.path.basename(name) for name, *_ in files}) == len(files):
            files = [(os.path.basename(name), start, stop) for name, start, stop in files]
        steps = max(*counts.epoch.steps, 1)
        return cls(bands, files if is_named else [], _lines(findings, steps), steps, size or 1)


def _lines(findings: Findings, steps: int) -> list[Line]:
    mixes, tags, lines = findings.books.mixes, findings.counts[0].epoch.tags, []
    for place, mixed in mixes.items():
        times = {name: tags.times[tags.ids == mixes.tag(place, name)] for name in mixed.elements}
        bins = np.clip(sum(map(len, times.values())) // _ENOUGH_FOR_A_BIN, 1, _MOST_BINS)
        edges = np.linspace(0, steps, bins + 1)
        amounts = {n: np.histogram(t, edges)[0] * mixed.mean_size(n) for n, t in times.items()}
        total = np.sum([*amounts.values()], axis=0)
        for name, (_, weight) in mixed.shares(mixed.elements).items():
            shares = amounts[name] / np.where(total, total, np.nan)
            fixed = None if "schedule" in place.recipe.settings else weight
            lines.append(Line(mixes.name(place, name), edges, shares, fixed))
    return lines


def draw(picture: Picture, correlation: float | None, file: str | os.PathLike[str]) -> None:
    matplotlib = need("matplotlib", "plot")
    sources = [line.name for line in picture.lines] + [band.name for band in picture.bands]
    names = sources + [name for name, *_ in picture.files]
    families, absent = _fonts(map(printable, names))
    # A dollar sign in a name must not start a formula.
    style = {"text.parse_math": False, "text.usetex": False, "font.family": families}

    def as_text(name: str) -> str:
        return _shortened([ascii(c)[1:-1] if c in absent else printable(c) for c in name])

    with matplotlib.rc_context(style | {"axes.formatter.use_mathtext": False, "font.size": 9}):
        heights = [4, 1.8] if picture.lines else [4]
        figure = need("matplotlib.figure", "plot").Figure(
            (7, sum(heights)), 100, layout="constrained"
        )
        panels = figure.subplots(len(heights), sharex=True, squeeze=False, height_ratios=heights)[
            :, 0
        ]
        colors = {name: f"C{index}" for index, name in enumerate(dict.fromkeys(sources))}
        _draw_order(panels[0], picture, correlation, colors, as_text)
        if picture.lines:
            _draw_shares(panels[1], picture.lines, colors, as_text)
        panels[-1].set(xlabel="step", xlim=(0, picture.steps))
        figure.savefig(file)


def _draw_order(
    axes: Any, picture: Picture, correlation: float | None, colors: dict[str, str], as_text: Any
) -> None:
    dots = sum(len(band.times) for band in picture.bands)
    area = float(np.clip(20_000 / max(dots, 1), 1.5, 25))
    for band in picture.bands:
        axes.scatter(
            band.times, band.places, area, colors[band.name], linewidths=0, rasterized=True
        )
    axes.set(ylabel="place in the data", ylim=(0, picture.size))
    if picture.files:
        middles = [(start + stop) / 2 for _, start, stop in picture.files]
        axes.set_yticks(middles, [as_text(name) for name, *_ in picture.files])
        axes.tick_params(axis="y", length=0)
        for _, start, _ in picture.files[1:]:
            axes.axhline(start, color="0.75", linewidth=0.5)
    else:
        axes.yaxis.set_major_formatter("{x:,.0f}")
    title = "The order is not known"
    if correlation is not None:
        title = f"Order correlation: {round(correlation, 2) + 0:.2f} (0 is a good shuffle, 1 none)"
    axes.figure.suptitle(title, fontweight="bold", fontsize=11)
    hint = "Each dot is a record. A good shuffle fills the box, and a poor one makes lines."
    axes.set_title(hint, fontsize=9, color="0.3")


def _draw_shares(axes: Any, lines: list[Line], colors: dict[str, str], as_text: Any) -> None:
    drawn = []
    for line in lines:
        color = colors[line.name]
        drawn.append(
            axes.stairs(line.shares, line.times, baseline=None, color=color, linewidth=1.5)
        )
        if line.weight is not None:
            axes.axhline(line.weight, color=color, linestyle=":", linewidth=1)
    axes.set(ylabel="share", ylim=(-0.03, 1.03))
    axes.yaxis.set_major_formatter("{x:.0%}")
    hint = " A dotted line is its weight." * any(line.weight is not None for line in lines)
    axes.set_title(f"Each source's share.{hint}", fontsize=9, color="0.3")
    names = [as_text(line.name) for line in lines[:_MOST_NAMES]]
    place = {
        "loc": "outside lower center",
        "ncols": 4 if max(map(len, names)) <= 12 else 3,
        "frameon": False,
    }
    legend = axes.figure.legend(drawn[:_MOST_NAMES], ["-"] * len(names), **place)
    for text, name in zip(legend.get_texts(), names, strict=True):
        text.set_text(name)  # Given at once, a name that starts with an underscore may be left out.


def _shortened(characters: list[str]) -> str:
    """Join a name's characters, of which some are escaped, and leave out its middle if long."""
    widths = [len(c) + (unicodedata.east_asian_width(c[0]) in "WF") for c in characters]
    if sum(widths) <= _LONGEST_NAME:
        return "".join(characters)
    start = np.cumsum(widths).searchsorted(_LONGEST_NAME // 2 - 2, "right")
    end = np.cumsum(widths[::-1]).searchsorted(_LONGEST_NAME // 2 + 1, "right")
    return "".join([*characters[:start], "…", *characters[len(characters) - end :]])


def _fonts(names: Iterable[str]) -> tuple[list[str], set[str]]:
    """Return installed fonts that have the characters of the names, and those that none has."""
    fonts = need("matplotlib.font_manager", "plot")
    families, absent = list[str](), {c for name in names for c in name if not c.isascii()}
    regular = (f for f in fonts.fontManager.ttflist if f.style == "normal" and f.weight == 400)
    others = sorted({font.name for font in regular if not font.name.startswith("Last Resort")})
    for family in ["DejaVu Sans", *others]:
        if families and not absent:
            break
        font = fonts.get_font(fonts.findfont(fonts.FontProperties(family=[family])))
        found = {c for c in absent if font.get_char_index(ord(c))}
        if found or not families:
            families.append(family)
            absent -= found
    return families, absent
