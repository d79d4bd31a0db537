"""A checkpoint's manifest, and the reading and writing of the files that it lists.

A part is the data that one rank writes: `rank-N` for its own items and, on rank 0, `replicated` for
the items that are the same on all ranks. `extras-N` has what is saved beside the items. A
large part is split into numbered files.
"""

import contextlib
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import xxhash

from ...errors import CorruptError, quoted
from ...store import codec, frames, ranges
from ...store.frames import Entry
from ...store.storage import Folder
from .. import old_formats

FOLDER = re.compile(r"(\d{12,})-[0-9a-f]{12}")
PER_RANK, REPLICATED = "rank", "replicated"
_EXTRAS = re.compile(r"extras-[0-9]+")
_FILE_BYTES = 64 << 20  # This fits in one request, so S3 never keeps a partial upload.

Event: TypeAlias = dict[str, Any]  # records/history.py describes it.
_EVENT_TYPES = dict[str, Any](number=int, step=int, kind=str, item=str | None, text=str)


class Manifest(NamedTuple):
    step: int
    folder: str
    time: float
    world_size: int
    items: dict[str, str]  # Where each is: "rank", "replicated", or an external folder.
    parts: dict[str, Any]  # For each part, the sizes of its files and its last checksum.
    external: dict[str, Any]  # For each file that another library wrote, its size and checksum.
    ending: int | None  # The epoch whose on_epoch_end had not run yet. Field names are stored.
    stopped: bool  # Whether `Saver.stop` had been called.
    history: Sequence[Event]
    tables: Mapping[str, bytes]  # The table of frames of each large part of several items.
    journal: Mapping[str, Any]  # records/journal.py describes it.

    @property
    def item_parts(self) -> dict[str, Any]:
        return {name: part for name, part in self.parts.items() if not _EXTRAS.fullmatch(name)}

    @property
    def digest(self) -> str:
        """Identifies the items' contents. It is the same for two saves of the same state."""
        contents = sorted(self.item_parts.items()), sorted(self.external.items())
        return xxhash.xxh3_64_hexdigest(codec.pack(contents).head)

    @property
    def size(self) -> int:
        parts = sum(sum(sizes) for sizes, _ in self.parts.values())
        return parts + sum(size for size, _ in self.external.values())

    def files_of(self, item: str) -> list[str]:
        """Return the files that an item wrote itself, relative to the checkpoint's folder."""
        return [path for path in self.external if path.partition("/")[0] == self.items[item]]

    def encode(self) -> bytes:
        return frames.dumps("manifest", self._asdict())


def decode(data: bytes, step: int) -> Manifest:
    """Parse the manifest of `step`, and check that it names no file outside its own folder."""
    if not data:
        raise CorruptError("its manifest is empty, or is a link to nothing")
    try:
        manifest = Manifest(**old_formats.MANIFEST_DEFAULTS | frames.loads(data))
        match = FOLDER.fullmatch(manifest.folder)
        if not match or step != manifest.step or step != int(match[1]):
            raise CorruptError(f"it belongs to step {manifest.step}, in {quoted(manifest.folder)}")
        ranks = map(rank_part, range(min(manifest.world_size, len(manifest.parts) + 1)))
        locations = set(manifest.items.values()) - {PER_RANK, REPLICATED}
        paths = [name.split("/") for name in manifest.external]
        replicated = {REPLICATED} & set(manifest.items.values())
        if (
            manifest.world_size < 1
            or manifest.item_parts.keys() != {*ranks, *replicated}
            or not all(re.fullmatch(r"external-\d+", location) for location in locations)
            or not all(path[0] in locations and not {"", ".", ".."} & set(path) for path in paths)
            or manifest.size < 0
        ):
            raise CorruptError("it names files that are not a checkpoint's")
        if not all(isinstance(table, bytes) for table in manifest.tables.values()):
            raise CorruptError("its tables of frames are not bytes")
        for event in manifest.history:
            if not all(isinstance(event.get(key, ...), t) for key, t in _EVENT_TYPES.items()):
                raise CorruptError("its history is not a list of events")
    except (TypeError, ValueError, AttributeError, CorruptError) as error:
        raise CorruptError(f"its manifest is bad: {error}") from error
    return manifest


