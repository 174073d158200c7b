"""The caller's buffers and tensors as `Pieces`. It never imports torch or NumPy."""

import sys
from collections.abc import Iterable, Sequence
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, Protocol, SupportsIndex, TypeAlias

from kvmesh._native import Pieces
from kvmesh.errors import InvalidError

if TYPE_CHECKING:
    from typing_extensions import Buffer


class Array(Protocol):
    """A NumPy array or a torch tensor."""

    def __array__(self) -> Any: ...


Memory: TypeAlias = "Buffer | Array"
"""Anything bytes-like, a NumPy array, or a torch tensor on the CPU or a GPU."""

Scattered: TypeAlias = "Memory | Sequence[Memory] | Pieces"
"""The memory of one object: a buffer, a list of them, or one row of raw addresses."""

Batch: TypeAlias = "Iterable[Memory | Sequence[Memory]] | Pieces"
"""The memory of several objects."""

Integers: TypeAlias = Array | Sequence[SupportsIndex] | Sequence[Sequence[SupportsIndex]]
"""A number for each key, or a row of numbers for each."""

# Set in a worker to the streams of the thread that it works for. None is the current device.
borrowed_streams: ContextVar[dict[int | None, int] | None] = ContextVar("streams", default=None)


def _cuda() -> Any:
    torch = sys.modules.get("torch")
    cuda = getattr(torch, "cuda", None)
    return cuda if cuda is not None and cuda.is_initialized() else None


def _current_stream(device: int | None) -> int:
    if (borrowed := borrowed_streams.get()) is not None:
        return borrowed.get(device, 0)
    if (cuda := _cuda()) is None:
        return 0
    # Given no device, torch first probes for every kind of accelerator.
    return int(cuda.current_stream(cuda.current_device() if device is None else device).cuda_stream)


def current_streams() -> dict[int | None, int]:
    """This thread's current torch stream on every GPU."""
    cuda = _cuda()
    devices = [] if cuda is None else [None, *range(cuda.device_count())]
    return {device: _current_stream(device) for device in devices}


def _describe(tensor: Any) -> tuple[int, int, int | None]:
    if not hasattr(tensor, "data_ptr"):
        kind = type(tensor).__name__
        raise TypeError(f"expected a bytes-like object, an array or a tensor, not {kind}")
    if tensor.device.type not in ("cpu", "cuda"):
        raise InvalidError(f"the tensor is on {tensor.device}; move it to the CPU or a CUDA device")
    if not tensor.is_contiguous():
        raise InvalidError("the tensor is not contiguous; pass a list of slices that are")
    stream = _current_stream(tensor.device.index) if tensor.is_cuda else None
    return tensor.data_ptr(), tensor.nbytes, stream


def of_batch(values: Batch) -> Pieces:
    """A row for each value."""
    return values if isinstance(values, Pieces) else Pieces._of(values, _describe)


def of_one(value: Scattered) -> Pieces:
    """One row."""
    return value if isinstance(value, Pieces) else Pieces._of((value,), _describe)


def stream_for(pieces: Pieces, chosen: int | None) -> int:
    """The CUDA stream whose queued work comes before a copy of `pieces`."""
    stream = pieces._stream if chosen is None else chosen
    return _current_stream(None) if stream is None else stream
