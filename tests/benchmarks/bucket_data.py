"""The folders of files that the bucket serves. Each is written when it is first needed."""

import io
import json
import os
import shutil
import tarfile
from functools import partial

import numpy as np

from .harness import SCRATCH, in_new_process

IMAGE_BYTES, TEXT_BYTES, LENGTH = 100_000, 3000, 2049
GROUP_ROWS = 1000


def write_tar(path, rng, count):
    with tarfile.open(path, "w", format=tarfile.USTAR_FORMAT) as archive:
        for number in range(count):
            for suffix, content in {"jpg": rng.bytes(IMAGE_BYTES), "txt": b"a label"}.items():
                info = tarfile.TarInfo(f"{path.stem}-{number}.{suffix}")
                info.size = len(content)
                archive.addfile(info, io.BytesIO(content))


def documents(rng, count, size):
    return [{"id": number, "text": rng.bytes(size // 2).hex()} for number in range(count)]


def write_parquet(path, rng, count, size=TEXT_BYTES, group_rows=GROUP_ROWS):
    from pyarrow import Table, parquet

    parquet.write_table(Table.from_pylist(documents(rng, count, size)), path, group_rows)


def write_jsonl(path, rng, count):
    path.write_text("".join(json.dumps(row) + "\n" for row in documents(rng, count, 300)))


def write_tokens(path, rng, count):
    rng.integers(50257, size=(count, LENGTH), dtype="uint16").tofile(path)


# The number of files, the elements in each, and what writes one. A name ends as its files do.
DATA_SETS = {
    "large.tar": (16, 600, write_tar),
    "large.parquet": (24, 8000, write_parquet),
    "large.bin": (16, 16_384, write_tokens),
    "small.jsonl": (10, 200, write_jsonl),
    "small.parquet": (10, 200, partial(write_parquet, size=300, group_rows=100)),
    "small.bin": (10, 64, write_tokens),
}


def elements(name):
    files, count, _ = DATA_SETS[name]
    return files * count


def folder_of(name, fill, *args):
    """A folder that `fill(folder, *args)` has filled. That runs in a process of its own."""
    folder = SCRATCH / "buckets" / name
    if not folder.exists():
        new = folder.with_name(f"{name}.new")
        shutil.rmtree(new, ignore_errors=True)
        new.mkdir(parents=True)
        in_new_process(fill, new, *args)
        new.rename(folder)
    return folder


def write_all(folder, name):
    files, count, write = DATA_SETS[name]
    for number in range(files):
        write(folder / f"{number:02}.{name.split('.')[1]}", np.random.default_rng(number), count)


def link_all(folder, source, copies):
    for path in source.iterdir():
        for copy in range(copies):
            os.link(path, folder / f"{copy:03}-{path.name}")


def data_set(name, copies=1):
    """The folder of a data set, in which each file is there `copies` times, by hard links."""
    source = folder_of(name, write_all, name)
    return source if copies == 1 else folder_of(f"{name}-{copies}", link_all, source, copies)


def pattern(name):
    return f"s3://data/*.{name.split('.')[1]}"
