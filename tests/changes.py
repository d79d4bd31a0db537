"""Random runs that are changed part of the way through, and an account of their records.

A run reads files a fixed number of times. However it was changed on the way, each token of a file
that was always there has then to have come that many times. The account knows only that, the rules
of the docs, and what the run delivered.

A pipeline is a flat list of steps. Those between "interleave" and "end" are inside the interleave's
function, and those before "lanes" are inside each lane.
"""

import io
import json
import math
import re
import warnings
from collections import Counter
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import count, islice
from pathlib import Path
from typing import NamedTuple

import numpy as np

import iterstate as its

# "load" is a map that reads a whole file. A run with no "repeat" may have a Loader.
SHAPES = [
    "files shuffle repeat shard interleave end",
    "files repeat shard interleave end",
    "files shuffle shard repeat interleave end",
    "files shard shuffle repeat interleave end",
    "files shard shuffle interleave end repeat",
    "files shuffle shard interleave end",
    "files shuffle repeat interleave end",
    "files shuffle shard load",
    "jsonl repeat",
    "jsonl repeat shard",
    "jsonl shard repeat",
    "jsonl shard",
    "indexed shuffle repeat shard",
    "indexed shuffle shard",
    "tokens shuffle repeat shard",
    "tokens shuffle shard",
]
# "zip" pairs the source with a copy of its files in another folder, which changes alike.
ZIPPED_SHAPES = [
    "files zip shuffle repeat shard interleave end",
    "files zip shard interleave end",
    "jsonl zip repeat",
    "jsonl zip shard",
    "indexed zip repeat",
    "indexed zip shuffle repeat shard",
]
# Here the turns of the shards depend on what is in the files.
LATE_SHARDS = ["files interleave end shard", "files shuffle interleave end repeat shard"]
OPTIONAL = ("map", "random_map", "filter", "batch", "to_device")
ONE_TO_ONE = ("map", "random_map", "to_device", "load", "tap")
HOLDERS = ("buffer", "replay", "pack", "whole")  # "whole" is a pack that does not split.
OTHER = 99  # The number of the file that a mix's second source stands for.


# Records. A token's low bits have a mark for each step that it passed, and the latest draw.

MARKS, DRAWS = 24, 8


class Token(NamedTuple):
    file: int
    record: int
    left: int  # How many tokens of the record follow.

    @classmethod
    def of(cls, value):
        return cls(*(value >> MARKS + DRAWS).to_bytes(3, "big"))

    def value(self):
        return int.from_bytes(bytes(self), "big") << MARKS + DRAWS


def records(file, even=False, longer=False):
    """The contents of a file. Files differ much in length, so that their readers drift apart."""
    count = (2, 7, 3, 2, 5)[file % 5] + longer
    lengths = [2 if even else 1 + (file + i) % 3 for i in range(count)]
    return [[Token(file, i, j).value() for j in range(n)][::-1] for i, n in enumerate(lengths)]


def values(element):
    """The tokens of a record, a batch or a packed row."""
    if isinstance(element, dict):
        element = element["tokens"][element["segment_ids"] > 0]
    return [int(value) for value in element]


def mark(step, element, rng=None):
    if isinstance(element, str):
        return element
    tokens = [value | 1 << step.number for value in values(element)]
    if rng is None:
        return tokens
    return [value ^ int(rng.integers(1 << DRAWS)) << MARKS for value in tokens]


def mark_anew(step, element, rng=None):
    """What `mark` becomes when its code is edited."""
    return mark(step, element if isinstance(element, str) else values(element), rng)


def first_of(pair):
    """Return one of the two elements of a zip, which have to be the same record or file."""
    one, other = (Path(x).name if isinstance(x, str) else Token.of(x[0]) for x in pair)
    assert one == other, f"the zip has paired {one} with {other}"
    return pair[0]


def join(step, elements):
    return [value for element in elements for value in mark(step, element)]


# Pipelines


class Step(NamedTuple):
    kind: str
    number: int = 0  # Its seed and its mark.
    size: int = 0
    rule: int = 0  # A value in a filter's function, which says what is junk.
    is_rewritten: bool = False  # Whether its function has other code.

    def __repr__(self):
        edits = "'" * self.rule + "*" * self.is_rewritten
        return f"{self.kind}{f'#{self.number}' * (self.number > 0)}{edits}({self.size or ''})"