def new_folder_name(step: int) -> str:
    """Return a name for a checkpoint's data folder, with a random suffix."""
    return f"{step:012}-{os.urandom(6).hex()}"


def rank_part(rank: int) -> str:
    return f"rank-{rank}"


def extras_part(rank: int) -> str:
    return f"extras-{rank}"


def write_part(store: Folder, folder: str, part: str, entries: dict[str, Entry]) -> list[Any]:
    """Write a part, and return its file sizes, its last checksum and any table of its frames."""
    sizes, pieces, size, checksum = list[int](), list[Any](), 0, b""
    table = bytearray()
    for frame in frames.write(entries):
        table += ranges.table_row(frame)
        if size >= _FILE_BYTES:
            store.put(f"{folder}/{part}.{len(sizes)}", pieces)
            sizes, pieces, size = [*sizes, size], [], 0
        pieces += frame
        size, checksum = size + sum(map(len, frame)), frame.checksum
    store.put(f"{folder}/{part}.{len(sizes)}", pieces)
    needs_table = len(entries) > 1 and sum(sizes, size) > frames.SMALL_BYTES
    return [[*sizes, size], checksum, bytes(table) if needs_table else None]


def read_part(
    store: Folder, manifest: Manifest, part: str, only: Iterable[str] | None = None
) -> dict[str, Entry]:
    """Read and verify a whole part. If `only` is given, keep the contents of just those items."""
    sizes, checksum = manifest.parts[part]

    def files() -> Iterator[bytes]:
        for number, size in enumerate(sizes):
            data = store.get(f"{manifest.folder}/{part}.{number}")
            if len(data) != size:
                raise CorruptError(f"file {number} has {len(data)} of its {size} bytes")
            if number == len(sizes) - 1 and not data.endswith(checksum):
                raise CorruptError("its checksum is not the one in the manifest")
            yield data

    with _naming_part(manifest, part):
        return frames.read(files(), sum(sizes), only)


def read_items(
    store: Folder, manifest: Manifest, part: str, only: Iterable[str]
) -> dict[str, Entry]:
    """Like `read_part`, but fetch and verify only the frames that hold these items."""
    (sizes, checksum), only = manifest.parts[part], set(only)
    location = REPLICATED if part == REPLICATED else PER_RANK
    held = {name for name, where in manifest.items.items() if where == location}
    if held <= only or sum(sizes) <= frames.SMALL_BYTES:
        return read_part(store, manifest, part, only)
    files = {f"{manifest.folder}/{part}.{number}": size for number, size in enumerate(sizes)}
    with _naming_part(manifest, part):
        table = manifest.tables.get(part) or ranges.scan(store, files)
        if not table.endswith(checksum):
            raise CorruptError("its checksum is not the one in the manifest")
        return ranges.read(store, files, table, only)


@contextlib.contextmanager
def _naming_part(manifest: Manifest, part: str) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        raise CorruptError(f"a file of the part {manifest.folder}/{part} is missing") from None
    except CorruptError as error:
        raise CorruptError(f"in the part {manifest.folder}/{part}, {error}") from error


def file_checksum(store: Folder, name: str, size: int) -> bytes:
    running = xxhash.xxh3_64()
    for start in range(0, size, _FILE_BYTES):
        running.update(store.get(name, start, min(_FILE_BYTES, size - start)))
    return running.digest()


def check_external(store: Folder, manifest: Manifest, names: list[str]) -> None:
    """Raise CorruptError unless these files, which items wrote themselves, match the manifest."""
    sizes = store.sizes(manifest.folder) if names else {}
    for name in names:
        (size, checksum), path = manifest.external[name], f"{manifest.folder}/{name}"
        try:
            intact = sizes.get(path) == size and file_checksum(store, path, size) == checksum
        except FileNotFoundError:
            intact = False
        if not intact:
            raise CorruptError(f"the file {quoted(path)} is missing or fails its checksum")
