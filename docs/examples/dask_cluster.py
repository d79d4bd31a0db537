"""Lanes on a Dask cluster that loses a worker. Run it as: python dask_cluster.py CHECKPOINTS"""

import os
import signal
import sys

import distributed

import iterstate as its


def lane(i):
    documents = its.range(i, 100_000, 8).shuffle(buffer=500).map(lambda n: [n] * (1 + n % 9))
    return documents.pack(64)


def main(directory):
    # On many machines, connect to their scheduler instead: distributed.Client("tcp://host:8786").
    local = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "threads_per_worker": 1}
    with distributed.Client(n_workers=2, **local) as client:
        batches = iter(its.lanes(lane, 8, workers=4, executor=client).batch(16))
        totals = {"tokens": 0}
        with batches, its.Saver(directory, {"data": batches, "totals": totals}) as saver:
            for step, batch in saver.loop(batches, every_steps=100):
                totals["tokens"] += int((batch["segment_ids"] > 0).sum())
                if step == 150:
                    os.kill(min(client.run(os.getpid).values()), signal.SIGKILL)
    print(totals["tokens"], "tokens")


if __name__ == "__main__":
    main(sys.argv[1])