@dataclass(frozen=True)
class Job:
    steps: tuple[Step, ...]
    files: frozenset[int]
    passes: int
    world_size: int
    has_loader: bool
    longer: frozenset[int] = frozenset()  # The files to which a record has been appended.

    @property
    def kinds(self):
        return [step.kind for step in self.steps]

    @property
    def shards(self):
        return self.steps[self.kinds.index("lanes")].size if self.has("lanes") else self.world_size

    def has(self, *kinds, start=0, stop=None):
        return any(step.kind in kinds for step in self.steps[start:stop])

    def before_last(self, *kinds):
        """The kinds of the steps up to the last one of `kinds`."""
        places = [i for i, kind in enumerate(self.kinds) if kind in kinds]
        return self.kinds[: max(places, default=0)]

    def after_last(self, *kinds):
        return self.kinds[len(self.before_last(*kinds)) + 1 :]

    def is_inside_interleave(self, place):
        return self.has("interleave", stop=place) and self.has("end", start=place)

    def has_paths_at(self, place):
        return self.has("interleave", "load", start=place)

    def fits(self, kind, place):
        """Whether the step makes a sound pipeline there, apart from any restore."""
        later = partial(self.has, start=place)
        if kind in ("map", "random_map"):
            return True
        if kind == "cache" and self.is_inside_interleave(place):
            return False
        if later("shuffle", "zip") or (self.has_paths_at(place) and kind != "filter"):
            return False
        if kind == "filter":  # A shard whose whole pass is filtered out would stop repeating.
            shard_repeats = later("repeat") and "shard" in self.before_last("repeat")
            return not shard_repeats or self.has("interleave", stop=place)
        if kind == "batch":
            return not later("whole")
        if kind in ("pack", "whole"):
            too_long = kind == "whole" and self.has("batch", "load", stop=place)
            return not (too_long or self.has("pack", "whole") or self.is_inside_interleave(place))
        if kind == "mix":
            return not (self.has("mix") or later("repeat") or self.is_inside_interleave(place))
        return kind == "buffer" or not self.has(kind)

    def spliced(self, start, stop, *steps):
        return replace(self, steps=(*self.steps[:start], *steps, *self.steps[stop:]))


