"""The operations and stored forms that differ between the arrays of NumPy, torch, JAX and Arrow.

Nothing here imports torch or JAX merely to test a value. If the program has not imported a
framework, it cannot hold one of its arrays.
"""

import functools
import sys
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from ..errors import CorruptError, MismatchError, UnstorableError, need, quoted
from .objects import is_a

# For each sparse layout, the methods that give its indices and values. Those of COO do not coalesce
# it, which would change the order of later sums, and so their last bits.
_BY_ROWS = ("crow_indices", "col_indices", "values")
_BY_COLUMNS = ("ccol_indices", "row_indices", "values")
_SPARSE_PARTS = {
    "sparse_coo": ("_indices", "_values"),
    "sparse_csr": _BY_ROWS,
    "sparse_bsr": _BY_ROWS,
    "sparse_csc": _BY_COLUMNS,
    "sparse_bsc": _BY_COLUMNS,
}
_ARROW_KINDS = ("Table", "RecordBatch", "ChunkedArray", "Array", "Scalar", "Schema")


def is_tensor(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def is_plain_tensor(value: Any) -> bool:
    """Return whether `value` is an ordinary dense Tensor or Parameter, and not a subclass."""
    torch = sys.modules.get("torch")
    if not torch or type(value) not in (torch.Tensor, torch.nn.Parameter):
        return False
    special = value.is_quantized or value.is_meta or value.is_nested
    return bool(value.layout == torch.strided and not special)


def is_sparse(value: Any) -> bool:
    torch = sys.modules.get("torch")
    if not torch or type(value) not in (torch.Tensor, torch.nn.Parameter):
        return False
    return dtype_name(value.layout) in _SPARSE_PARTS and not value.is_meta


def is_jax(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("jax"), "Array", ()))


def is_array(value: object) -> bool:
    return isinstance(value, np.ndarray) or is_tensor(value) or is_jax(value)


def buffer_of(value: Any) -> tuple[str, int] | None:
    """Return the device and address of an array's underlying buffer, or None for other values."""
    if isinstance(value, np.ndarray) and value.size:
        owner: Any = value
        while (base := owner.base) is not None:
            if is_tensor(base):
                return "cpu", base.untyped_storage().data_ptr()
            if not isinstance(base, np.ndarray):
                break
            owner = base
        return "cpu", owner.ctypes.data
    if is_plain_tensor(value) and value.numel():
        return str(value.device), value.untyped_storage().data_ptr()
    return None


def memory_of(value: Any) -> tuple[Any, int, tuple[int, ...]] | None:
    """Return an array's underlying buffer, address and strides, or None for other values."""
    if not (buffer := buffer_of(value)):
        return None
    if isinstance(value, np.ndarray):
        return buffer, value.ctypes.data, value.strides
    return buffer, value.data_ptr(), value.stride()


