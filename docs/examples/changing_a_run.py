"""A run on two ranks goes through five changes and a branch, and then counts every record.

python changing_a_run.py FOLDER
iterstate show FOLDER/branch

Each call of `launch` stands for one job on a cluster, with the script as it was on that day.
Each accepted change gives a warning.
"""

import json
import math
import multiprocessing
import sys
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import iterstate as its

ROOT, LANES, PASSES = Path(sys.argv[1]), 4, 3


def write_shards(folder, first, count):
    """Write shards of 10 records, and return the records' ids. Every seventh is junk."""
    (ROOT / folder).mkdir(parents=True)
    for start in range(first, first + 10 * count, 10):
        lines = [json.dumps({"id": n, "junk": n % 7 == 0}) for n in range(start, start + 10)]
        (ROOT / folder / f"{start}.jsonl").write_text("\n".join(lines))
    return set(range(first, first + 10 * count))


def make_rows(rank, length, clean=False, code=False):
    def read(pattern, lane):
        paths = its.files(f"{ROOT}/{pattern}").shuffle().repeat(PASSES).shard(lane, LANES)
        return paths.interleave(its.read_jsonl, cycle=2)

    def make_lane(lane):
        records = read("web/*/*.jsonl", lane)
        if clean:
            records = records.filter(lambda record: not record["junk"])
        if code:
            records = its.mix({"web": records, "code": read("code/*.jsonl", lane)})
        return records.map(lambda record: [record["id"]] * 3).pack(length)  # 3 tokens a record.

    return its.lanes(make_lane, LANES, rank=rank, world_size=2)


def train(rank, pipe, until, allow, settings):
    """One rank's script. It returns the tokens that it has trained on."""

    def all_gather(value):  # With torch.distributed, use iterstate.integrations.torch.Group().
        pipe.send(value)
        return [pipe.recv(), value] if rank else [value, pipe.recv()]

    group = SimpleNamespace(rank=rank, world_size=2, all_gather=all_gather)
    rows = iter(make_rows(rank, **settings))
    if until:
        saver = its.Saver(ROOT / "run", {"rows": rows}, group=group)
        seen = [row for _, row in saver.loop(rows, until=until, allow=allow)]
    else:
        saver = its.Saver(ROOT / "branch", {"rows": rows}, group=group)
        saver.restore() or saver.restore(30, source=ROOT / "run")
        seen = [row for _, row in saver.loop(rows, until=35)] + list(rows)  # And all the rest.
    return [int(token) for row in seen for token in row["tokens"] if token]


def launch(until=None, allow=(), **settings):
    with ProcessPoolExecutor(2) as pool:
        pipes = multiprocessing.Pipe()
        ranks = [pool.submit(train, r, pipes[r], until, allow, settings) for r in range(2)]
        return Counter(token for rank in ranks for token in rank.result())


def begun(tokens, ids):
    """How often each record has been begun. One that a row has cut in two is still finished."""
    return {n: math.ceil(tokens[n] / 3) for n in ids}


if __name__ == "__main__":
    january = write_shards("web/january", 1000, 12)
    tokens = launch(5, length=8)
    tokens += launch(10, {"stages"}, length=16)  # A longer pack.

    junk = begun(tokens, range(0, 3000, 7))  # A new filter.
    tokens += launch(15, {"stages"}, length=16, clean=True)

    (ROOT / "web/january/1050.jsonl").unlink()  # A deleted shard.
    deleted = begun(tokens, range(1050, 1060))
    tokens += launch(20, {"data"}, length=16, clean=True)

    february = write_shards("web/february", 2000, 4)  # A new folder. It joins in the last pass.
    tokens += launch(25, {"data"}, length=16, clean=True)

    code = write_shards("code", 3000, 8)  # A second source.
    tokens += launch(30, {"stages", "mix"}, length=16, clean=True, code=True)

    tokens += launch(length=16, clean=True, code=True)  # A branch, which reads to the end.

    expected = dict.fromkeys(january | code, PASSES) | dict.fromkeys(february, 1) | deleted | junk
    assert tokens == Counter({n: 3 * count for n, count in expected.items()})
    print(f"all {len(january | february | code)} records came as often as they should")
