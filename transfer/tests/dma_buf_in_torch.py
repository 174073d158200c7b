"""Exports parts of a PyTorch tensor as dma-bufs, as kvmesh does when it registers GPU memory.

It needs no NIC. PYTORCH_CUDA_ALLOC_CONF chooses the allocator: see scripts/test-gpu-targets.
"""

import ctypes
import mmap
import os
import sys

import torch

CHUNK_BYTES = 1 << 30
HANDLE_TYPE_DMA_BUF = 1


def export(address: int, length: int) -> int:
    """Return CUDA's status for an export of the pages that hold a range."""
    lead = address % mmap.PAGESIZE
    size = -(-(lead + length) // mmap.PAGESIZE) * mmap.PAGESIZE
    descriptor = ctypes.c_int(-1)
    status: int = ctypes.CDLL("libcuda.so.1").cuMemGetHandleForAddressRange(
        ctypes.byref(descriptor),
        ctypes.c_uint64(address - lead),
        ctypes.c_size_t(size),
        HANDLE_TYPE_DMA_BUF,
        ctypes.c_uint64(0),
    )
    if status == 0:
        os.close(descriptor.value)
    return status


def main() -> int:
    """Export each chunk of a view that starts and ends inside its allocation."""
    block = torch.zeros(3 * CHUNK_BYTES, dtype=torch.uint8, device="cuda")
    view = block[(5 << 20) + 512 : -(7 << 20)]
    statuses = [
        export(view.data_ptr() + offset, min(CHUNK_BYTES, view.numel() - offset))
        for offset in range(0, view.numel(), CHUNK_BYTES)
    ]
    print(f"{os.environ.get('PYTORCH_CUDA_ALLOC_CONF')}: CUDA's status for each chunk: {statuses}")
    return int(any(statuses))


if __name__ == "__main__":
    sys.exit(main())
