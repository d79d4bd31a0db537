"""`iterstate show`: list a checkpoint's items and history, and draw each pipeline as a tree."""

from collections.abc import Iterator
from typing import Any

from ..checkpoint.folder.catalog import read_manifest
from ..checkpoint.folder.manifest import decode, read_part
from ..engine import SavedStage
from ..engine.saved import unflatten
from ..errors import CorruptError, quoted
from ..store import codec
from ..store.frames import Entry
from .common import Report, Row, UsageError, jsonable, open_catalog, size_text, summary

_PIPELINES = ("Iterator", "Loader", "Switch", "Ledger")
_POSITION = "epoch {epoch}, position {position}"
_WORDS = {"position": "at", "held": "holds", "pass": "pass", "file": "in"}


def run(directory: str, step: int | None) -> Report:
    catalog = open_catalog(directory)
    if not catalog.steps and step is None:
        return Report(False, None, ["no checkpoints"])
    step = catalog.steps[-1] if step is None else step
    if step not in catalog.steps or (stored := read_manifest(catalog.store, step)) is None:
        raise UsageError(f"{quoted(directory)} has no checkpoint {step}, only {catalog.steps}")
    try:
        manifest = decode(stored, step)
        items = [
            {"name": name, "part": part, "kind": entry.kind} | _describe_item(entry)
            for part in manifest.parts
            for name, entry in read_part(catalog.store, manifest, part).items()
        ]
    except CorruptError as error:
        raise CorruptError(f"checkpoint {step} is damaged: {error}") from error
    for name, location in manifest.items.items():
        if location.startswith("external"):
            files = manifest.external.items()
            size = sum(size for path, (size, _) in files if path.startswith(location + "/"))
            items.append({"name": name, "part": location, "kind": "External", "bytes": size})
    data = summary(manifest) | {"stopped": bool(manifest.stopped), "items": items}
    data["history"] = jsonable(manifest.history)
    return Report(True, data, list(_draw(data)))


def _describe_item(entry: Entry) -> Row:
    row: Row = {"bytes": entry.packed.size}
    if entry.kind not in _PIPELINES:
        return row
    state = codec.unpack(entry.packed, inspect=True)
    kind = entry.kind
    if kind == "Ledger":
        kind, row["open_tickets"], state = state["kind"], len(state["open"]), state["source"]
    if kind != "Switch":
        return row | _describe_pipeline(state)
    pipelines = {name: _describe_pipeline(states[0]) for name, states in state["pipelines"].items()}
    return row | {"active": state["active"], "pipelines": pipelines}


def _describe_pipeline(state: Row) -> Row:
    tree = _describe_stage(unflatten(state["stages"]))
    return {"epoch": state["epoch"], "position": state["position"], "stage": tree}


def _describe_stage(saved: SavedStage, label: Any = None) -> Row:
    shown = jsonable(saved.data | saved.settings)
    settings = {name: value for name, value in shown.items() if not name.startswith("_")}
    row = {"kind": saved.kind, "settings": settings, "position": saved.position}
    row |= saved.role.summary() | {"bytes": codec.pack(saved.state).size}
    labels = saved.role.input_names or [None] * len(saved.inputs)
    inputs = zip(labels, saved.inputs, strict=True)
    row["inputs"] = [_describe_stage(part, label) for label, part in inputs]
    return row if label is None else row | {"name": label}


def _draw(data: Row) -> Iterator[str]:
    ranks = f", {data['world_size']} ranks" if data["world_size"] > 1 else ""
    stored = size_text(data["bytes"])
    stopped = ", stopped by saver.stop()" if data["stopped"] else ""
    yield f"checkpoint {data['step']}, saved {data['time']}{ranks}, {stored} stored{stopped}"
    yield "(sizes below are before compression)"
    for item in data["items"]:
        part = f" [{item['part']}]" if ranks else ""
        head = f"{quoted(item['name'])}{part}: {item['kind']}, {size_text(item['bytes'])}"
        head += f", {item['open_tickets']} open tickets" if "open_tickets" in item else ""
        yield ""
        if "stage" in item:
            yield f"{head}, {_POSITION.format(**item)}"
            yield from _draw_stage(item["stage"], "", "")
        else:
            yield head
        for name, pipeline in item.get("pipelines", {}).items():
            active = " (active)" if name == item["active"] else ""
            yield f"  {quoted(name)}{active}: {_POSITION.format(**pipeline)}"
            yield from _draw_stage(pipeline["stage"], "  ", "  ")
    if data["history"]:
        yield from ("", "history:", *map(_describe_event, data["history"]))


def _describe_event(event: Row) -> str:
    item = "" if event["item"] is None else f", {quoted(event['item'])}"
    similar = f" (and {event['similar']} more like it)" if event.get("similar") else ""
    return f"  after step {event['step']}{item}: {event['text']}{similar}"


def _draw_stage(stage: Row, first: str, rest: str) -> Iterator[str]:
    """Yield the lines of a stage and its inputs. `first` and `rest` are the lines' prefixes."""
    settings = ", ".join(f"{name}={value!r}" for name, value in stage["settings"].items())
    facts = [f"{word} {stage[key]!r}" for key, word in _WORDS.items() if stage.get(key) is not None]
    name = f"{stage['name']!r}: " if "name" in stage else ""
    facts.append(size_text(stage["bytes"]))
    yield f"{first}{name}{stage['kind']}({settings})  {', '.join(facts)}"
    for number, part in enumerate(stage["inputs"], 1):
        branch, below = ("└─ ", "   ") if number == len(stage["inputs"]) else ("├─ ", "│  ")
        yield from _draw_stage(part, rest + branch, rest + below)
