"""What the integrations share: a trainer's batches, a file for each rank, and a version check."""

import contextlib
import copy
import json
import re
import sys
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import numpy as np

from ..api.loader import Loader
from ..api.pipeline import Pipeline
from ..engine.recipe import recipe_of
from ..errors import CorruptError, MismatchError, need, quoted
from ..stages.to_device import move_all
from ..store import frameworks, generators

PerRank: TypeAlias = Callable[[int, int], Pipeline[Any]]
# The versions of the trainers that we work with. pyproject.toml has the same ranges.
# The integrations use private hooks, so each new release has to be tried before it is let in.
RANGES = {"lightning": ("2.5", "2.7"), "transformers": ("5.25", "5.28")}


class Batches:
    """What a trainer gets as its data loader: the length of `source`, and `iterate` for a pass.

    It is true even if it has no length, because trainers test their loaders with `if`.
    """

    def __init__(self, source: Any, iterate: Callable[[], Iterator[Any]]) -> None:
        self.source, self.iterate = source, iterate

    def __len__(self) -> int:
        return len(self.source)

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[Any]:
        return self.iterate()


def for_torch(make: PerRank, name: str, rank: int, world_size: int) -> Pipeline[Any]:
    """Return a rank's pipeline, with its NumPy arrays as tensors."""
    pipeline = make(rank, world_size)
    recipe_of(pipeline, f"what {name}(rank, world_size) returns")
    return with_tensors(pipeline)


def with_tensors(pipeline: Pipeline[Any]) -> Pipeline[Any]:
    convert = frameworks.mover(sys.modules["torch"].device("cpu"))

    def as_tensor(array: Any) -> Any:
        return convert(array) if isinstance(array, np.ndarray) else array

    return pipeline.to_device(lambda element: move_all(as_tensor, element))


def endless(loader: Loader[Any]) -> Iterator[Any]:
    """Yield epoch after epoch until one is empty, for a trainer that counts batches itself."""
    while True:
        if empty := not loader.position:
            loader.set_epoch(loader.epoch)  # A DataLoader passes it on to its sampler and data set.
        for batch in loader._rest_of_epoch():
            empty = False
            yield batch
        if empty:
            return


def extra_pass(loader: Loader[Any]) -> Iterator[Any]:
    """Yield an epoch's batches for a hook, and move neither `loader` nor the global generators."""
    batches, state, end = _from_a_copy(loader), generators.capture(), object()
    while True:
        with generators.preserved(state):
            batch, state = next(batches, end), generators.capture()
        if batch is end:
            return
        yield batch


def _from_a_copy(loader: Any) -> Iterator[Any]:
    data = sys.modules["torch"].utils.data
    if not isinstance(loader, data.DataLoader):
        with loader._pipeline.iterate(loader.epoch) as batches:
            yield from batches
        return
    names = ["dataset", "batch_size", "drop_last", "generator"]
    shared = [loader.group, loader._passes]
    if not isinstance(loader.dataset, data.IterableDataset):
        order = ["batch_sampler"] if loader._auto_collation else ["sampler", "batch_size"]
        names = ["dataset", "generator", *order]
        shared += [] if hasattr(loader.dataset, "state_dict") else [loader.dataset]
    options = {name: getattr(loader, name) for name in names}
    try:
        options = copy.deepcopy(options, {id(value): value for value in shared})
    except (TypeError, RuntimeError) as error:
        raise TypeError(
            "a second loop over the training loader needs a copy of its sampler or stream, which "
            f"cannot be made ({error}). Make another data set and loader for that loop"
        ) from error
    names = ["collate_fn", "num_workers", "worker_init_fn", "multiprocessing_context"]
    yield from data.DataLoader(**options, **{name: getattr(loader, name) for name in names})


def for_trainer(error: MismatchError, call: str) -> str:
    """Return the text of a refusal for a trainer's user, who gives `allow` to `call`."""
    text = re.sub(r"allow=\{[^}]*\}", rf"{call}(..., \g<0>)", error.args[0])
    return re.sub(r"stage \d+, epoch,", "its data set", text).removesuffix(".")


def refusal(text: str, comparison: str) -> MismatchError:
    error = MismatchError(text)
    error.comparison = comparison
    return error


def write_rank_file(folder: Any, rank: int, world_size: int, state: dict[str, Any]) -> None:
    (folder / f"iterstate-{rank}-of-{world_size}.json").write_text(json.dumps(state))


def rank_files(folder: Any) -> dict[Any, int]:
    """Return the ranks' files in a folder, each with the world size that wrote it."""
    found = ((p, re.fullmatch(r"iterstate-\d+-of-(\d+)\.json", p.name)) for p in folder.iterdir())
    return {path: int(match[1]) for path, match in found if match}


def read_rank_files(folder: Any, rank: int, world_size: int) -> tuple[list[Any], bool]:
    """Return this rank's state and False, or all ranks' and True if the world size has changed."""
    sizes = set(rank_files(folder).values())
    if not sizes:
        raise MismatchError(f"{quoted(folder)} holds no state of the input pipeline")
    size, states = world_size if world_size in sizes else max(sizes), []
    for other in [rank] if size == world_size else range(size):
        path = folder / f"iterstate-{other}-of-{size}.json"
        try:
            states.append(json.loads(path.read_text()))
        except (FileNotFoundError, ValueError) as error:
            raise CorruptError(f"{quoted(path)} is missing or damaged: {error}") from error
    return states, size != world_size


@contextlib.contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Give an attribute another value during a block."""
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)


def need_supported(name: str) -> Any:
    """Import a trainer library, and refuse a version with which a run might not resume."""
    module, (lowest, beyond) = need(name, name), RANGES[name]
    if not _release(lowest) <= _release(module.__version__) < _release(beyond):
        raise ImportError(
            f"iterstate needs {name}>={lowest},<{beyond} to resume a run, but {module.__version__} "
            f'is installed. Run: pip install "{name}>={lowest},<{beyond}"'
        )
    return module


def _release(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)[:2]]
