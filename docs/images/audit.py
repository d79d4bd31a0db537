"""Print the reports of docs/guides/audit.md, and draw its plots beside this file.

python docs/images/audit.py
"""

import contextlib
import json
import tempfile
from pathlib import Path

from PIL import Image

import iterstate as its
from iterstate.testing import audit


def poor(rank, world_size):
    docs = its.read_jsonl("data/*.jsonl").shuffle(buffer=100, seed=rank)
    return docs.shard(rank, world_size).batch(16)


def good(rank, world_size):
    docs = its.read_jsonl("data/*.jsonl", indexed=True, index_dir="index").shuffle()
    return docs.shard(rank, world_size).batch(16)


def reports():
    """Audit both pipelines, on four files of 5,000 records."""
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        Path("data").mkdir()
        for name in "books", "code", "news", "wiki":
            lines = (json.dumps({"text": f"{name} {i}"}) + "\n" for i in range(5000))
            Path(f"data/{name}.jsonl").write_text("".join(lines))
        return {make.__name__: audit(make, world_size=4) for make in (poor, good)}


if __name__ == "__main__":
    for name, report in reports().items():
        print(report, end="\n\n")
        report.plot(file := Path(__file__).with_name(f"audit-{name}.png"))
        Image.open(file).convert("RGB").quantize(16).save(file, optimize=True)  # To keep it small.
