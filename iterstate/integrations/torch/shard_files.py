"""Writing and reading the files of torch.distributed.checkpoint, with no background collectives.

`dcp.async_save` communicates on its own thread, and needs a process group to itself. So this module
calls the planner and the storage classes directly. The ranks agree on who writes what on the user's
thread, each writes its file on the saver's thread, and rank 0 adds the index when it commits.

A value that is not sharded is stored once, as rank 0 has it. A rank that has another value, as it
may for a buffer, also stores its own under the path ("ranks", "RANK-of-SIZE", ...).
"""

import io
import pickle
from types import SimpleNamespace
from typing import Any, TypeAlias

import xxhash

from ...checkpoint.items.external import Destination, PendingFiles
from ...checkpoint.ranks import Ranks
from ...errors import MismatchError, need, quoted
from ...store import trees
from ...store.buffers import SMALLEST_BYTES, Buffers
from ...store.frameworks import is_plain_tensor
from ...store.remote import with_retries
from ...store.storage import Bucket

torch = need("torch", "torch")

# Values by their path in a state dict, such as ("optimizer", "state", "0.weight", "exp_avg").
State: TypeAlias = dict[tuple[str, ...], Any]

_INDEX, _RANKS = ".metadata", "ranks"
# torch's own flattening drops empty dicts and turns keys into strings.
_AS_GIVEN = {"flatten_state_dict": False, "flatten_sharded_tensors": False}


def start_save(state: State, where: Destination, buffers: Buffers | None) -> PendingFiles:
    """Divide the values among the ranks, and capture this rank's share. Keys are paths.

    A background save gives `buffers`, and the tensors are then copied.
    """
    ranks, state = where.ranks, state | _own_values(state, where.ranks)
    paths = {".".join(path): path for path in state}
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
        plans, index = planner.create_global_plan(list(local_plans))
        index.planner_data = {name: path for theirs in names for name, path in theirs.items()}
        return list(map(pickle.dumps, writer.prepare_global_plan(plans)))

    def capture() -> None:
        for item in plan.items:
            value = planner.resolve_data(item)  # Anything but a tensor is pickled here.
            values[item.index] = _copy(value, buffers) if buffers else value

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


def _copy(value: Any, buffers: Buffers) -> Any:
    if is_plain_tensor(value) and value.nbytes >= SMALLEST_BYTES:
        return buffers.copy_tensor(value)
    return value.detach().to("cpu", copy=True) if torch.is_tensor(value) else value


def is_dtensor(value: object) -> bool:
    return isinstance(value, need("torch.distributed.tensor", "torch").DTensor)


def _own_values(state: State, ranks: Ranks) -> State:
    """Return the unsharded values in which this rank differs from rank 0, under their own paths."""
    if ranks.size == 1:
        return {}
    ours: dict[str, str] = {}

    def digest_all() -> dict[str, str]:
        ours.update({".".join(path): _digest(value) for path, value in state.items()})
        return ours if ranks.rank == 0 else {}

    def compare_names() -> None:
        if changed := ours.keys() ^ first.keys():
            raise MismatchError(
                f"only one of the ranks 0 and {ranks.rank} has {quoted(min(changed))}. If they "
                "hold different parts of a model, as in pipeline parallelism, use an its.External"
            )

    first = ranks.run_on_all("compare values", digest_all)[0]
    ranks.run_on_all("compare names", compare_names)
    differing = {name for name, digest in ours.items() if digest != first[name]}
    return {_own(path, ranks): state[path] for path in state if ".".join(path) in differing}


def _own(path: tuple[str, ...], ranks: Ranks) -> tuple[str, ...]:
    return _RANKS, f"{ranks.rank}-of-{ranks.size}", *path


def _digest(value: Any) -> str:
    """Return a digest that does not depend on the device, or "" for a sharded tensor."""

    def plain(leaf: Any) -> Any:
        if type(leaf) not in (torch.Tensor, torch.nn.Parameter):
            return leaf
        if leaf.layout != torch.strided or leaf.is_quantized:
            return leaf
        flat = leaf.detach().cpu().resolve_conj().resolve_neg().reshape(-1)
        flat = flat if flat.stride() == (1,) else flat.new_empty(len(flat)).copy_(flat)
        content = xxhash.xxh3_128_hexdigest(flat.view(torch.uint8).numpy())
        return f"{leaf.dtype}{list(leaf.shape)}{content}"

    if is_dtensor(value):
        return ""
    torch.save(trees.map_leaves(plain, value), file := io.BytesIO())
    return xxhash.xxh3_128_hexdigest(file.getbuffer())


class Reader:
    """Reads what `start_save` wrote. Each rank reads its own shards, and none communicates.

    Attributes:
        tensors: For the path of each saved value, a meta tensor of its whole shape and its dtype,
            or None if it is not a tensor.
        left_behind: The paths at which the ranks had values of their own, if there are now more or
            fewer ranks. They are all given rank 0's.
    """

    def __init__(self, where: Destination, files: set[str], device: Any) -> None:
        """Tensors inside pickled values come to `device`, unless they were on the CPU."""
        if _INDEX not in files:
            raise MismatchError("it was not saved by torch's Sharded. Put the saved kind back")
        self._reader, self._device = _storage(where, "Reader"), device
        self._index = with_retries(self._reader.read_metadata)
        self._reader.set_up_storage_reader(self._index, False)
        names = {path: name for name, path in self._index.planner_data.items()}
        self._names = {
            path: names.get(_own(path, where.ranks), name)
            for path, name in names.items()
            if path[0] != _RANKS
        }
        size = f"-of-{where.ranks.size}"
        self.left_behind = {p[2:] for p in names if p[0] == _RANKS and not p[1].endswith(size)}
        self.tensors: State = {}
        for path, name in self._names.items():
            entry, like = self._index.state_dict_metadata[name], None
            if isinstance(entry, _dcp().TensorStorageMetadata):
                like = torch.empty(entry.size, dtype=entry.properties.dtype, device="meta")
            self.tensors[path] = like

    def read(self, targets: State) -> State:
        """Return the values at these paths. The tensors among the targets are filled in place."""
        values = {self._names[path]: target for path, target in targets.items()}

        def place(storage: Any, location: str) -> Any:
            return storage if location == "cpu" else storage.to(device=self._device)

        def load_bytes(item: Any, file: Any) -> None:  # torch would use the saving rank's device.
            values[item.dest_index.fqn] = torch.load(file, place, weights_only=False)

        planner = _dcp().DefaultLoadPlanner(**_AS_GIVEN)
        planner.load_bytes = load_bytes
        planner.set_up_planner(values, self._index)
        plan = planner.create_local_plan()
        with_retries(lambda: self._reader.read_data(plan, planner).wait())
        return {path: values[self._names[path]] for path in targets}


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
