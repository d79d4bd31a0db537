"""Writing and reading the files of torch.distributed.checkpoint, with no background collectives.

`dcp.async_save` communicates on its own thread, and needs a process group to itself. So this module
calls the planner and the storage classes directly. The ranks agree on who writes what on the user's
thread, each writes its file on the saver's thread, and rank 0 adds the index when it commits.
"""

import pickle
from types import SimpleNamespace
from typing import Any

from ...checkpoint.external import Destination, PendingFiles
from ...errors import MismatchError, need, quoted
from ...store.remote import with_retries
from ...store.storage import Bucket

torch = need("torch", "torch")

_INDEX = ".metadata"
# torch's own flattening drops empty dicts and turns keys into strings.
_AS_GIVEN = {"flatten_state_dict": False, "flatten_sharded_tensors": False}


def start_save(state: dict[tuple[str, ...], Any], where: Destination, copy: bool) -> PendingFiles:
    """Divide the values among the ranks, and capture this rank's share. Keys are paths."""
    ranks, paths = where.ranks, {".".join(path): path for path in state}
    planner = _dcp().DefaultSavePlanner(**_AS_GIVEN, dedup_save_to_lowest_rank=True)
    writer, values = _storage(where, "Writer", sync_files=False), dict[Any, Any]()
    writer.per_thread_copy_ahead = 0  # Otherwise it would use a CUDA stream on the saver's thread.
    index: Any = None

    def offer() -> bytes:
        planner.set_up_planner({name: state[path] for name, path in paths.items()})
        return pickle.dumps((paths, planner.create_local_plan()))

    def assign() -> list[bytes]:
        nonlocal index
        names, local_plans = zip(*map(pickle.loads, offers), strict=True)
        for rank, theirs in enumerate(names):
            if changed := theirs.keys() ^ paths.keys():
                raise MismatchError(
                    f"only one of the ranks 0 and {rank} has {quoted(min(changed))}. If they hold "
                    "different parts of a model, as in pipeline parallelism, use an its.External"
                )
        plans, index = planner.create_global_plan(list(local_plans))
        index.planner_data = paths
        return list(map(pickle.dumps, writer.prepare_global_plan(plans)))

    def capture() -> None:
        for item in plan.items:
            value = planner.resolve_data(item)  # Anything but a tensor is pickled here.
            copied = copy and torch.is_tensor(value)
            values[item.index] = value.detach().to("cpu", copy=True) if copied else value

    offers = ranks.run_on_all("offer shards", offer)
    plan = pickle.loads(ranks.run_on_rank_zero("assign shards", assign)[ranks.rank])
    ranks.run_on_all("capture shards", capture)

    def write() -> tuple[list[str], bytes]:
        captured = SimpleNamespace(resolve_data=lambda item: values[item.index])
        try:
            results = with_retries(lambda: writer.write_data(plan, captured).wait())
        finally:
            values.clear()
        files = {f"{where.folder}/{result.storage_data.relative_path}" for result in results}
        return sorted(files), pickle.dumps(results)

    def finish(reports: list[bytes]) -> None:
        with_retries(lambda: writer.finish(index, list(map(pickle.loads, reports))))

    return PendingFiles(write, finish)


class Reader:
    """Reads what `start_save` wrote. Each rank reads its own shards, and none communicates.

    Attributes:
        tensors: For the path of each saved value, a meta tensor of its whole shape and its dtype,
            or None if it is not a tensor.
    """

    def __init__(self, where: Destination, files: set[str]) -> None:
        if _INDEX not in files:
            raise MismatchError("it was not saved by torch's Sharded. Put the saved kind back")
        self._reader = _storage(where, "Reader")
        self._index = with_retries(self._reader.read_metadata)
        self._reader.set_up_storage_reader(self._index, False)
        self.tensors: dict[tuple[str, ...], Any] = {}
        for name, entry in self._index.state_dict_metadata.items():
            like = None
            if isinstance(entry, _dcp().TensorStorageMetadata):
                like = torch.empty(entry.size, dtype=entry.properties.dtype, device="meta")
            self.tensors[self._index.planner_data[name]] = like

    def read(self, targets: dict[tuple[str, ...], Any]) -> dict[tuple[str, ...], Any]:
        """Return the values at these paths. The tensors among the targets are filled in place."""
        values = {".".join(path): target for path, target in targets.items()}
        planner = _dcp().DefaultLoadPlanner(**_AS_GIVEN)
        planner.set_up_planner(values, self._index)
        plan = planner.create_local_plan()
        with_retries(lambda: self._reader.read_data(plan, planner).wait())
        return {path: values[".".join(path)] for path in targets}


def _storage(where: Destination, role: str, **options: Any) -> Any:
    """Return the "Writer" or "Reader" of a folder. A remote one uses our connection."""
    storage = getattr(_dcp(), f"FileSystem{role}")(where.path, **options)
    if isinstance(where.store, Bucket):
        storage.fs = need("torch.distributed.checkpoint._fsspec_filesystem", "s3").FileSystem()
        # The index records this path, so it must not be the URL, which may hold a password.
        storage.fs.fs, storage.path = where.store.fs, f"{where.store.path}/{where.folder}"
    return storage


def _dcp() -> Any:
    return need("torch.distributed.checkpoint", "torch")
