"""`show`: each item of a checkpoint, and each pipeline as a tree with its last stage on top."""

from collections.abc import Iterator
from typing import Any

from ..checkpoint.catalog import read_manifest
from ..checkpoint.manifest import decode, read_part
from ..engine.restore import Saved, unflatten
from ..errors import CorruptError, quoted
from ..store import codec
from ..store.frames import Entry
from .inspect import open_catalog, summary
from .report import Report, UsageError, size_text

_PIPELINES = ("Iterator", "Loader", "Switch")
_PLACE = "epoch {epoch}, position {position}"
_FACTS = {"held": "holds", "pass": "pass", "file": "in"}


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
            {"name": name, "part": part, "kind": entry.kind} | _item(entry)
            for part in manifest.parts
            for name, entry in read_part(catalog.store, manifest, part).items()
        ]
    except CorruptError as error:
        raise CorruptError(f"checkpoint {step} is damaged: {error}") from error
    for name, home in manifest.items.items():
        if home.startswith("external"):
            files = manifest.external.items()
            size = sum(size for path, (size, _) in files if path.startswith(home + "/"))
            items.append({"name": name, "part": home, "kind": "External", "bytes": size})
    data = summary(manifest) | {"items": items}
    return Report(True, data, list(_draw(data)))


def _item(entry: Entry) -> dict[str, Any]:
    row: dict[str, Any] = {"bytes": entry.packed.size}
    if entry.kind not in _PIPELINES:
        return row
    state = codec.unpack(entry.packed, inspect=True)
    if entry.kind != "Switch":
        return row | _pipeline(state)
    pipelines = {name: _pipeline(states[0]) for name, states in state["pipelines"].items()}
    return row | {"active": state["active"], "pipelines": pipelines}


def _pipeline(state: dict[str, Any]) -> dict[str, Any]:
    tree = _stage(unflatten(state["stages"]))
    return {"epoch": state["epoch"], "position": state["position"], "stage": tree}


def _stage(saved: Saved) -> dict[str, Any]:
    shown = saved.data | saved.settings
    settings = {str(name): _plain(value) for name, value in shown.items() if str(name)[:1] != "_"}
    row = {"kind": saved.kind, "settings": settings, "position": saved.position}
    state, labels = saved.state, [None] * len(saved.inputs)
    if saved.kind == "shuffle" and isinstance(state, dict):
        held = state["held"]
        row["held"] = held if isinstance(held, int) else len(held)
    elif saved.kind == "bucket":
        row["held"] = sum(map(len, state["buckets"]))
    elif saved.kind in ("mix", "lanes"):
        labels = state["names"]
    elif saved.kind == "repeat":
        row["pass"] = state
    elif "files" in saved.data and saved.kind != "files":
        row["file"] = state[0][1]
    row["bytes"] = codec.pack(state).size
    inputs = zip(labels, saved.inputs, strict=True)
    row["inputs"] = [
        _stage(part) | ({} if name is None else {"name": name}) for name, part in inputs
    ]
    return row


def _plain(value: Any) -> Any:
    """A setting as JSON can hold it."""
    if isinstance(value, dict):
        return {str(key): _plain(part) for key, part in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    if isinstance(value, codec.Opaque):
        return f"<{value.kind}>"
    finite = isinstance(value, float) and value - value == 0
    return value if finite or value is None or isinstance(value, int | str) else repr(value)


def _draw(data: dict[str, Any]) -> Iterator[str]:
    ranks = f", {data['world_size']} ranks" if data["world_size"] > 1 else ""
    stored = size_text(data["bytes"])
    yield f"checkpoint {data['step']}, saved {data['time']}{ranks}, {stored} stored"
    yield "(sizes below are before compression)"
    for item in data["items"]:
        part = f" [{item['part']}]" if ranks else ""
        head = f"{quoted(item['name'])}{part}: {item['kind']}, {size_text(item['bytes'])}"
        yield ""
        if "stage" in item:
            yield f"{head}, {_PLACE.format(**item)}"
            yield from _tree(item["stage"], "", "")
        else:
            yield head
        for name, pipeline in item.get("pipelines", {}).items():
            active = " (active)" if name == item["active"] else ""
            yield f"  {quoted(name)}{active}: {_PLACE.format(**pipeline)}"
            yield from _tree(pipeline["stage"], "  ", "  ")


def _tree(stage: dict[str, Any], first: str, rest: str) -> Iterator[str]:
    settings = ", ".join(f"{name}={value!r}" for name, value in stage["settings"].items())
    facts = [f"at {stage['position']}"]
    facts += [
        f"{word} {stage[key]!r}" for key, word in _FACTS.items() if stage.get(key) is not None
    ]
    name = f"{stage['name']!r}: " if "name" in stage else ""
    facts.append(size_text(stage["bytes"]))
    yield f"{first}{name}{stage['kind']}({settings})  {', '.join(facts)}"
    for number, part in enumerate(stage["inputs"], 1):
        last = number == len(stage["inputs"])
        yield from _tree(part, rest + ("└─ " if last else "├─ "), rest + ("   " if last else "│  "))
