import multiprocessing

import iterstate as its
from iterstate.checkpoint.folder import manifest

DATA = its.range(10).shuffle()


def saved(folder, steps, **options):
    """A saver whose one item holds the step at which it was saved."""
    box = {}
    saver = its.Saver(folder, {"box": box}, **options)
    saver.restore()
    for box["step"] in steps:
        saver.save(box["step"])
    return saver, box


def history(folder):
    """The events in the newest checkpoint."""
    path = max(folder.glob("*.manifest"))
    return list(manifest.decode(path.read_bytes(), int(path.stem)).history)


def job(folder, source=None, stop_at=None, how=None, **options):
    """Run a loop whose model is the log of all that it did."""
    source, model = source or its.Loader(DATA), {"log": []}
    saver = its.Saver(folder, {"data": source, "model": model}, keep=None)
    if isinstance(source, its.Loader):
        options["on_epoch_end"] = lambda epoch: model["log"].append(f"end {epoch}")
    for step, element in saver.loop(source, **options):
        model["log"].append([step, element])
        if step == stop_at:
            if how is None:
                break
            how()
    return saver, model["log"]


def pipe_group():
    """The class of a group of two forked processes, each of which sets its `rank`."""
    pipes = multiprocessing.Pipe()

    class Group:
        world_size = 2

        def all_gather(self, value):
            pipes[self.rank].send(value)
            return [value, pipes[self.rank].recv()][:: -1 if self.rank else 1]

    return Group
