"""Writers for the binary formats, which share no code with the readers."""

import bz2
import gzip
import io
import lzma
import struct
import tarfile

import google_crc32c
import zstandard


def tfrecord(records):
    def checksum(data):
        crc = google_crc32c.value(data)
        return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32)

    framed = ((struct.pack("<Q", len(record)), record) for record in records)
    return b"".join(size + checksum(size) + record + checksum(record) for size, record in framed)


def tar(members, style=tarfile.PAX_FORMAT):
    """Members are (name, bytes); None stands for a folder, and a string for a link's target."""
    file = io.BytesIO()
    with tarfile.open(fileobj=file, mode="w", format=style) as archive:
        for name, data in members:
            info = tarfile.TarInfo(name)
            if isinstance(data, bytes):
                info.size = len(data)
                archive.addfile(info, io.BytesIO(data))
            else:
                info.type, info.linkname = (
                    (tarfile.LNKTYPE, data) if data else (tarfile.DIRTYPE, "")
                )
                archive.addfile(info)
    return file.getvalue()


def webdataset(samples, **options):
    members = [(f"{s['__key__']}.{ext}", s[ext]) for s in samples for ext in s if ext != "__key__"]
    return tar(members, **options)


def parquet(rows, **options):
    import pyarrow
    import pyarrow.parquet

    file = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), file, **options)
    return file.getvalue()


def in_two(compress):
    return lambda data: compress(data[: len(data) // 3]) + compress(data[len(data) // 3 :])


def long_window(data):
    parameters = zstandard.ZstdCompressionParameters.from_level(1, window_log=30)
    stream = zstandard.ZstdCompressor(compression_params=parameters).compressobj()
    return b"\x50\x2a\x4d\x18\x01\0\0\0!" + stream.compress(data) + stream.flush()


PACKINGS = [
    bytes,
    in_two(gzip.compress),
    in_two(zstandard.compress),
    long_window,
    lambda d: gzip.compress(d) + bytes(9),
    in_two(bz2.compress),
    in_two(lzma.compress),
]
