"""All that the core knows of torch and JAX. Neither is imported before it is needed."""

import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from .errors import UnstorableError, need


def is_tensor(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def is_plain_tensor(value: Any) -> bool:
    torch = sys.modules.get("torch")
    if not torch or type(value) not in (torch.Tensor, torch.nn.Parameter):
        return False
    special = value.is_quantized or value.is_meta or value.is_nested
    return bool(value.layout == torch.strided and not special)


def is_jax(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("jax"), "Array", ()))


def is_array(value: object) -> bool:
    return isinstance(value, np.ndarray) or is_tensor(value) or is_jax(value)


def dtype_name(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")


def stack(arrays: Sequence[Any], shape: tuple[int, ...], fill: Any) -> Any:
    """Stack tensors or JAX arrays, padding each at its end to `shape`."""
    if is_jax(arrays[0]):
        jnp = need("jax.numpy", "jax")
        if any(a.shape != shape for a in arrays):
            gaps = [[(0, n - m) for n, m in zip(shape, a.shape, strict=True)] for a in arrays]
            arrays = [
                jnp.pad(a, g, constant_values=fill) for a, g in zip(arrays, gaps, strict=True)
            ]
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
    torch = sys.modules["torch"]
    if not is_plain_tensor(tensor):
        raise UnstorableError(
            "a sharded, sparse, quantized or meta tensor cannot be stored. Make it a dense "
            "tensor, or let its own library write it through its.External"
        )
    dense = tensor.detach().resolve_conj().resolve_neg()
    dense = dense.to("cpu", copy=copy, memory_format=torch.contiguous_format).contiguous()
    flat = dense.as_strided([dense.numel()], [1])
    parameter = type(tensor) is torch.nn.Parameter
    about = [dtype_name(tensor.dtype), list(tensor.shape), str(tensor.device)]
    return [*about, tensor.requires_grad, parameter], flat.view(torch.uint8).numpy()


def make_tensor(about: Sequence[Any], data: Any, place: bool = True) -> Any:
    """Undo `tensor_parts`. With `place`, a tensor goes back to its device if that is here."""
    torch = need("torch", "torch")
    name, shape, device, requires_grad, parameter = about
    dtype = vars(torch)[name]
    flat = torch.from_numpy(data).view(dtype) if len(data) else torch.empty(0, dtype=dtype)
    tensor, device = flat.reshape(shape), torch.device(device)
    if place and device.type != "cpu" and torch.get_device_module(device).is_available():
        present = (device.index or 0) < torch.get_device_module(device).device_count()
        tensor = tensor.to(device if present else device.type)
    if parameter:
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
            "a JAX array that is spread over several hosts cannot be stored. "
            "Let Orbax write it through its.External"
        )
    where, sharding = None, array.sharding
    if isinstance(sharding, jax.sharding.NamedSharding):
        mesh = sharding.mesh
        explicit = [kind == jax.sharding.AxisType.Explicit for kind in mesh.axis_types]
        where = [mesh.device_ids.tolist(), list(mesh.axis_names), explicit, list(sharding.spec)]
    elif array.committed:
        where = [min(device.id for device in array.devices())]
    return [generator, bool(array.weak_type), where], np.asarray(array)


def make_jax(about: Sequence[Any], values: Any, place: bool = True) -> Any:
    """Undo `jax_parts`. With `place`, an array goes back to its devices if those are here."""
    jax = need("jax", "jax")
    generator, weak, where = about
    devices, target = {device.id: device for device in jax.devices()}, None
    if place and where and set(np.ravel(where[0]).tolist()) <= devices.keys():
        target = np.vectorize(devices.get, otypes=[object])(where[0])[()]
        if len(where) > 1:
            kind = jax.sharding.AxisType
            kinds = tuple(kind.Explicit if explicit else kind.Auto for explicit in where[2])
            mesh = jax.sharding.Mesh(target, tuple(where[1]), axis_types=kinds)
            target = jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec(*where[3]))
    with jax.enable_x64(jax.config.jax_enable_x64 or values.dtype.itemsize >= 8):
        array = jax.device_put(values.item() if weak and not values.ndim else values, target)
    if weak and array.dtype != values.dtype:
        array = jax.device_put(values, target)
    return jax.random.wrap_key_data(array, impl=generator) if generator else array


def placed_like(value: Any, model: Any) -> Any:
    """Put an array where `model` is."""
    if is_tensor(value) and is_tensor(model):
        return value.to(model.device)
    if is_jax(value) and is_jax(model) and model.committed:
        source = value if model.is_fully_addressable else jax_parts(value)[1]
        return sys.modules["jax"].device_put(source, model.sharding)
    return value


def refill_parameter(present: Any, saved: Any) -> bool:
    """Copy into a tensor that is being trained, as an optimizer holds that very object."""
    trained = is_tensor(present) and is_tensor(saved) and present.requires_grad and present.is_leaf
    if trained := trained and (present.shape, present.dtype) == (saved.shape, saved.dtype):
        present.detach().copy_(saved.detach())
    return bool(trained)


def places_its_state(item: object) -> bool:
    """Whether `load_state_dict` copies to the right device, so that a copy there is a waste."""
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(item, torch.nn.Module | torch.optim.Optimizer)


def pytree_node(value: Any) -> tuple[dict[str, Any], Callable[[list[Any]], Any]] | None:
    """Take apart an instance of a class that is registered with JAX."""
    jax = sys.modules.get("jax")
    if jax is None or value is None or isinstance(value, dict | list | tuple):
        return None
    pairs, shape = jax.tree.flatten_with_path(value, is_leaf=lambda part: part is not value)
    children = {jax.tree_util.keystr(path, simple=True): child for path, child in pairs}
    return None if jax.tree_util.treedef_is_leaf(shape) else (children, shape.unflatten)


# Devices


def mover(device: Any) -> Callable[[Any], Any]:
    """Return a function that puts one array on a torch device, or a JAX device or sharding."""
    jax = sys.modules.get("jax")
    if jax and isinstance(device, jax.Device | jax.sharding.Sharding):
        if isinstance(device, jax.sharding.Sharding) and not device.is_fully_addressable:
            return lambda array: jax.make_array_from_process_local_data(device, np.asarray(array))
        return lambda array: jax.device_put(array.numpy() if is_tensor(array) else array, device)
    if not isinstance(device, (str, getattr(sys.modules.get("torch"), "device", str))):
        raise TypeError(
            f"device must be a torch device, a JAX device or sharding, or a function: {device!r}"
        )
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
        if cuda and array.is_cpu:
            return array.pin_memory().to(device, non_blocking=True)
        return array.to(device)

    return move


# torch's global generators


def torch_generator() -> Any:
    """torch's CPU generator, or None where torch is not installed."""
    try:
        return need("torch", "torch").default_generator
    except ImportError:
        return None


def torch_rng_state(cuda: bool) -> dict[str, bytes]:
    torch = sys.modules.get("torch")
    states = {"cpu": torch.get_rng_state()} if torch else {}
    if torch and cuda and torch.cuda.is_initialized():
        states["cuda"] = torch.cuda.get_rng_state()
    return {device: state.numpy().tobytes() for device, state in states.items()}


def set_torch_rng_state(states: dict[str, bytes]) -> None:
    if states and torch_generator() is not None:
        torch = sys.modules["torch"]
        for device, data in states.items():
            state = torch.frombuffer(bytearray(data), dtype=torch.uint8)
            if device == "cpu":
                torch.set_rng_state(state)
            elif torch.cuda.is_available():
                torch.cuda.set_rng_state(state)