def dtype_name(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")


def stack(arrays: Sequence[Any], shape: tuple[int, ...], fill: Any) -> Any:
    """Stack tensors or JAX arrays, padding each at its end to `shape`."""
    if is_jax(arrays[0]):
        jnp = need("jax.numpy", "jax")
        if any(a.shape != shape for a in arrays):
            gaps = ([(0, n - m) for n, m in zip(shape, a.shape, strict=True)] for a in arrays)
            arrays = list(map(functools.partial(jnp.pad, constant_values=fill), arrays, gaps))
        return jnp.stack(arrays)
    torch = sys.modules["torch"]
    if fill is not None:
        padded = [a.new_full(shape, fill) for a in arrays]
        for target, array in zip(padded, arrays, strict=True):
            target[tuple(map(slice, array.shape))] = array
        arrays = padded
    return torch.stack(list(arrays))


# Stored forms


def tensor_parts(tensor: Any, copy: bool) -> tuple[list[Any], Any]:
    """Return a tensor's description and its bytes."""
    return describe_tensor(tensor), tensor_bytes(tensor, copy)


def describe_tensor(tensor: Any) -> list[Any]:
    """Return a tensor's dtype, shape, device and `requires_grad`, and if it is a Parameter."""
    if not is_plain_tensor(tensor):
        raise UnstorableError(
            "a sharded, nested, quantized or meta tensor cannot be stored. Make it a plain "
            "tensor, or let its own library write it through its.External. For an FSDP or "
            "tensor-parallel model, save iterstate.integrations.torch.Sharded(model, optimizer)"
        )
    layout = [dtype_name(tensor.dtype), list(tensor.shape), str(tensor.device)]
    return [*layout, tensor.requires_grad, type(tensor) is sys.modules["torch"].nn.Parameter]


def tensor_bytes(tensor: Any, copy: bool) -> Any:
    torch = sys.modules["torch"]
    dense = tensor.detach().resolve_conj().resolve_neg()
    dense = dense.to("cpu", copy=copy, memory_format=torch.contiguous_format).contiguous()
    return dense.as_strided([dense.numel()], [1]).view(torch.uint8).numpy()


def torch_dtype(name: str) -> Any:
    torch = need("torch", "torch")
    if not isinstance(dtype := vars(torch).get(name), torch.dtype):
        raise MismatchError(f"it holds the dtype {quoted(name)}, which torch lacks. Upgrade torch")
    return dtype


def make_tensor(description: Sequence[Any], data: Any, place: Any = True) -> Any:
    """Rebuild a tensor from the result of `tensor_parts`.

    Args:
        place: The device to use. True means the saved device, if this machine has it. False means
            the CPU. A tensor means that tensor's device. "local" means this process's current
            device of the saved type.
    """
    torch = need("torch", "torch")
    name, shape, device, requires_grad, parameter = description
    dtype = torch_dtype(name)
    flat = torch.from_numpy(data).view(dtype) if len(data) else torch.empty(0, dtype=dtype)
    tensor, kind = flat.reshape(shape), device.partition(":")[0]
    if is_tensor(place):
        tensor = tensor.to(place.device)
    elif place is not False and kind != "cpu":
        backend = getattr(torch, kind, None)  # This backend may not be installed here.
        if backend and backend.is_available():
            present = (torch.device(device).index or 0) < backend.device_count()
            tensor = tensor.to(device if present and place is True else kind)
    if parameter:
        return torch.nn.Parameter(tensor, requires_grad)
    return tensor.requires_grad_(requires_grad)


def sparse_parts(tensor: Any) -> tuple[list[Any], list[Any]]:
    """Return a sparse tensor's description, and the dense tensors of its indices and values."""
    layout = dtype_name(tensor.layout)
    is_parameter = type(tensor) is sys.modules["torch"].nn.Parameter
    flags = tensor.is_sparse and tensor.is_coalesced(), tensor.requires_grad, is_parameter
    parts = [getattr(tensor.detach(), method)() for method in _SPARSE_PARTS[layout]]
    return [layout, list(tensor.shape), *flags], parts


def make_sparse(description: Sequence[Any], parts: Sequence[Any], place: Any = True) -> Any:
    """Rebuild a sparse tensor. `parts` and `place` hold the arguments of `make_tensor`."""
    torch = need("torch", "torch")
    layout, shape, is_coalesced, requires_grad, is_parameter = description
    dense = [make_tensor(about, data, place) for about, data in parts]
    options = {"size": shape, "device": dense[-1].device, "check_invariants": True}
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Sparse .*(beta state|invariant checks)")
            if layout == "sparse_coo":
                tensor = torch.sparse_coo_tensor(*dense, is_coalesced=is_coalesced, **options)
            else:
                options["layout"] = getattr(torch, layout)
                tensor = torch.sparse_compressed_tensor(*dense, **options)
    except RuntimeError as error:
        if "memory" in str(error):
            raise
        raise CorruptError(f"a sparse tensor is not valid: {error}") from error
    if is_parameter:
        return torch.nn.Parameter(tensor, requires_grad)
    return tensor.requires_grad_(requires_grad)


def jax_parts(array: Any) -> tuple[list[Any], Any]:
    """Return a JAX array's description and its values as a NumPy array."""
    jax = sys.modules["jax"]
    generator = None
    if jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key):
        generator, array = str(jax.random.key_impl(array)), jax.random.key_data(array)
    if not array.is_fully_addressable and not array.is_fully_replicated:
        raise UnstorableError(
            "a JAX array that is spread over several processes cannot be stored. "
            "Save its Ref as iterstate.integrations.jax.Sharded(ref), or use an its.External"
        )
    placement, sharding = None, array.sharding
    if isinstance(sharding, jax.sharding.NamedSharding):
        mesh = sharding.mesh
        explicit = [kind == jax.sharding.AxisType.Explicit for kind in mesh.axis_types]
        placement = [mesh.device_ids.tolist(), list(mesh.axis_names), explicit, list(sharding.spec)]
    elif array.committed:
        placement = [min(device.id for device in array.devices())]
    return [generator, bool(array.weak_type), placement], np.asarray(array)