@dataclass
class Builder:
    """Makes a job's pipelines, and notes what their functions see, even in work read ahead."""

    job: Job
    folder: Path
    workers: int = 0
    keeps_junk: bool = False
    executor: str = "thread"
    dropped: list[Token] = field(default_factory=list)
    dealt: list[int] = field(default_factory=list)  # The shard of each file or record.

    def __post_init__(self):
        self.drops_last_for = self.job.passes if self.job.has("cache") else 1  # So many passes.

    def start(self, rank):
        pipeline = self.chain(None, self.job.steps, rank, rank, self.job.world_size)
        return its.Loader(pipeline) if self.job.has_loader else pipeline.iterate()

    def chain(self, pipeline, steps, rank, shard, shards):
        kinds = [step.kind for step in steps]
        if "lanes" in kinds:
            at, size = kinds.index("lanes"), self.job.world_size
            pipeline = its.lanes(
                lambda lane: self.chain(None, steps[:at], rank, lane, self.job.shards),
                self.job.shards,
                rank=rank,
                world_size=size,
                workers=self.workers,
                executor=self.executor if self.workers else "thread",
            )
            return self.chain(pipeline, steps[at + 1 :], rank, rank, size)
        steps = list(steps)
        while steps:
            step = steps.pop(0)
            if step.kind == "interleave":
                inner = list(iter(partial(steps.pop, 0), Step("end")))
                pipeline = pipeline.interleave(partial(self.open, inner, shard), cycle=step.size)
            elif step.kind == "zip":
                copy = self.apply(None, self.job.steps[0], shard, shards, "copy")
                pipeline = its.zip(pipeline, copy).map(first_of)
            elif step.kind == "mix":
                other = its.from_sequence(records(OTHER))
                other = other if Step("shard") in steps else other.shard(shard, shards)
                pipeline = its.mix({"old": pipeline, "new": other}, seed=step.number)
            else:
                pipeline = self.apply(pipeline, step, shard, shards)
        return pipeline

    def apply(self, p, step, shard, shards, side="data"):
        paths, size, seed = f"{self.folder}/{side}/*", step.size, step.number
        marks = partial(mark_anew if step.is_rewritten else mark, step)
        keeps = partial(self.keeps_anew if step.is_rewritten else self.keeps, step)
        # What a filter drops is noted only where it runs, so no earlier run may have cached that.
        on_disk = size and "filter" not in self.job.before_last("cache")
        return {
            "files": lambda: its.files(paths),
            "jsonl": lambda: its.read_jsonl(paths),
            "indexed": lambda: its.read_jsonl(paths, indexed=True),
            "tokens": lambda: its.read_tokens(paths, length=2),
            "shuffle": lambda: p.shuffle(seed=seed),
            "repeat": lambda: p.repeat(self.job.passes),
            "shard": lambda: p.shard(shard, shards),
            "load": lambda: p.map(partial(self.load, shard)),
            "tap": lambda: p.map(partial(self.tap, shard)),
            "map": lambda: p.map(marks),
            "random_map": lambda: p.random_map(marks, seed=seed),
            "filter": lambda: p.filter(keeps),
            "batch": lambda: p.batch(size, collate=partial(join, step)),
            "to_device": lambda: p.to_device(partial(mark, step)),
            "buffer": lambda: p.shuffle(buffer=size, seed=seed),
            "replay": lambda: p.shuffle(buffer=size, seed=seed, save="replay"),
            "cache": lambda: p.cache(self.folder / "cache", key="x") if on_disk else p.cache(),
            "pack": lambda: p.pack(size),
            "whole": lambda: p.pack(size, split=False, lookahead=4),
        }[step.kind]()

    def tap(self, shard, element):
        self.dealt.append(shard)
        return element

    def open(self, steps, shard, path):
        return self.chain(its.read_jsonl(self.tap(shard, path)), steps, 0, 0, 1)

    def load(self, shard, path):
        return self.read(self.tap(shard, path))

    def read(self, path):
        return [value for line in Path(path).read_text().splitlines() for value in json.loads(line)]

    def keeps_anew(self, step, element):
        return self.keeps(step._replace(rule=step.rule + 1), element)

    def keeps(self, step, element):
        """Junk is one record of each file, never the first, or one file in seven."""
        if isinstance(element, str):
            file = int(Path(element).stem)
            tokens = [Token.of(value) for value in self.read(element)]
            is_junk = file % 7 == 1 + (step.number + step.rule) % 3
        else:
            tokens = list(map(Token.of, values(element)))
            is_junk = all(token.record == 1 + (step.number + step.rule) % 3 for token in tokens)
        self.dropped += tokens * is_junk * self.drops_last_for
        return self.keeps_junk or not is_junk


def write_files(job, folder):
    """Make the folder hold the job's files, and no others. Those that are right stay untouched."""
    for side in ["data", "copy"][: 1 + job.has("zip")]:
        (folder / side).mkdir(exist_ok=True)
        for path in (folder / side).iterdir():
            if int(path.stem) not in job.files:
                path.unlink()
        for file in job.files:
            contents, content = records(file, job.has("tokens"), file in job.longer), io.BytesIO()
            if job.has("tokens"):
                np.save(content, np.ravel(contents))
            else:
                content.write("".join(f"{x}\n" for x in contents).encode())
            path = folder / side / f"{file:02}.{'npy' if job.has('tokens') else 'jsonl'}"
            if not path.exists() or path.read_bytes() != content.getvalue():
                path.write_bytes(content.getvalue())


def elements(item, job):
    """Yield the rest of a run."""
    if not job.has_loader:
        yield from map(values, item)
    while job.has_loader and item.epoch < job.passes:
        yield from map(values, item)


# What the contract accepts. It may accept more, but then the result has to be right too.


def may_edit(job, place, kind):
    """Whether a change to a step of `kind`, before `place`, shifts no shard or shuffle."""
    if job.has("replay", "cache", start=place):
        return False
    between = job.before_last("shard", "shuffle")[place:]
    if kind == "random_map" and (job.has_paths_at(place) or job.has("shuffle", start=place)):
        return False  # It renumbers the draws of the shuffle, or of the open files' stages.
    if job.has("shard", "shuffle", start=place):
        return kind in ONE_TO_ONE and set(between) <= {
            *ONE_TO_ONE,
            "shuffle",
            "repeat",
            "shard",
            "zip",
        }
    return True


