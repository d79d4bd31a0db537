"""Eight threads finish prompts out of order, the job is killed 100 times, and none is lost.

python async_rollouts.py FOLDER [KILLS]
"""

import multiprocessing
import random
import sys
import threading
import time
from collections import Counter

import iterstate as its

PROMPTS_PER_KILL = 250  # About twice what a job finishes between two kills, on average.


def job(folder, count, ready, is_last):
    prompts = its.Ledger(iter(its.range(count).shuffle().map(lambda i: f"prompt {i}")))
    results, reopened = [], []
    saver = its.Saver(folder, {"prompts": prompts, "results": results, "reopened": reopened})
    saver.restore()
    reopened += prompts.pending
    # A checkpoint must have a ticket's result exactly if it has that ticket settled.
    settling = threading.Lock()

    def roll_out():
        for ticket, prompt in prompts:
            time.sleep(random.uniform(0, 0.01))  # Your model generates here.
            if random.random() < 0.1:
                prompts.retry(ticket)
                continue
            with settling:
                prompts.done(ticket)
                results.append(prompt)

    threads = [threading.Thread(target=roll_out) for _ in range(8)]
    for thread in threads:
        thread.start()
    ready.release()
    while True:
        finished = not any(thread.is_alive() for thread in threads)
        saver.wait()
        with settling:  # It is held only while the items are copied.
            saver.save(saver.step + 1, wait=False)
        if finished and is_last:
            return saver.close()


def main(folder, kills=100):
    count, kills = PROMPTS_PER_KILL * int(kills), int(kills)
    context, killed = multiprocessing.get_context("fork"), 0
    for run in range(kills + 1):
        ready = context.Semaphore(0)
        process = context.Process(target=job, args=(folder, count, ready, run == kills))
        process.start()
        if run < kills:
            ready.acquire(timeout=60)
            time.sleep(random.uniform(0, 0.2))
            process.kill()
        process.join()
        killed += process.exitcode < 0

    saved = {"results": [], "reopened": []}
    its.Saver(folder, saved).restore(only=list(saved))
    assert Counter(saved["results"]) == Counter(f"prompt {i}" for i in range(count))
    print(f"After {killed} kills, each of {count} prompts was settled once.")
    print(f"{len(saved['reopened'])} open tickets were restored.")


if __name__ == "__main__":
    main(*sys.argv[1:])