def make_jax(description: Sequence[Any], values: Any, place: Any = True) -> Any:
    """Rebuild a JAX array from the result of `jax_parts`. `place` is as for `make_tensor`."""
    jax = need("jax", "jax")
    generator, weak, placement = description
    target = None if place is False else _saved_sharding(placement)
    default = jax.config.jax_default_device
    if is_jax(place) and place.committed:
        if len(place.devices()) == 1 or values.shape[: place.ndim] == place.shape:
            target = place.sharding if values.ndim >= place.ndim else next(iter(place.devices()))
    elif is_jax(place) and not isinstance(target, jax.sharding.Sharding):
        target, (default,) = None, place.devices()
    needs_x64 = jax.config.jax_enable_x64 or values.dtype.itemsize >= 8
    with jax.default_device(default):
        with jax.enable_x64(needs_x64):
            array = jax.device_put(values.item() if weak and not values.ndim else values, target)
        if weak and array.dtype != values.dtype:
            array = jax.device_put(values, target)
        return jax.random.wrap_key_data(array, impl=generator) if generator else array


def _saved_sharding(placement: list[Any] | None) -> Any:
    """Return the device or sharding that `jax_parts` recorded, or None if it is not here."""
    jax = sys.modules["jax"]
    if not placement:
        return None
    if len(placement) == 1:
        return next((device for device in jax.local_devices() if device.id == placement[0]), None)
    devices = {device.id: device for device in jax.devices()}
    ids = set(np.ravel(placement[0]).tolist())
    if not ids <= devices.keys() or ids.isdisjoint(d.id for d in jax.local_devices()):
        return None
    kind = jax.sharding.AxisType
    kinds = tuple(kind.Explicit if explicit else kind.Auto for explicit in placement[2])
    grid = np.vectorize(devices.get, otypes=[object])(placement[0])[()]
    mesh = jax.sharding.Mesh(grid, tuple(placement[1]), axis_types=kinds)
    return jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec(*placement[3]))


def arrow_kind(value: Any) -> str | None:
    """Return the name of the Arrow class that `value` belongs to, or None."""
    return next((kind for kind in _ARROW_KINDS if is_a(value, "pyarrow", kind)), None)


def arrow_bytes(kind: str, value: Any) -> Any:
    """Return a stream in Arrow's IPC format, as an array. Of a slice, it has only those rows."""
    arrow = sys.modules["pyarrow"]
    if kind == "Scalar":
        value = arrow.repeat(value, 1)
    if kind in ("Scalar", "Array"):
        value = arrow.record_batch([value], [""])
    elif kind == "ChunkedArray":
        value = arrow.table([value], [""])
    sink = arrow.BufferOutputStream()
    with arrow.ipc.new_stream(sink, value if kind == "Schema" else value.schema) as writer:
        if kind != "Schema":
            writer.write(value)
    return np.frombuffer(sink.getvalue(), np.uint8)


def make_arrow(kind: str, data: Any) -> Any:
    arrow = need("pyarrow", "parquet")
    try:
        reader = arrow.ipc.open_stream(arrow.py_buffer(data))
        batches = list(reader)
        for batch in batches:
            batch.validate(full=True)
    except (OSError, NotImplementedError) as error:  # Arrow's other errors are ValueErrors.
        raise ValueError(f"bad Arrow data: {error}") from error
    match kind:
        case "Schema":
            return reader.schema
        case "RecordBatch":
            return batches[0]
        case "Array":
            return batches[0].column(0)
        case "Scalar":
            return batches[0].column(0)[0]
    table = arrow.Table.from_batches(batches, reader.schema)
    return table if kind == "Table" else table.column(0)