def moves_in_step(job):
    """Whether ranks that take equally many steps stand at one place of a global stream."""
    after = job.after_last("shard", "lanes")
    draws_for_batches = "batch" in after and "random_map" in after[after.index("batch") :]
    is_divided = job.has("shard", "lanes")
    return is_divided and set(after) <= {*ONE_TO_ONE, "batch"} and not draws_for_batches


def may_change_files(job, removes, are_together):
    before = set(job.before_last("shard", "shuffle"))
    if job.has("replay", "cache") or before & {"filter", "batch", "mix", "interleave", *HOLDERS}:
        return False
    if removes and job.has("zip"):
        return False
    if removes and job.has("jsonl") and job.has("shard"):
        return are_together and not job.has("lanes")
    return True


def may_append(job, are_together):
    """An indexed file has no place in an order that is under way, once it has another length."""
    is_read_in_order = job.has("files", "jsonl")
    return is_read_in_order and may_change_files(job, job.has("jsonl"), are_together)


# The account


class Account:
    """How often each token has come, and how often it may have come when the run ends."""

    def __init__(self, job):
        self.is_even, self.passes = job.has("tokens"), job.passes
        self.delivered, self.dropped = Counter(), Counter()
        self.bounds = dict.fromkeys(job.files, (job.passes, job.passes))
        self.alike = []  # Sets of files that have to join at one pass.
        self.appended = {}  # For each longer file, the bounds of its last record.

    def tokens(self, *files):
        found = (
            record for file in files for record in records(file, self.is_even and file != OTHER)
        )
        return [Token.of(value) for record in found for value in record]

    def all_bounds(self):
        found = {token: both for file, both in self.bounds.items() for token in self.tokens(file)}
        for file, (least, most) in self.appended.items():
            last = map(Token.of, records(file, self.is_even, longer=True)[-1])
            found |= dict.fromkeys(last, (min(least, self.bounds[file][0]), most))
        return found

    def enter(self, elements, dropped):
        self.delivered.update(Token.of(value) for element in elements for value in element)
        self.dropped.update(dropped)

    def counts(self, files):
        return [self.delivered[token] for token in self.tokens(*files) if not self.dropped[token]]

    def check(self, rest, dropped):
        """Assert that all is accounted for if the run ends with the elements `rest`."""
        delivered = self.delivered + Counter(Token.of(value) for x in rest for value in x)
        dropped = self.dropped + Counter(dropped)
        bounds = self.all_bounds()
        assert delivered.keys() <= bounds.keys()
        for token, (least, most) in bounds.items():
            came = f"{token} came {delivered[token]} times"
            assert delivered[token] + dropped[token] >= least, f"lost: {came}, not {least}"
            assert delivered[token] <= most, f"repeated: {came}, not {most}"
        for files in self.alike:
            counts = {delivered[token] for token in self.tokens(*files) if not dropped[token]}
            assert len(counts) <= 1, f"the files {files} joined at several passes: {counts}"


# The run


@dataclass
class Change:
    job: Job  # As it is afterwards.
    allow: frozenset[str] = frozenset()
    is_accepted: bool = True  # Whether the contract promises that.
    name: str = "nothing"
    step: Step | None = None  # The one step that was added or removed, and its place.
    place: int = 0


