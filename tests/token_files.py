"""Small writers of token files, and the libraries that write them for real."""

import importlib
import importlib.util
import struct
import sys
import types
from itertools import accumulate
from pathlib import Path

import numpy as np

MEGATRON_CODES = dict(
    zip(["u1", "i1", "i2", "i4", "i8", "f8", "f4", "u2"], range(1, 9), strict=True)
)


def documents(count, start=0):
    """Documents of 1 to 7 tokens, each of which is the document's number."""
    return [[n] * (1 + n % 7) for n in range(start, start + count)]


def megatron_index(lengths, bounds, dtype="u2"):
    lengths = np.asarray(lengths, "<i4")
    pointers = (np.cumsum(lengths, dtype="<i8") - lengths) * np.dtype(dtype).itemsize
    counts = struct.pack("<QBQQ", 1, MEGATRON_CODES[dtype], len(lengths), len(bounds))
    arrays = lengths, pointers, np.asarray(bounds, "<i8")
    return b"MMIDIDX\0\0" + counts + b"".join(array.tobytes() for array in arrays)


def megatron(prefix, docs, dtype="u2", sequence=1000):
    """Write a pair, with each document cut into sequences of at most `sequence` tokens."""
    cut = [[len(doc[at : at + sequence]) for at in range(0, len(doc), sequence)] for doc in docs]
    lengths, bounds = [n for doc in cut for n in doc], [0, *accumulate(map(len, cut))]
    Path(f"{prefix}.idx").write_bytes(megatron_index(lengths, bounds, dtype))
    np.array([token for doc in docs for token in doc], dtype).tofile(f"{prefix}.bin")
    return prefix


def datatrove(path, docs, dtype="u2"):
    tokens = np.array([token for doc in docs for token in doc], dtype)
    tokens.tofile(path)
    np.array(list(accumulate(map(len, docs))), "<u8").tofile(f"{path}.index")
    Path(f"{path}.metadata").write_text(f"gpt2|{tokens.itemsize}\n{len(tokens)}\n1.0 kT")
    return path


def llmc(path, tokens, dtype="u2"):
    header = np.zeros(256, "<i4")
    header[:3] = *{"u2": (20240520, 1), "u4": (20240801, 7)}[dtype], len(tokens)
    path.write_bytes(header.tobytes() + np.array(tokens, dtype).tobytes())
    return path


def import_alone(name):
    """Import a module without running its packages' `__init__`, which need a GPU or torchvision."""
    parts = name.split(".")
    for package in (".".join(parts[:count]) for count in range(1, len(parts))):
        if package not in sys.modules:
            if (spec := importlib.util.find_spec(package)) is None:
                raise ModuleNotFoundError(f"{package} is not installed")
            sys.modules[package] = module = types.ModuleType(package)
            module.__path__ = list(spec.submodule_search_locations)
    return importlib.import_module(name)
