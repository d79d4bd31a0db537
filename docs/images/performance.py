"""Draw performance.svg from the first table of ../performance.md: python performance.py."""

import re
from pathlib import Path

import matplotlib.pyplot as plt

HERE = Path(__file__).parent
ROW = re.compile(r"^\| (.+?) \|.*\| ([^|]+) \| ([\d.]+)× \|$", re.MULTILINE)

table = (HERE.parent / "performance.md").read_text().split("\n## ")[1]
rows = [(f"{work} ({other})", float(ratio)) for work, other, ratio in ROW.findall(table)]
labels, ratios = zip(*rows[::-1], strict=True)
colours = ["#1b7837" if x > 1.15 else "#b2182b" if x < 0.85 else "#888888" for x in ratios]

plt.rcParams |= {"svg.hashsalt": "iterstate", "svg.fonttype": "none", "font.size": 9}
figure, axes = plt.subplots(figsize=(8, 0.3 * len(rows) + 1), layout="constrained")
bars = axes.barh(labels, [x - 1 for x in ratios], left=1, color=colours)
axes.bar_label(bars, [f"{x:g}×" for x in ratios], padding=3)
axes.axvline(1, color="black", linewidth=0.8)
axes.set_xscale("log")
axes.set_xlim(0.4, 1.4 * max(ratios))
axes.set_xticks([0.5, 1, 2, 4], ["half as fast", "level", "twice", "4 times"])
axes.minorticks_off()
axes.set_xlabel("The speed of iterstate, against the library in brackets")
axes.spines[["top", "right"]].set_visible(False)
figure.savefig(HERE / "performance.svg", metadata={"Date": None})
