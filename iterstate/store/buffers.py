"""The memory into which background saves copy arrays, which is kept from one save to the next.

Copying into new memory takes several times as long, because the system has to map and clear it.
"""

import contextlib
import sys
import weakref
from typing import Any, NamedTuple, TypeAlias

import numpy as np

SMALLEST_BYTES = 1 << 16  # A smaller array is not worth a buffer.

_Kind: TypeAlias = tuple[int, bool]  # A buffer's size in bytes, and whether it is for a GPU.


class _Loan(NamedTuple):
    kind: _Kind
    memory: Any
    view: "weakref.ref[Any]"  # It is alive for as long as anything can read the copy.


class Buffers:
    """The buffers of one saver. One save at a time uses them, but any thread may drop them.

    A copy is never handed back. Its buffer becomes spare once nothing refers to the copy or to any
    part of it, so even an upload that outlives a failed save goes on reading the right bytes.
    """

    def __init__(self) -> None:
        self._loans: list[_Loan] = []
        self._spare: dict[_Kind, list[Any]] = {}
        self._growth = 0  # The bytes that this save has allocated, less those that it has dropped.

    @property
    def is_empty(self) -> bool:
        return not (self._loans or self._spare)

    def collect(self) -> None:
        """Before a save, make the earlier ones' buffers spare. Let go of any that is still read."""
        loans, self._loans, self._growth = self._loans, [], 0
        for kind, memory, view in loans:
            if view() is None:
                self._spare.setdefault(kind, []).append(memory)

    def drop_spare(self) -> None:
        """Free the buffers for which a save had no use."""
        self._spare.clear()

    def copy_array(self, array: Any) -> Any:
        """Copy a NumPy array in C order, and return its bytes."""
        data = self._take(array.nbytes, False)
        np.copyto(np.ndarray(array.shape, array.dtype, data), array)
        return data

    def copy_tensor(self, tensor: Any) -> Any:
        """Return a contiguous copy of a plain tensor on the CPU. It is complete on return."""
        data = sys.modules["torch"].from_numpy(self._take(tensor.nbytes, tensor.is_cuda))
        return data.view(tensor.dtype).view(tensor.shape).copy_(tensor.detach())

    def drop_all(self) -> None:
        """Let go of all buffers. A save that is under way keeps its own until it is written."""
        self._loans, self._spare = [], {}

    def free(self) -> None:
        """Also have torch give up pinned memory. That calls CUDA, so it is not for a finalizer."""
        kinds = {*self._spare, *(loan.kind for loan in self._loans)}
        self.drop_all()
        if any(is_pinned for _, is_pinned in kinds):
            _empty_pinned_cache()

    def _take(self, size: int, is_pinned: bool) -> Any:
        if spare := self._spare.get(kind := (size, is_pinned)):
            memory = spare.pop()
        else:
            self._make_room(size)
            memory = _allocate(size, is_pinned)
        # Through a memoryview, or else NumPy would let slices refer to `memory` and not to `view`.
        view = np.frombuffer(memory.data, np.uint8)
        self._loans.append(_Loan(kind, memory, weakref.ref(view)))
        return view

    def _make_room(self, size: int) -> None:
        """Drop spare buffers as new ones are made, so that new shapes do not double the memory."""
        self._growth += size
        for (spare_size, _), spare in reversed(self._spare.items()):
            while spare and spare_size <= self._growth:
                spare.pop()
                self._growth -= spare_size


def _allocate(size: int, is_pinned: bool) -> Any:
    if is_pinned:
        torch = sys.modules["torch"]
        with contextlib.suppress(RuntimeError):  # The system limits how much can be pinned.
            return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True).numpy()
    return np.empty(size, np.uint8)


def _empty_pinned_cache() -> None:
    """torch keeps freed pinned memory for itself. Not every release can be told to give it up."""
    if empty := getattr(sys.modules["torch"]._C, "_host_emptyCache", None):
        empty()