class Run:
    """Draws a job with `random`, and takes all its ranks through some changes to its end.

    `what` is a list of the kinds of change to draw from. With `anywhere`, a change need not be one
    that the contract accepts, and one restore may make several. With `wide`, the job may also have
    a zip, a cache, or a shard after its interleave.
    """

    def __init__(
        self, random, folder, what, anywhere=False, executor="thread", note=print, wide=False
    ):
        self.wide = wide
        self.random, self.folder, self.note = random, folder, note
        self.what, self.anywhere, self.executor = what, anywhere, executor
        self.numbers = count(1)
        self.situations = set()  # Those in which a change was accepted.
        self.job = self.draw_job()
        self.account, self.first_files = Account(self.job), self.job.files
        self.are_together = True
        self.holds_single_records = True
        self.reach = 0.0  # No shard has read more than this many passes.
        self.epochs, self.states = [], None

    # Drawing

    def new_step(self, kind):
        sizes = {"batch": (2, 3), "interleave": (1, 2, 3), "lanes": (2, 4, 3), "cache": (0, 1)}
        sizes |= dict.fromkeys(["buffer", "replay"], (2, 1, 5, 9))
        sizes |= dict.fromkeys(["pack", "whole"], (3, 4, 7))
        size = self.random.choice(sizes[kind]) if kind in sizes else 0
        is_numbered = kind in (*OPTIONAL, "buffer", "replay", "shuffle", "mix")
        return Step(kind, next(self.numbers) if is_numbered else 0, size)

    def world_sizes(self, job):
        if job.has("lanes"):
            return [size for size in (2, 1, 3, 4) if job.shards % size == 0]
        return [2, 1, 3] if job.has("shard") else [1]

    def draw_job(self):
        random = self.random
        kinds = random.choice(SHAPES + (ZIPPED_SHAPES + LATE_SHARDS) * self.wide).split()
        if "files" not in kinds and random.choice([True, False]):
            kinds.append("tap")
        if "shard" in kinds and random.choice([True, False]):
            kinds.append("lanes")
        has_loader = "repeat" not in kinds and random.choice([True, True, False])
        passes = random.choice([3, 4]) if has_loader or "repeat" in kinds else 1
        files = frozenset(random.sample(range(1, 40), random.choice([5, 4, 7])))
        job = Job(tuple(map(self.new_step, kinds)), files, passes, 1, has_loader)
        for _ in range(random.choice([2, 0, 1, 3, 4])):
            kind = random.choice(["buffer", "buffer", *OPTIONAL, *HOLDERS])
            places = [i for i in range(len(job.steps), 0, -1) if job.fits(kind, i)]
            if not self.anywhere:
                places = [i for i in places if may_edit(job, i, kind) and kind != "replay"]
            if places:
                place = random.choice(places)
                job = job.spliced(place, place, self.new_step(kind))
        places = [i for i in range(len(job.steps), 0, -1) if job.fits("cache", i)]
        if self.wide and places and random.choice([False, False, False, False, True]):
            place = random.choice(places)
            job = job.spliced(place, place, self.new_step("cache"))
        return replace(job, world_size=random.choice(self.world_sizes(job)))

    def edits(self, job, what):
        """Yield each change of one kind that could be made to the steps."""
        stages = frozenset(["stages"])
        if what in ("add", "mix"):
            step = self.new_step("mix" if what == "mix" else self.random.choice(OPTIONAL))
            allow = stages | {"mix"} if what == "mix" else stages
            for i in range(1, len(job.steps) + 1):
                if job.fits(step.kind, i):
                    is_accepted = may_edit(job, i, step.kind)
                    yield Change(job.spliced(i, i, step), allow, is_accepted, what, step, i)
        for i, step in enumerate(job.steps):
            is_accepted = may_edit(job, i + 1, step.kind) and step.kind != "replay"
            if what == "remove" and step.kind in OPTIONAL:
                yield Change(job.spliced(i, i + 1), stages, is_accepted, what, step, i)
            elif what == "edit" and step.kind in ("map", "random_map", "filter"):
                edited = [step._replace(is_rewritten=not step.is_rewritten)]
                edited += [step._replace(rule=step.rule + 1)] * (step.kind == "filter")
                for new in edited:
                    yield Change(job.spliced(i, i + 1, new), frozenset(), is_accepted, what, new, i)
            elif what == "resize" and step.kind in HOLDERS:
                sizes = [size for size in (3, 6, 12) if size != step.size]
                resized = job.spliced(i, i + 1, step._replace(size=self.random.choice(sizes)))
                yield Change(resized, stages, is_accepted, what, place=i)

    def change_of_files(self, job, what):
        random, gone, new = self.random, [], []
        if what == "append to files":
            chosen = random.sample(sorted(job.files), random.choice([1, 2]))
            after = replace(job, longer=job.longer.union(chosen))
            is_accepted = may_append(job, self.are_together)
            return (
                Change(after, frozenset(["data"]), is_accepted, "files") if after != job else None
            )
        if what == "put back files":
            after = replace(job, files=job.files.union(self.account.bounds) - {OTHER})
            is_accepted = may_change_files(job, False, self.are_together)
            return (
                Change(after, frozenset(["data"]), is_accepted, "files") if after != job else None
            )
        if what != "add files":  # Each shard keeps a file, as one with none would stop repeating.
            spare = min(len(job.files) - max(job.shards, 3), len(job.files & self.first_files) - 1)
            gone = random.sample(sorted(job.files), max(0, min(spare, random.choice([1, 2]))))
        if what != "remove files" or not gone:
            first = random.choice([1, 1, max(job.files)])
            unused = [file for file in range(first, first + 40) if file not in self.account.bounds]
            new = random.sample([file for file in unused if file < OTHER] or [0], 1)
            new += [file for file in unused[: random.choice([0, 1])] if file < OTHER]
        is_accepted = may_change_files(job, gone, self.are_together)
        after = replace(job, files=job.files.difference(gone).union(new))
        return Change(after, frozenset(["data"]), is_accepted, "files")

    def one_change(self, job):
        for what in (self.random.choice(self.what), *self.what):
            if what.endswith("files"):
                options = filter(None, [self.change_of_files(job, what)])
            else:
                options = list(self.edits(job, what))
            if options := [one for one in options if one.is_accepted or self.anywhere]:
                return self.random.choice(options)
        return Change(job)

    def draw_change(self):
        random, change = self.random, self.one_change(self.job)
        if random.choice([False, False, False, True]):
            # Stages and files may change at once. Two edits of the stages may be hard to match.
            other = self.one_change(change.job)
            is_plain = {change.name, other.name} in ({"files", x} for x in ("add", "resize", "mix"))
            if is_plain or self.anywhere:
                is_accepted = is_plain and change.is_accepted and other.is_accepted
                change = Change(other.job, change.allow | other.allow, is_accepted, "several")
        sizes = [size for size in self.world_sizes(self.job) if size != self.job.world_size]
        is_accepted = self.are_together and moves_in_step(self.job) and moves_in_step(change.job)
        if {s.number: s.rule for s in self.job.steps if s.rule} != {
            s.number: s.rule for s in change.job.steps if s.rule
        }:
            sizes = []  # The values in a function are compared only at the same world size.
        if sizes and (is_accepted or self.anywhere) and random.choice([True, False, is_accepted]):
            change.job = replace(change.job, world_size=random.choice(sizes))
            change.is_accepted &= is_accepted
        return change

    # Running

    def builder(self, job):
        workers = self.random.choice([0, 0, 2]) if job.has("lanes") else 0
        if self.executor != "thread" and "to_device" in job.before_last("lanes"):
            workers = 0  # It cannot run in a worker process.
        # What a function sees in another process is not noted, so there no filter drops anything.
        return Builder(job, self.folder, workers, self.executor != "thread", self.executor)

    def start(self, stack, builder, rank, state=None, allow=()):
        """Return one rank's iterator or loader, and the warnings of its restore."""
        item = builder.start(rank)
        stack.callback(item.close)
        with warnings.catch_warnings(record=True) as caught:
            warnings.filterwarnings("always", "restored although")
            if state:
                item.load_state_dict(json.loads(json.dumps(state)), allow=allow)
        return item, " ".join(str(warning.message) for warning in caught)

    def read_to_the_end(self, builder, state, allow):
        """Return the rest of each rank's elements, and each rank's warnings."""
        with ExitStack() as stack:
            ranks = range(builder.job.world_size)
            items, said = zip(
                *(self.start(stack, builder, r, state, allow) for r in ranks), strict=True
            )
            return [list(elements(item, builder.job)) for item in items], said

    def advance(self, state, allow, expected, to_the_end):
        """Take each rank some steps on, through restores with no `allow`, and save it."""
        random, job = self.random, self.job
        longest = max(map(len, expected))
        steps = [longest + 1 if to_the_end else longest * random.choice([2, 1, 4, 0, 3, 6, 9]) // 8]
        steps[0] += random.choice([0, 1, 2])
        steps *= job.world_size
        if not to_the_end and random.choice([False, False, True]):
            steps = [random.choice([n, n + 1, n // 4]) for n in steps]
        builder, stride = self.builder(job), random.choice([7, 3, 1, 12])
        self.note(f"steps {steps} of {list(map(len, expected))}, {builder.workers} workers")
        self.states, places = [], []
        for rank, n in enumerate(steps):
            got = []
            with ExitStack() as stack:
                item, _ = self.start(stack, builder, rank, state, allow)
                for stop in range(0, n, max(stride, n // 12)) if state else ():
                    got += islice(elements(item, job), max(0, stop - len(got)))
                    saved = item.state_dict()
                    item.close()
                    item, said = self.start(stack, builder, rank, saved)
                    assert not said
                got += islice(elements(item, job), n - len(got))
                self.states.append(item.state_dict())
                places.append((item.epoch, item.position) if job.has_loader else (0, n))
            assert got == expected[rank][:n], f"rank {rank} is not exact after a later restore"
            self.account.enter(got, [])
        self.account.enter([], builder.dropped)
        self.note_place(builder, steps, places, expected)

    def note_place(self, builder, steps, places, expected):
        job = self.job
        self.epochs, self.was_hosted = [epoch for epoch, _ in places], builder.workers > 0
        in_step = len(set(places)) == len(set(steps)) == 1 and moves_in_step(job)
        self.are_together &= in_step and steps[0] < min(map(len, expected))
        lumps = {"batch", "pack", "whole", "load"}
        self.holds_single_records &= not lumps & set(job.before_last(*HOLDERS))
        files = job.files & self.first_files
        units = len(files) if job.has("files") else sum(len(records(file)) for file in files)
        counter = ("tap", "interleave", "load")
        is_counted = job.has(*counter) and not {"filter", "mix", *lumps, *HOLDERS} & set(
            job.before_last(*counter)
        )
        is_counted &= not job.has("cache") and "interleave" not in job.before_last("shard")
        if is_counted and self.executor == "thread" and (share := units // job.shards):
            self.reach += max(Counter(builder.dealt).values(), default=0) / share
        else:
            self.reach = math.inf

    def is_refused(self, builder, rank, state, allow):
        """Try a restore on an iterator that is under way. A refusal has to leave it as it was."""
        with ExitStack() as stack, warnings.catch_warnings():
            warnings.filterwarnings("ignore", "restored although")
            item, _ = self.start(stack, builder, rank)
            got = list(islice(elements(item, builder.job), 1))
            before = item.state_dict()
            try:
                item.load_state_dict(state, allow=allow)
            except its.MismatchError:
                assert item.state_dict() == before
                got += islice(elements(item, builder.job), 3)
                fresh, _ = self.start(stack, builder, rank)
                assert got == list(islice(elements(fresh, builder.job), 4))
                return True
            return False

    def go(self):
        self.note(self.job)
        write_files(self.job, self.folder)
        builder = Builder(self.job, self.folder, keeps_junk=self.executor != "thread")
        expected, _ = self.read_to_the_end(builder, None, ())
        self.account.check([x for rank in expected for x in rank], builder.dropped)
        state, allow, accepted = None, (), 0
        for _ in range(self.random.choice([2, 1, 3])):
            self.advance(state, allow, expected, to_the_end=False)
            state, change = its.merge_states(self.states), self.draw_change()
            self.note(change)
            write_files(change.job, self.folder)
            builder = self.builder(change.job)
            ranks = range(change.job.world_size)
            if not change.is_accepted and any(
                self.is_refused(builder, rank, state, change.allow) for rank in ranks
            ):
                self.note("refused")
                self.situations.add("refused")
                change, builder = Change(self.job), self.builder(self.job)
                write_files(self.job, self.folder)
            allow = change.allow
            expected, said = self.read_to_the_end(builder, state, allow)
            self.note(said)
            if change.name != "nothing":
                accepted += 1
                self.note_situations(change, builder, accepted)
                self.check_warnings(change, state, said)
            self.update_account(change.job, [x for rank in expected for x in rank])
            self.account.check([x for rank in expected for x in rank], builder.dropped)
            self.job = change.job
        self.advance(state, allow, expected, to_the_end=True)
        return self.situations

    # Checking

    def update_account(self, job, rest):
        account, passes = self.account, job.passes
        gone, new = self.job.files - job.files, job.files - self.job.files
        new -= account.bounds.keys()  # Those that come back keep the bounds from their removal.
        late = Counter(Token.of(value) for element in rest for value in element)
        # The latest pass at which what is new may join.
        last = 1 + (max(self.epochs) if job.has_loader else int(min(self.reach, passes)))
        for file in job.longer - self.job.longer:
            account.appended[file] = max(0, passes - last), passes - min(self.epochs)
        if new:
            counts = account.counts(self.job.files & self.first_files) or [0]
            first = max(min(counts) - 1, min(self.epochs))  # The earliest such pass.
            # Files that are read in their order may join the pass under way, if it has not gone
            # past them. So may those that are added at the end.
            is_ordered = not job.has("shuffle")
            if not is_ordered and min(new) < max(self.job.files - gone):
                first = max(first, *counts)
            bounds = max(0, passes - last), passes - first
            account.bounds |= dict.fromkeys(new, bounds)
            account.alike += [{file} for file in new] if is_ordered else [set(new)]
            self.situations |= {"new files that have to join"} if bounds[0] else set()
        for file in gone:
            account.bounds[file] = 0, account.bounds[file][1]
            account.alike = [files - {file} for files in account.alike]
        # Only what was held already can still come of a file that is gone.
        held = sum(late[token] for token in account.tokens(*gone) if not token.left)
        if self.holds_single_records and not self.job.has(*HOLDERS):
            assert not held, "records of a removed file still came"
        if job.has("mix") and not self.job.has("mix"):
            account.bounds[OTHER] = (1, 1)
            if job.has_loader:
                account.bounds[OTHER] = passes - max(self.epochs), passes - min(self.epochs)

    def check_warnings(self, change, state, said):
        job, step, place = change.job, change.step, change.place
        after = place + (change.name in ("add", "mix", "resize"))
        # A state has no trace of a function that has no file open, nor of a last `to_device`.
        is_inside = self.job.is_inside_interleave(place)
        is_stored = job.has("buffer", "pack", "whole", start=after)
        is_free = step and step.kind == "to_device" and not is_stored
        if not (is_inside or is_free or change.name == "several"):
            assert all("restored although" in text for text in said), "there was no warning"
            needs_allow = self.is_refused(Builder(job, self.folder), 0, state, ())
            assert needs_allow == bool(change.allow), "no allow was needed"
        if change.name != "add" or job.has_paths_at(place) or job.has("shard", start=place):
            return
        if is_inside and not all(said):
            return
        counted = sum(map(int, re.findall(r"(\d+) elements? held", " ".join(said))))
        if not is_stored:
            assert not counted
            return
        # A filter leaves no mark, so a map takes its place. No other filter may hide a record.
        spy = step._replace(kind="map") if step.kind == "filter" else step
        builder = Builder(job.spliced(place, place + 1, spy), self.folder, keeps_junk=True)
        rest, _ = self.read_to_the_end(builder, state, change.allow)
        unmarked = [v for rank in rest for x in rank for v in x if not v >> step.number & 1]
        missed = list(map(Token.of, unmarked))
        if job.has("mix", start=place):
            missed = [token for token in missed if token.file != OTHER]
            if job.has(*HOLDERS, start=job.kinds.index("mix")):
                return  # What the other source left there is counted too.
        if self.holds_single_records:
            assert counted == sum(not token.left for token in missed), "the warning's count is off"
            self.situations |= {"held elements counted"} if counted else set()
        else:
            assert bool(missed) <= counted <= len(missed), "the warning's count is off"

    def note_situations(self, change, builder, accepted):
        old, new = self.job, change.job
        counts = self.account.counts(old.files & self.first_files) or [0]
        # One record has come for the second time more than another, with no buffer to cause that.
        apart = max(counts) - min(counts) > 1 and not old.has(*HOLDERS) and old.shards > 1
        found = {
            change.name: True,
            "not promised": not change.is_accepted,
            "files added": new.files - old.files,
            "files removed": old.files - new.files,
            "files appended to": new.longer - old.longer,
            "files put back": (new.files - old.files) & self.account.bounds.keys(),
            "a zip": old.has("zip"),
            "a cache": old.has("cache"),
            "inside an interleave": change.step and old.is_inside_interleave(change.place),
            "shards in different passes": apart and not old.has("lanes"),
            "lanes in different passes": apart and old.has("lanes"),
            "hosted lanes": self.was_hosted and builder.workers,
            "a loader": old.has_loader,
            "two in a row": accepted > 1,
            "new world size of shards": old.world_size != new.world_size and not old.has("lanes"),
            "new world size of lanes": old.world_size != new.world_size and old.has("lanes"),
        }
        self.situations |= {name for name, holds in found.items() if holds}
