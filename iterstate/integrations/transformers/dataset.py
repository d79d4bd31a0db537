"""Our loader in place of the one that transformers and accelerate make for a `train_dataset`."""

import copy
import dataclasses
import itertools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from ...engine.functions.values import plain_digest
from ...errors import need
from ..torch import DataLoader, Group

_accelerate = need("accelerate.data_loader", "transformers")
_data = need("torch", "torch").utils.data


def loader_like(prepared: Any, seed: int, rank: int, world_size: int) -> DataLoader[Any]:
    """Return a loader of ours that gives this rank the batches of one that accelerate prepared."""
    if not isinstance(prepared, _data.DataLoader):
        raise TypeError(
            f"get_train_dataloader returned a {type(prepared).__name__}, which cannot be resumed. "
            "Return a torch DataLoader, or use train_pipeline"
        )
    base = getattr(prepared, "base_dataloader", prepared)
    dataset, collate = base.dataset, base.collate_fn
    names = "num_workers", "pin_memory", "persistent_workers", "prefetch_factor", "timeout"
    others = "worker_init_fn", "multiprocessing_context", "generator"
    options = {name: getattr(base, name) for name in (*names, *others)}
    dispatches = isinstance(prepared, _accelerate.DataLoaderDispatcher)
    split = getattr(prepared if dispatches else dataset, "split_batches", False)
    if isinstance(dataset, _data.IterableDataset):
        options |= {"batch_size": base.batch_size, "drop_last": base.drop_last}
        if is_shard := isinstance(dataset, _accelerate.IterableDatasetShard):
            dataset = dataset.dataset
        if world_size > 1 and (dispatches or is_shard):
            # Each rank reads the whole stream, so that the stream's own state describes it.
            if not base.batch_size:
                raise ValueError("a stream of ready batches needs train_pipeline on several ranks")
            options["batch_size"] *= 1 if dispatches and split else world_size
            collate = _RankPart(collate, rank, world_size)
    elif base.batch_sampler is None:
        options |= {"batch_size": None, "sampler": base.sampler}
    elif dispatches and world_size > 1:
        shard = _accelerate.BatchSamplerShard(base.batch_sampler, world_size, rank, split)
        options["batch_sampler"] = shard
    else:
        options["batch_sampler"] = base.batch_sampler
    return DataLoader(dataset, collate_fn=collate, seed=seed, group=False, **options)


def has_own_seed(collator: Any) -> bool:
    """Return whether this is one of transformers' collators that make a generator from `seed`."""
    return hasattr(collator, "create_rng") and getattr(collator, "seed", None) is not None


def without_own_seed(collator: Any) -> Any:
    """Return a collator that draws from the global generators, which the loader seeds."""
    if has_own_seed(collator):
        collator = copy.copy(collator)
        collator.seed = collator.generator = None
    return collator


class Part(NamedTuple):
    """A rank's batch, with digests of some of the examples that all ranks should have read."""

    batch: Any
    digests: list[str | None]


def check_same_stream(part: Part) -> None:
    """Refuse a stream that the ranks read differently. Every rank must call this."""
    if any(digests != part.digests for digests in Group().all_gather(part.digests)):
        raise ValueError(
            "the ranks read different examples from train_dataset. Each reads the whole stream and "
            "keeps its part, so examples would be lost or repeated. Do not shard the stream, and "
            "seed it alike on all ranks; or give each rank its own data with train_pipeline"
        )


@dataclasses.dataclass
class _RankPart:
    """Collates one rank's part of the examples of all ranks. Repeats fill an uneven last list."""

    collate: Callable[[list[Any]], Any]
    rank: int
    world_size: int

    def __call__(self, examples: list[Any]) -> Part:
        ends = [e.values() if isinstance(e, Mapping) else [e] for e in (examples[0], examples[-1])]
        digests = [plain_digest(value, 64) for values in ends for value in values]
        size = -(-len(examples) // self.world_size)
        part = itertools.islice(itertools.cycle(examples), self.rank * size, (self.rank + 1) * size)
        return Part(self.collate(list(part)), digests)
