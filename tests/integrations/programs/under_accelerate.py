"""A job that compares prepared loaders with torch's, and resumes them from every step."""

import sys

import accelerate
import pytest
import torch
from torch.utils import data

from iterstate.integrations.torch import DataLoader, Group, replace_torchdata


class Stream(data.IterableDataset):
    def __iter__(self):
        return (row + torch.rand(()) for row in range(11))


class Drawing(data.Sampler):
    def __len__(self):
        return 11

    def __iter__(self):
        return (torch.randint(11, ()).item() for _ in range(11))


CASES = {
    "sampler": (lambda: {"sampler": data.RandomSampler(range(11))}, {}),
    "seedable": (
        lambda: {"sampler": data.RandomSampler(range(11))},
        {"use_seedable_sampler": True, "data_seed": 3},
    ),
    "drawing": (lambda: {"sampler": Drawing()}, {"use_stateful_dataloader": True}),
    "split": (lambda: {"sampler": Drawing(), "num_workers": 1}, {"split_batches": True}),
    "dispatched stream": (lambda: {"dataset": Stream()}, {}),
    "dispatched sampler": (lambda: {"sampler": range(11)}, {"dispatch_batches": True}),
    "sharded stream": (lambda: {"dataset": Stream()}, {"dispatch_batches": False}),
    "in order": (dict, {}),
    "shuffled": (lambda: {"shuffle": True}, {}),
    "seeded": (lambda: {"shuffle": True, "seed": 0}, {}),
    "torch's, made stateful": (lambda: {"shuffle": True}, {"use_stateful_dataloader": True}),
    "group": (lambda: {"dataset": range(12), "shuffle": True, "group": Group()}, {}),
}


def train(kind, name, folder=None, resume=None, habits=False):
    """Return what each step of two epochs saw. With a folder, save at every step."""
    options, config = CASES[name]
    config = config if kind is DataLoader else config | {"use_stateful_dataloader": False}
    accelerator = accelerate.Accelerator(
        cpu=True,
        gradient_accumulation_steps=2,
        dataloader_config=accelerate.DataLoaderConfiguration(**config),
    )
    kind = data.DataLoader if name.startswith("torch's") else kind
    torch.manual_seed(accelerator.process_index + 10 * (resume is not None))
    loader = accelerator.prepare(kind(**{"dataset": range(11), "batch_size": 2} | options()))
    seen = []
    if habits:
        next(iter(loader))
    if resume is not None:
        accelerator.load_state(f"{folder}/{name}-{resume}")
    if habits and resume:
        assert accelerator.skip_first_batches(loader, 1) is loader
        with pytest.raises(TypeError, match="without skip_first_batches"):
            accelerate.skip_first_batches(loader, 1)
        if resume == 1:
            next(iter(loader))
    for _ in range(loader.epoch if resume else 0, 2):
        for batch in loader:
            with accelerator.accumulate():
                gathered = accelerator.gather_for_metrics(batch).tolist()
                flags = loader.end_of_dataloader, accelerator.sync_gradients
            seen.append([batch.tolist(), gathered, *flags, torch.rand(()).item()])
            if folder and resume is None:
                accelerator.save_state(f"{folder}/{name}-{len(seen)}")
                accelerator.wait_for_everyone()
    return seen


def check(name, folder):
    whole = train(DataLoader, name, folder)
    if name in ("seeded", "group"):
        rows = [row for step in whole for row in step[1]]
        size = len(rows) // 2
        assert sorted(rows[:size]) == sorted(rows[size:]) == list(range(11 + (name == "group")))
        assert rows[:size] != rows[size:]
    else:
        assert whole == (theirs := train(data.DataLoader, name)), (name, whole, theirs)
    for step in range(1, len(whole)):
        rest = train(DataLoader, name, folder, step)
        assert rest == whole[step:], (name, step, rest, whole[step:])
        if step < 3:
            assert train(DataLoader, name, folder, step, habits=True) == rest, (name, step)
    if name in ("in order", "group"):
        peeked = train(DataLoader, name, habits=True)
        assert [step[:-1] for step in peeked] == [step[:-1] for step in whole], name


if __name__ == "__main__":
    replace_torchdata()
    for name in CASES:
        check(name, sys.argv[1])
        print("checked", name, flush=True)
    if torch.distributed.is_initialized():
        torch.distributed.barrier()
        torch.distributed.destroy_process_group()
