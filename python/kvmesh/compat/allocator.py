"""`mooncake.allocator`: GPU memory for PyTorch that other processes can map."""

from typing import Any, ClassVar

from kvmesh import _native

__all__ = ["NVLinkAllocator"]


class NVLinkAllocator:
    """Allocates CUDA VMM memory, which the `mnnvl` transport shares."""

    # PyTorch calls into an allocator for as long as any of its memory exists.
    _allocators: ClassVar[dict[str, Any]] = {}

    @classmethod
    def get_allocator(cls, device: object) -> Any:
        """Return a `CUDAPluggableAllocator`, for `torch.cuda.MemPool(it.allocator())`."""
        from torch.cuda.memory import CUDAPluggableAllocator

        allocator = CUDAPluggableAllocator(
            _native.__file__, "kvmesh_gpu_allocate", "kvmesh_gpu_free"
        )
        return cls._allocators.setdefault(str(device), allocator)
