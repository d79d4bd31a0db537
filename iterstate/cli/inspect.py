"""`iterstate ls` and `iterstate verify`. They need none of the user's code."""

import math
from collections.abc import Callable, Iterator
from typing import Any

from ..checkpoint.folder.catalog import Catalog, read_manifest
from ..checkpoint.folder.manifest import Manifest, check_external, decode, read_part
from ..checkpoint.scores.files import Rule, Scores
from ..errors import CorruptError
from ..progress import progress_bar
from ..store.storage import Folder
from .common import Report, Row, open_catalog, size_text, summary


def _rows(catalog: Catalog, describe: Callable[[Manifest], Row]) -> Iterator[Row]:
    """Yield a row for each checkpoint, skipping any that a running job prunes meanwhile."""
    for step in catalog.steps:
        if (data := read_manifest(catalog.store, step)) is not None:
            try:
                yield describe(decode(data, step)) | {"ok": True}
            except CorruptError as error:
                if read_manifest(catalog.store, step) == data:
                    yield {"step": step, "ok": False, "error": str(error)}


def ls(directory: str) -> Report:
    catalog = open_catalog(directory)
    scores = Scores(catalog)
    orders = sorted({rule.best_is for rule in scores.rules}) or ["lowest"]
    best = {order: step for order in orders for step in scores.best(Rule(1, order))}

    def describe(manifest: Manifest) -> Row:
        row = summary(manifest) | {"items": list(manifest.items)}
        if score := scores.latest(manifest.step, manifest.digest):
            row["score"] = score.value if math.isfinite(score.value) else score.text  # For JSON.
            row["best"] = [order for order, step in best.items() if step == manifest.step]
        return row

    rows = list(_rows(catalog, describe))
    scored = any("score" in row for row in rows)
    lines = [f"{'step':>10}  {'saved (UTC)':19}  {'ranks':>5}  {'size':>10}  "]
    lines[0] += f"{'score':>12}  " * scored + "items"
    for row in rows:
        if row["ok"]:
            names = ", ".join(row["items"][:8]) + ", ..." * (len(row["items"]) > 8)
            score = f"{float(row['score']):.6g}" if "score" in row else "-"
            names = f"{score:>12}  " * scored + names
            names += "".join(f"  <- best ({order})" for order in row.get("best", ()))
            details = f"{row['time'][:19].replace('T', ' ')}  {row['world_size']:>5}"
            lines.append(f"{row['step']:>10}  {details}  {size_text(row['bytes']):>10}  {names}")
        else:
            lines.append(f"{row['step']:>10}  damaged: {row['error']}")
    lines = lines if rows else ["no checkpoints"]
    lines += [f"set aside: {folder}" for folder in sorted(catalog.set_aside)]
    data = {"checkpoints": rows, "set_aside": sorted(catalog.set_aside)}
    return Report(all(row["ok"] for row in rows), data, lines)


class _WithProgress:
    """A store that moves a bar on by the bytes that are read from it."""

    def __init__(self, store: Folder, bar: Any) -> None:
        self.store, self.bar = store, bar

    def get(self, *arguments: Any) -> bytes:
        self.bar.update(len(data := self.store.get(*arguments)))
        return data

    def __getattr__(self, name: str) -> Any:
        return getattr(self.store, name)


def verify(directory: str) -> Report:
    catalog = open_catalog(directory)

    def check(manifest: Manifest) -> Row:
        place = f"{catalog.steps.index(manifest.step) + 1} of {len(catalog.steps)}"
        with progress_bar(f"Verifying step {manifest.step} ({place})", manifest.size) as bar:
            store: Any = _WithProgress(catalog.store, bar)
            for part in manifest.parts:
                read_part(store, manifest, part, only=())
            check_external(store, manifest, list(manifest.external))
        return summary(manifest)

    rows = list(_rows(catalog, check))
    lines = [
        f"step {row['step']}: "
        + (f"whole ({size_text(row['bytes'])})" if row["ok"] else f"damaged: {row['error']}")
        for row in rows
    ]
    ok = bool(rows) and all(row["ok"] for row in rows)
    return Report(ok, {"ok": ok, "checkpoints": rows}, lines or ["no checkpoints"])