# Devices


def mover(device: Any) -> Callable[[Any], Any]:
    """Return a function that puts one array on a torch device, or a JAX device or sharding."""
    jax = sys.modules.get("jax")
    if jax and isinstance(device, jax.Device | jax.sharding.Sharding):
        if isinstance(device, jax.sharding.Sharding) and not device.is_fully_addressable:
            return lambda array: jax.make_array_from_process_local_data(
                device, np.asarray(_for_jax(array))
            )
        return lambda array: jax.device_put(_for_jax(array), device)
    if not isinstance(device, (str, getattr(sys.modules.get("torch"), "device", str))):
        kinds = "a torch device, a JAX device or sharding, or a function"
        raise TypeError(f"device must be {kinds}: {device!r}")
    torch = need("torch", "torch")
    try:
        device = torch.device(device)
    except RuntimeError as error:
        raise ValueError(f"{device!r} is not a torch device: {error}") from None
    cuda = device.type == "cuda"
    if cuda and not torch.cuda.is_available():
        raise ValueError(f"device is {device}, but torch finds no CUDA device")
    if cuda and device.index is None:  # The current device is a property of the calling thread.
        device = torch.device("cuda", torch.cuda.current_device())

    def move(array: Any) -> Any:
        if not is_tensor(array):
            array = torch.from_numpy(np.require(array, array.dtype.newbyteorder("="), ["C", "W"]))
        if cuda and array.is_cpu and array.layout == torch.strided:
            return _copy_to_cuda(array, device)
        return array.to(device)

    return move


def _for_jax(array: Any) -> Any:
    """Return an array that JAX takes. By default it cuts integers to 32 bits, and says nothing."""
    array = array.numpy() if is_tensor(array) else array
    if isinstance(array, np.ndarray) and array.dtype.kind in "iu" and array.size:
        dtype = sys.modules["jax"].dtypes.canonicalize_dtype(array.dtype)
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        if dtype != array.dtype and not low <= int(array.min()) <= int(array.max()) <= high:
            raise ValueError(
                f"an array of {array.dtype} has values that do not fit JAX's {dtype}. Leave it out "
                "before to_device, or turn on jax_enable_x64"
            )
    return array


@functools.cache
def _copy_stream(device: Any) -> Any:
    return sys.modules["torch"].cuda.Stream(device)


def _copy_to_cuda(tensor: Any, device: Any) -> Any:
    """Copy from pinned memory on a side stream, as only that overlaps with the model's kernels."""
    torch = sys.modules["torch"]
    cuda, stream = torch.cuda, _copy_stream(device)
    orders = torch.contiguous_format, torch.channels_last, torch.channels_last_3d
    if not any(tensor.is_contiguous(memory_format=order) for order in orders):
        tensor = tensor.contiguous()  # Pinning keeps the strides, and fails if elements overlap.
    # A new thread's device is 0. Leaving a stream's block there would make a context on that GPU.
    with cuda.device(device), cuda.stream(stream):
        moved = tensor.pin_memory().to(device, non_blocking=True)
    stream.synchronize()  # After this, any thread or stream may read the tensor.
    moved.record_stream(cuda.current_stream(device))  # For the stages that follow on this thread.
    return moved


def hand_over(leaves: Iterable[tuple[Any, Any]]) -> None:
    """Make an element's CUDA tensors safe on the caller's stream, whichever thread made them.

    torch reuses freed memory at once, unless it is told of each other stream that may read it.
    """
    if not (torch := sys.modules.get("torch")):
        return
    streams: dict[Any, Any] = {}
    for _, leaf in leaves:
        if is_tensor(leaf) and leaf.is_cuda and is_plain_tensor(leaf):
            if (device := leaf.device) not in streams:
                streams[device] = stream = torch.cuda.current_stream(device)
                # A map after `to_device` on a background thread has queued its work there.
                if stream != (default := torch.cuda.default_stream(device)):
                    stream.wait_stream(default)
            leaf.record_stream(streams[device])
