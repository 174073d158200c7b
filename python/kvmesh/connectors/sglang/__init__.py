"""Connectors for SGLang, which loads either by this module's path and the name of the class.

`KvmeshLinker` reaches the KV cache in GPU memory. `KvmeshStorage` stands behind HiCache's host
memory.
"""

from typing import TYPE_CHECKING

from kvmesh.connectors.sglang._storage import KvmeshStorage

if TYPE_CHECKING:
    from kvmesh.connectors.sglang._linker import KvmeshLinker

__all__ = ["KvmeshLinker", "KvmeshStorage"]


def __getattr__(name: str) -> type:
    """The linker needs far more of SGLang than the storage backend, so it is imported on demand."""
    if name != "KvmeshLinker":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from kvmesh.connectors.sglang._linker import KvmeshLinker

    return KvmeshLinker
