"""Tar files in which neighbouring members with one key are one sample.

The walk is ours, as `tarfile` takes damage for the archive's end. It decodes the unusual headers.
"""

import io
import re
import tarfile
from collections.abc import Iterator, Sequence
from typing import Any

from ...errors import DataError, quoted
from ..files.file import Damage, File
from .reader import Bad, Page, Reader, discard, paged, too_large

_BLOCK = 512
_REMEMBERED_KEYS = 20_000  # For each open file.
_META = re.compile(r"__[^/]*__($|/)")
_ZEROS = bytes(_BLOCK)
_PLAIN = (tarfile.REGTYPE, tarfile.XHDTYPE)
_PREFIXES = (tarfile.GNUTYPE_LONGNAME, tarfile.GNUTYPE_LONGLINK, tarfile.XHDTYPE, tarfile.XGLTYPE)


class WebDataset(Reader):
    kind = "read_webdataset"

    def scan(self, file: File, cursor: Any) -> Iterator[Page]:
        offset, self.ends = cursor or 0, dict[int, int]()
        ends = self.ends if self.builds_index else None
        return paged(self.refuse_splits(_samples(file.stream(offset), offset, self.limit, ends)))

    def refuse_splits(self, samples: Iterator[tuple[int, Any]]) -> Iterator[tuple[int, Any]]:
        """Raise at a key that comes back with other extensions, as its members were apart.

        This is never skipped: the first part has been given out, and a restore forgets the keys.
        """
        seen: dict[str, tuple[str, ...]] = {}
        for offset, sample in samples:
            if type(sample) is dict:
                key = sample["__key__"]
                if key in seen and sample.keys() & seen[key] == {"__key__"}:
                    raise DataError(
                        f"{quoted(self.listing.public_paths[self.index])}, offset {offset}: the "
                        f"members of {quoted(key)} are not next to each other, which would split "
                        "the sample. Pack the file again, as with tar --sort=name"
                    )
                if len(seen) < _REMEMBERED_KEYS:
                    seen[key] = tuple(sample)
            yield offset, sample

    def locate(self, file: File, page: Page, kept: Sequence[int]) -> tuple[list[int], list[bytes]]:
        offsets = [page.places[i] for i in kept]
        return offsets, [file.read(offset, self.ends.pop(offset) - offset) for offset in offsets]

    @staticmethod
    def decode(stored: list[bytes], encoding: str) -> list[Any]:
        return [next(_samples(io.BytesIO(data + _ZEROS), 0, len(data)))[1] for data in stored]


def _samples(
    stream: Any, offset: int, limit: int, ends: dict[int, int] | None = None
) -> Iterator[tuple[int, Any]]:
    """Each sample, with its offset. `ends` gets the offset at which it ends, under that one."""
    key, start, size = None, offset, 0
    sample: dict[str, Any] | None = None  # None once it has been refused.
    for offset, info in _members(stream, offset):  # noqa: B020
        folder, slash, base = info.name.rpartition("/")
        stem, _, extension = base.partition(".")
        extension, padding = extension.lower(), -info.size % _BLOCK
        wanted = stem and extension and not info.isdir() and not _META.match(info.name)
        if wanted and folder + slash + stem != key:
            if sample:
                yield start, sample
            key, start, size = folder + slash + stem, offset, 0
            sample = {"__key__": key}
        if wanted and sample:
            size += info.size
            if fault := _fault(info, extension in sample, size, limit):
                sample = None
                yield start, fault
            else:
                sample[extension] = stream.read(info.size)
                padding -= len(sample[extension])
        if not discard(stream, info.size + padding):
            raise Damage(f"offset {offset}: the file is cut short in {quoted(info.name)}")
        if ends is not None and wanted and sample:
            ends[start] = stream.tell()
    if sample:
        yield start, sample


def _fault(info: tarfile.TarInfo, repeated: bool, size: int, limit: int) -> Bad | None:
    if info.type not in (tarfile.REGTYPE, tarfile.AREGTYPE, tarfile.CONTTYPE):
        return Bad(f"{quoted(info.name)} is a link or a special file, and holds no data")
    if repeated:
        return Bad(f"{quoted(info.name)} is there twice")
    return too_large(limit) if size > limit else None


def _members(stream: Any, offset: int) -> Iterator[tuple[int, tarfile.TarInfo]]:
    """Each header, with its offset. The caller passes the member's data and padding."""
    start, ended, extended = offset, not offset, dict[str, str]()
    while block := stream.read(_BLOCK):
        at, offset = offset, offset + _BLOCK
        if block == _ZEROS[: len(block)] and (len(block) == _BLOCK or (ended and at)):
            start, ended = offset, True  # Another archive may follow.
            continue
        try:
            info = _header(block)
            if info.type not in _PREFIXES:
                info.name = extended.get("path", info.name)
                info.size = int(extended.get("size", info.size))
            if info.size < 0 or (info.type in _PREFIXES and info.size > 1 << 20):
                raise ValueError(f"a size of {info.size}")
            if info.type in _PREFIXES:
                extended |= _extension(info, stream.read(info.size + -info.size % _BLOCK))
        except (tarfile.HeaderError, ValueError) as error:
            why = "is cut short" if len(block) < _BLOCK else f"is damaged, or is no tar ({error})"
            raise Damage(f"offset {at}: the file {why}") from None
        offset, ended = offset + info.size + -info.size % _BLOCK, False
        if info.type not in _PREFIXES:
            yield start, info
            start, extended = offset, {}
    if not ended:
        raise Damage(f"offset {offset}: the file is cut short, as the end of the tar is missing")


def _header(block: bytes) -> tarfile.TarInfo:
    """Decode a header. Of a usual one only three fields are read, which is five times as quick."""
    name, size, kind = block[:100].partition(b"\0")[0], block[124:135], block[156:157]
    checksum = b"%06o" % (sum(block) - sum(block[148:156]) + 8 * ord(" "))
    is_plain = len(block) == _BLOCK and not block[345] and block[135] in b"\0 "
    if not (is_plain and kind in _PLAIN and size.isdigit() and block[148:155] == checksum + b"\0"):
        return tarfile.TarInfo.frombuf(block, "utf-8", "surrogateescape")
    info = tarfile.TarInfo(name.decode(errors="surrogateescape"))
    info.size, info.type = int(size, 8), kind
    return info


def _extension(info: tarfile.TarInfo, data: bytes) -> dict[str, str]:
    """What a GNU long name or a PAX header says of the next member."""
    data, fields = data[: info.size], {}
    if info.type == tarfile.GNUTYPE_LONGNAME:
        return {"path": data.rstrip(b"\0").decode(errors="surrogateescape")}
    while data and info.type == tarfile.XHDTYPE:
        digits = data.partition(b" ")[0]
        if int(digits) <= len(digits):
            raise ValueError("a bad PAX header")
        field, data = data[len(digits) + 1 : int(digits) - 1], data[int(digits) :]
        name, _, value = field.decode(errors="surrogateescape").partition("=")
        fields[name] = value
    if any(name.startswith("GNU.sparse") for name in fields):
        raise ValueError("a sparse member")
    return fields
