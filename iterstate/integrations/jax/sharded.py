"""A saver item for a tree of JAX arrays that are spread over devices and processes."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ...checkpoint.items.external import Destination, FileItem, PendingFiles
from ...checkpoint.items.ref import Ref, plain_tree, restore_tree
from ...checkpoint.ranks import Ranks
from ...errors import MismatchError, need
from ...store import codec, frames, trees
from ...store.buffers import Buffers
from ...store.frameworks import is_array, is_jax
from ...store.storage import Bucket, Folder

jax = need("jax", "jax")

_OUTLINE = "outline"  # Our file: the tree without its sharded arrays, and a list of all arrays.
# A process whose own leaves differ from those of process 0 also writes "outline-RANK-of-SIZE".
_SHARDS = "shards"  # Orbax's folder: the sharded arrays, by their paths in the tree.


class Sharded(FileItem):
    """A saver item for a `Ref` whose arrays are sharded, even over several processes.

    Orbax writes the sharded arrays, in the background if the save is. Of the other leaves, each
    process gets its own back, or those of process 0 at another world size. A restore gives each
    array the sharding of the one that it replaces, on any number of devices. With several
    processes, give the saver a `Group()`.

    The saver's directory must be a path, and not a URL. Orbax reads its own files, so the promise
    that a restore runs no code does not cover them. Restore only checkpoints you trust.

    Args:
        ref: The `Ref` that holds the tree. Keep assigning each new tree to its `.value`.

    Raises:
        TypeError: If `ref` is not a `Ref`.
        ImportError: If Orbax is not installed.

    Example:
        >>> import iterstate as its
        >>> import jax
        >>> from iterstate.integrations.jax import Sharded
        >>> rows = jax.NamedSharding(jax.make_mesh((jax.device_count(),), ("x",)), jax.P("x"))
        >>> params = its.Ref({"w": jax.numpy.ones(8, device=rows)})
        >>> saver = its.Saver("checkpoints", {"params": Sharded(params)})
        >>> saver.save(1, wait=False)
        >>> params.value = {"w": params.value["w"] * 2}
        >>> saver.restore(), float(params.value["w"].sum())
        (1, 8.0)
    """

    def __init__(self, ref: Ref[Any]) -> None:
        if not isinstance(ref, Ref):
            raise TypeError(f"ref must be an its.Ref that holds the tree, not {type(ref).__name__}")
        self.ref = ref
        _orbax()

    def _check_savable(self, store: Folder, ranks: Ranks) -> None:
        _refuse_url(store)
        if ranks.size != jax.process_count():
            raise ValueError(
                f"JAX has {jax.process_count()} processes, but the saver's world size is "
                f"{ranks.size}. Give the saver group=iterstate.integrations.jax.Group()"
            )
        tree = plain_tree(self.ref.value)
        codec.pack(trees.map_leaves(lambda leaf: None if is_jax(leaf) else leaf, tree), "value")

    def _start_save(self, where: Destination, background: bool, buffers: Buffers) -> PendingFiles:
        tree, ocp = plain_tree(self.ref.value), _orbax()
        arrays = {name: leaf for name, leaf in _leaves(tree).items() if is_jax(leaf)}
        shards = {name: _raw(array) for name, array in arrays.items() if _is_sharded(array)}
        outline: dict[str, frames.Entry] = {}

        ranks = where.ranks
        digests = (
            ranks.run_on_all("compare leaves", lambda: _digest(tree)) if ranks.size > 1 else [0]
        )

        def capture() -> None:
            if ranks.rank and digests[ranks.rank] == digests[0]:
                return
            state = {
                "tree": trees.map_leaves(lambda leaf: 0 if _is_sharded(leaf) else leaf, tree),
                "arrays": {name: _describe(array) for name, array in arrays.items()},
                "shards": {name: _key_type(arrays[name]) for name in shards},
            }
            packed = codec.pack(state, copy=background, buffers=buffers if background else None)
            outline[""] = frames.Entry("outline", packed)

        ranks.run_on_all("capture the outline", capture)
        checkpointer = None
        if shards:
            # Orbax's thread waits at barriers of JAX's coordinator, which do not use the devices.
            options = ocp.options.AsyncOptions(create_directories_asynchronously=False)
            checkpointer = ocp.StandardCheckpointer(async_options=options)
            checkpointer.save(f"{where.path}/{_SHARDS}", shards)

        def write() -> tuple[list[str], None]:
            if checkpointer:
                checkpointer.close()  # It returns once all processes have written their shards.
            files = Destination(where.store, f"{where.folder}/{_SHARDS}", where.ranks)
            if outline:
                pieces = [piece for frame in frames.write(outline) for piece in frame]
                name = _own_outline(ranks) if ranks.rank else _OUTLINE
                where.store.put(f"{where.folder}/{name}", pieces)
                outline.clear()
            return files.share_of_files(), None

        return PendingFiles(write)

    def _prepare_load(self, where: Destination, files: set[str]) -> Callable[[], object]:
        _refuse_url(where.store)
        if _OUTLINE not in files:
            raise MismatchError("it was not saved by JAX's Sharded. Put the saved kind back")
        file = own if (own := _own_outline(where.ranks)) in files else _OUTLINE
        packed = frames.entry_of(where.store.get(f"{where.folder}/{file}")).packed
        # With zeros in place of the arrays, this checks the structure and touches no device.
        outline = codec.unpack(packed, place=lambda make: 0)
        restore_tree(outline["tree"], self.ref.value)
        present = _leaves(plain_tree(self.ref.value))
        for name, before in outline["arrays"].items():
            if is_array(array := present.get(name)):
                now, weak = _describe(array), getattr(array, "weak_type", False)
                if before[1] != now[1] or (before[0] != now[0] and not weak):
                    raise MismatchError(
                        f"{name} was saved with {before[0]}{before[1]} and now has "
                        f"{now[0]}{now[1]}. Give it the saved structure to resume"
                    )

        def load() -> None:
            shards = _read_shards(f"{where.path}/{_SHARDS}", outline["shards"], present)
            tree = codec.unpack(packed, place=lambda make: make(False))["tree"]
            leaves = iter([shards.get(name, leaf) for name, leaf in _leaves(tree).items()])
            tree = trees.map_leaves(lambda _: next(leaves), tree)
            self.ref._replace(restore_tree(tree, self.ref.value))

        return load


def _own_outline(ranks: Ranks) -> str:
    return f"{_OUTLINE}-{ranks.rank}-of-{ranks.size}"


def _digest(tree: Any) -> Any:
    """Return a digest of the leaves that may differ: all but the arrays that span processes."""

    def own(leaf: Any) -> Any:
        if not is_jax(leaf):
            return leaf
        return np.asarray(_raw(leaf)) if leaf.is_fully_addressable else None

    return codec.fingerprint(trees.map_leaves(own, tree))


def _read_shards(path: str, key_types: dict[str, Any], present: dict[str, Any]) -> dict[str, Any]:
    """Read each array with the sharding of its present value, or whole if that has no placement."""
    if not key_types:
        return {}
    ocp, options = _orbax(), {}
    for name in key_types:
        array: Any = present.get(name)
        if is_jax(array) and array.committed:
            options[name] = ocp.ArrayRestoreArgs(sharding=_raw(array).sharding)
        else:
            options[name] = ocp.RestoreArgs(restore_type=np.ndarray)
    with ocp.PyTreeCheckpointer() as checkpointer:
        found = checkpointer.restore(path, args=ocp.args.PyTreeRestore(restore_args=options))
    arrays = {name: jax.numpy.asarray(array) for name, array in found.items()}
    keys = {n: jax.random.wrap_key_data(arrays[n], impl=t) for n, t in key_types.items() if t}
    return arrays | keys


def _leaves(tree: Any) -> dict[str, Any]:
    return {trees.spell(path, "value"): leaf for path, leaf in trees.leaves(tree)}


def _is_sharded(leaf: Any) -> bool:
    return is_jax(leaf) and not leaf.is_fully_replicated and leaf.size > 0


def _describe(array: Any) -> list[Any]:
    return [str(array.dtype), list(array.shape)]


def _key_type(array: Any) -> str | None:
    """Return the name of the generator if this is an array of random keys."""
    is_key = jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key)
    return str(jax.random.key_impl(array)) if is_key else None


def _raw(array: Any) -> Any:
    return jax.random.key_data(array) if _key_type(array) else array


def _refuse_url(store: Folder) -> None:
    if isinstance(store, Bucket):
        raise ValueError(
            "JAX's Sharded needs the saver's directory to be a path, because Orbax cannot use the "
            "saver's connection to a URL. Use a shared folder, or call Orbax from an its.External"
        )


def _orbax() -> Any:
    return need("orbax.checkpoint", "jax")
