"""A data loader for torchtitan 0.3 that resumes at any data-parallel size that divides `lanes`.

Use it in your trainer's configuration, with at least as many files as lanes:

    config.dataloader = LanesLoader.Config(dataset_path="web/*.jsonl.gz", lanes=64)
"""

from dataclasses import dataclass

from torchtitan.components.dataloader import BaseDataLoader

import iterstate as its
from iterstate.integrations.torch import Group


class LanesLoader(BaseDataLoader):
    @dataclass(kw_only=True, slots=True)
    class Config(BaseDataLoader.Config):
        lanes: int = 64

    def __init__(
        self, config, *, dp_world_size, dp_rank, tokenizer, seq_len, local_batch_size, **unused
    ):
        def tokenize(document):
            tokens = tokenizer.encode(document["text"], add_bos=True, add_eos=True)
            return {"input": tokens[:-1], "labels": tokens[1:]}

        def lane(i):
            paths = its.files(config.dataset_path).shard(i, config.lanes).shuffle()
            documents = paths.interleave(its.read_jsonl, cycle=2).shuffle(buffer=1000).repeat()
            return documents.map(tokenize).pack(seq_len)

        rows = its.lanes(lane, config.lanes, rank=dp_rank, world_size=dp_world_size)
        self.batches = iter(rows.batch(local_batch_size).to_device("cpu").prefetch(2))
        self.group = Group()

    def __iter__(self):
        for batch in self.batches:
            inputs = {"input": batch["input"].long(), "positions": batch["positions"].long()}
            yield inputs, batch["labels"].long()

    def state_dict(self):
        # The checkpoint keeps one rank's value for each key, so every rank returns all the states.
        return its.merge_states(self.group.all_gather(self.batches.state_dict()))

    def load_state_dict(self, state):
        self.batches.load_state_dict(state)
