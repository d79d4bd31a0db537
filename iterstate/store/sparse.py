"""The stored form of torch's sparse tensors: the dense tensors that they are made of."""

import sys
import warnings
from collections.abc import Sequence
from typing import Any

from ..errors import CorruptError, need
from . import frameworks

# For each layout, the methods that give its indices and values. Those of COO do not coalesce it,
# which would change the order of later sums, and so their last bits.
_BY_ROWS = ("crow_indices", "col_indices", "values")
_BY_COLUMNS = ("ccol_indices", "row_indices", "values")
_PARTS = {
    "sparse_coo": ("_indices", "_values"),
    "sparse_csr": _BY_ROWS,
    "sparse_bsr": _BY_ROWS,
    "sparse_csc": _BY_COLUMNS,
    "sparse_bsc": _BY_COLUMNS,
}


def is_sparse(value: Any) -> bool:
    torch = sys.modules.get("torch")
    if not torch or type(value) not in (torch.Tensor, torch.nn.Parameter):
        return False
    return frameworks.dtype_name(value.layout) in _PARTS and not value.is_meta


def take_apart(tensor: Any) -> tuple[list[Any], list[Any]]:
    """Return a sparse tensor's description, and its indices and values."""
    layout = frameworks.dtype_name(tensor.layout)
    is_parameter = type(tensor) is sys.modules["torch"].nn.Parameter
    flags = tensor.is_sparse and tensor.is_coalesced(), tensor.requires_grad, is_parameter
    parts = [getattr(tensor.detach(), method)() for method in _PARTS[layout]]
    return [layout, list(tensor.shape), *flags], parts


def make(description: Sequence[Any], parts: Sequence[Any], place: Any = True) -> Any:
    """Rebuild a sparse tensor. `parts` and `place` hold the arguments of `make_tensor`."""
    torch = need("torch", "torch")
    layout, shape, is_coalesced, requires_grad, is_parameter = description
    dense = [frameworks.make_tensor(about, data, place) for about, data in parts]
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
