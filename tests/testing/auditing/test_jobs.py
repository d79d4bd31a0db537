"""On random jobs of several ranks and epochs, the report equals that of a plain count.

Each record holds its own id. The oracle iterates the pipelines and counts those ids, so it shares
no code with the audit.
"""

import re
from collections import Counter
from itertools import islice
from typing import NamedTuple

import numpy as np
import pytest
from hypothesis import event, given, settings
from hypothesis import strategies as st

import iterstate as its
from iterstate.testing import audit

FILES, PIECES, WEIGHTS = 9, 4, {"a": 0.75, "b": 0.25}
# The ids of each source, by file.
IDS = {
    name: [list(range(start + 20 * i, start + 20 * i + 3 + 5 * i % 7)) for i in range(FILES)]
    for name, start in [("a", 1000), ("b", 2000)]
}
IN_MEMORY = {name: [one for file in files for one in file] for name, files in IDS.items()}

# Which files each of `n` ranks or lanes lists.
SLICES = {
    "strides": lambda i, n: range(i, FILES, n),
    "overlapping slices": lambda i, n: range(i * FILES // n, min(FILES, (i + 1) * FILES // n + 1)),
    "slices with a gap": lambda i, n: range(i * (FILES // n), (i + 1) * (FILES // n)),
}
# How each of them shards its data.
SHARDS = {
    "shard": lambda data, i, n: data.shard(i, n),
    "shuffle, then shard": lambda data, i, n: shuffled(data).shard(i, n),
    "no shard": lambda data, i, n: data,
    "the same index": lambda data, i, n: data.shard(i // 2, n),
    "too many shards": lambda data, i, n: data.shard(i, n + 1),
    "own seeds": lambda data, i, n: shuffled(data, seed=i).shard(i, n),
    "two shards": lambda data, i, n: data.shard(i, n).shard(i, n),
}
RIGHT = "shard", "shuffle, then shard", "strides"


class Source(NamedTuple):
    reader: str
    division: str  # A key of SLICES or SHARDS.
    shards_paths: bool  # Whether an interleave has the shard before it.


class Job(NamedTuple):
    world_size: int
    lanes: int  # Of each rank, or 0.
    epochs: int
    steps: int | None
    sources: list[Source]  # Two are mixed.
    late_division: str | None  # If given, the shard is the last stage before the batch.
    stages: list[str]
    batch: int
    against: tuple[str, int, bool] | None  # The reader, the first file, and whether it varies.


sources = st.builds(
    Source,
    st.sampled_from(["streamed", "indexed", "interleave", "memory"]),
    st.sampled_from([*RIGHT, *SHARDS, *SLICES]),
    st.booleans(),
)
jobs = st.builds(
    Job,
    st.integers(2, 3),
    st.sampled_from([0, 0, 1, 2]),
    st.integers(1, 3),
    st.sampled_from([None, None, None, 7, 60]),
    st.lists(sources, min_size=1, max_size=2),
    st.none() | st.sampled_from(list(SHARDS)),
    st.lists(st.sampled_from(["filter", "shuffle", "repeat", "pack"]), unique=True),
    st.integers(0, 4),
    st.none() | st.tuples(st.sampled_from(["streamed", "same"]), st.integers(0, 8), st.booleans()),
)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ids")
    for name, files in IDS.items():
        for number, ids in enumerate(files):
            (folder / f"{name}{number}.jsonl").write_text("".join(f"{one}\n" for one in ids))
    return folder


def shuffled(data, seed=0):
    return data.shuffle(seed=seed) if data._recipe.indexed else data.shuffle(buffer=8, seed=seed)


def read(folder, name, reader, files, divide=lambda data: data, shards_paths=False):
    paths = [folder / f"{name}{number}.jsonl" for number in files]
    if reader == "memory":
        return divide(its.from_sequence(IN_MEMORY[name]))
    if reader != "interleave":
        options = {"indexed": True, "index_dir": folder / "index"} if reader == "indexed" else {}
        return divide(its.read_jsonl(paths, **options))
    if shards_paths:
        return divide(its.files(paths)).interleave(its.read_jsonl, cycle=2)
    return divide(its.files(paths).interleave(its.read_jsonl, cycle=2))


def division_of(job, source):
    if job.late_division:
        return "no shard"
    return "shard" if source.reader == "memory" and source.division in SLICES else source.division


def files_of(job, source, i, n):
    return SLICES.get(division_of(job, source), lambda *_: range(FILES))(i, n)


def tokens(record):
    return [record * PIECES + piece for piece in range(1 + record % PIECES)]


def pieces_in(element):
    """Return `record * PIECES` for each record that begins here, plus 1 for one that goes on."""
    if isinstance(element, dict):
        starts = element["tokens"][(element["positions"] == 0) & (element["segment_ids"] > 0)]
        return (starts - starts % PIECES + (starts % PIECES > 0)).tolist()
    return (np.ravel(element) * PIECES).tolist()


def maker(job, folder, rejected):
    """Return the job's function. Its filters add what they leave out to `rejected`."""

    def accepts(element):
        pieces = pieces_in(element)
        if not (is_kept := bool(pieces[0] // PIECES % 5)):
            rejected.update(piece // PIECES for piece in pieces)
        return is_kept

    def stream(i, n):
        inputs = {}
        for name, source in zip(IDS, job.sources, strict=False):
            shard = SHARDS.get(division_of(job, source), SHARDS["no shard"])
            how = files_of(job, source, i, n), lambda data, shard=shard: shard(data, i, n)
            inputs[name] = read(folder, name, source.reader, *how, source.shards_paths)
        data = its.mix(inputs, weights=WEIGHTS) if "b" in inputs else inputs["a"]
        for stage in job.stages:
            data = {
                "filter": lambda data: data.filter(accepts),
                "shuffle": shuffled,
                "repeat": lambda data: data.repeat(2),
                "pack": lambda data: data.map(tokens).pack(6),
            }[stage](data)
        return SHARDS[job.late_division or "no shard"](data, i, n)

    def make(rank, world_size):
        count = job.lanes * job.world_size
        if count:
            data = its.lanes(lambda i: stream(i, count), count, rank=rank, world_size=world_size)
        else:
            data = stream(rank, world_size)
        return data.batch(job.batch) if job.batch else data

    return make


def validation(job, folder):
    reader, first, varies = job.against
    reader = job.sources[0].reader if reader == "same" else reader
    data = read(folder, "a", reader, range(first, FILES))
    return lambda *share: (shuffled(data).take(6) if varies else data).shard(*share)


def run(job, make, rejected):
    """Return each rank's steps, and for each epoch its pieces, its rejects and whether it ended."""
    pipelines = [make(rank, job.world_size) for rank in range(job.world_size)]
    steps, epochs = [0] * job.world_size, []
    while len(epochs) < job.epochs and job.steps not in steps:
        pieces, has_ended = Counter(), True
        rejected.clear()
        for rank, pipeline in enumerate(pipelines):
            with pipeline.iterate(len(epochs)) as elements:
                for element in islice(elements, job.steps and job.steps - steps[rank]):
                    pieces.update(pieces_in(element))
                    steps[rank] += 1
                has_ended &= next(elements, None) is None
        epochs.append((pieces, set(rejected), has_ended))
    return steps, epochs


def times(pieces):
    """A record that is cut into pieces has come as often as the first of those that came."""
    return {piece // PIECES: pieces[piece] for piece in sorted(pieces, reverse=True)}


def check(job, folder):
    rejected = set()
    make, against = maker(job, folder, rejected), job.against and validation(job, folder)
    options = {"world_size": job.world_size, "epochs": job.epochs, "steps": job.steps}
    report = audit(make, **options, against=against)
    steps, epochs = run(job, make, rejected)
    counts = [times(pieces) for pieces, *_ in epochs]

    assert report.steps == steps
    assert report.repeated == max(sum(n > 1 for n in count.values()) for count in counts)

    workers, held = job.world_size * (job.lanes or 1), set()
    for name, source in zip(IDS, job.sources, strict=False):
        for i in range(workers):
            held.update(*(IDS[name][file] for file in files_of(job, source, i, workers)))
    missed = [len(held - {*times(p)} - left_out) for p, left_out, has_ended in epochs if has_ended]
    divisions = {job.late_division or division_of(job, source) for source in job.sources}
    has_gap = "slices with a gap" in divisions and FILES % workers and not job.lanes
    assert any("No rank lists" in problem for problem in report.problems) == bool(has_gap)
    # The records of a file that nobody has read to its end cannot be counted.
    may_be_unread = not missed or any(
        source.reader == "interleave" and source.shards_paths and source.division not in RIGHT
        for source in job.sources
    )
    assert report.records == len(held) or (report.records is None and may_be_unread)
    is_unknown = report.records is None or has_gap or not missed
    assert report.missed == (None if is_unknown else max(missed))
    event(f"missed: {report.missed and 'some'}")
    event(f"repeated: {report.repeated and 'some'}")

    is_alarmed = re.search(
        "came more|never came|harm|divided al|nobody takes", str(report.problems)
    )
    if divisions <= set(RIGHT):
        assert not is_alarmed, report
    elif any(missed) or (report.repeated and "repeat" not in job.stages):
        assert is_alarmed, report

    if against:
        held_out = {one for pieces, *_ in run(job, against, set())[1] for one in times(pieces)}
        # A record in memory is not the one in a file, although it has the same id here.
        if job.sources[0].reader == "memory" and job.against[0] != "same":
            assert report.shared is None
        else:
            shared = len(held_out & set().union(*counts))
            has_memory = any(source.reader == "memory" for source in job.sources)
            assert report.shared == shared or (report.shared is None and has_memory and not shared)
        event(f"shared: {report.shared and 'some'}")

    assert len(report.shares) == 2 * (len(job.sources) == 2)
    begun = Counter()  # A record counts for its source's share where its first piece comes.
    for piece, count in (item for pieces, *_ in epochs for item in pieces.items()):
        begun["a" if piece // PIECES < 2000 else "b"] += count * (piece % PIECES == 0)
    for name, share in report.shares.items():
        expected = begun[name] / begun.total() if begun.total() else None
        assert share == pytest.approx((expected, WEIGHTS[name]))


@pytest.mark.slow
@settings(max_examples=settings.default.max_examples // 3)
@given(job=jobs)
def test_the_report_of_a_random_job_equals_a_plain_count(folder, job):
    check(job, folder)
