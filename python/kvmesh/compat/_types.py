"""The small classes of `mooncake.store`."""

import contextlib
import ctypes
import enum
import mmap
from dataclasses import dataclass
from typing import Any, ClassVar


class SoftPinAction(enum.IntEnum):
    """What a put does about the soft pin."""

    PRESERVE = 0
    ENABLE = 1
    DISABLE = 2


class ObjectDataType(enum.IntEnum):
    """A label for what an object holds. kvmesh treats all kinds alike."""

    UNKNOWN = 0
    KVCACHE = 1
    TENSOR = 2
    WEIGHT = 3
    SAMPLE = 4
    ACTIVATION = 5
    GRADIENT = 6
    OPTIMIZER_STATE = 7
    METADATA = 8
    GENERAL = 9


class ReplicateConfig:
    """How a put stores its objects. Hosts probe for fields, so those of later Mooncake releases
    are absent, and setting one is an error."""

    __slots__ = (
        "data_type",
        "dfs_replica_num",
        "group_ids",
        "nof_replica_num",
        "prefer_alloc_in_same_node",
        "preferred_nof_segments",
        "preferred_segment",
        "preferred_segments",
        "replica_num",
        "soft_pin_action",
        "soft_pin_ttl_ms",
        "with_hard_pin",
    )

    def __init__(self) -> None:
        self.replica_num = 1
        self.soft_pin_action = SoftPinAction.PRESERVE
        # A soft pin lasts at least this long, as it never lapses.
        self.soft_pin_ttl_ms: int | None = None
        self.with_hard_pin = False
        self.data_type = ObjectDataType.UNKNOWN
        self.preferred_segment = ""
        self.preferred_segments: list[str] = []
        # The first copy goes to the writer's own host unless a segment is preferred.
        self.prefer_alloc_in_same_node = False
        self.group_ids: list[str] | None = None
        # kvmesh has neither tier, so a put refuses any count but 0.
        self.nof_replica_num = 0
        self.dfs_replica_num = 0
        self.preferred_nof_segments: list[str] = []

    def __setattr__(self, name: str, value: Any) -> None:
        if name.endswith(("_num", "_ms")) and value is not None and value < 0:
            raise TypeError(f"{name} must not be negative")
        super().__setattr__(name, value)

    @property
    def with_soft_pin(self) -> bool:
        """The spelling of earlier Mooncake releases."""
        return self.soft_pin_action == SoftPinAction.ENABLE

    @with_soft_pin.setter
    def with_soft_pin(self, pinned: bool) -> None:
        self.soft_pin_action = SoftPinAction.ENABLE if pinned else SoftPinAction.PRESERVE

    def __repr__(self) -> str:
        fields = ", ".join(f"{name}={getattr(self, name)!r}" for name in self.__slots__)
        return f"ReplicateConfig({fields})"


class ReplicaStatus(enum.IntEnum):
    """kvmesh shows a replica only once it is complete."""

    COMPLETE = 3


@dataclass(frozen=True)
class Descriptor:
    """A replica's size, and the address of its store."""

    size: int
    transport_endpoint: str


@dataclass(frozen=True)
class MemoryDescriptor:
    """A replica in memory."""

    buffer_descriptor: Descriptor


@dataclass(frozen=True)
class ReplicaDescriptor:
    """One copy of an object."""

    _tier: str
    _descriptor: Descriptor
    status: ReplicaStatus = ReplicaStatus.COMPLETE

    def is_memory_replica(self) -> bool:
        """Say whether it is in host or GPU memory."""
        return self._tier != "disk"

    def is_disk_replica(self) -> bool:
        """Say whether it is on a store's disk."""
        return self._tier == "disk"

    is_local_disk_replica = is_disk_replica

    def get_memory_descriptor(self) -> MemoryDescriptor:
        """Describe a replica in memory."""
        if not self.is_memory_replica():
            raise RuntimeError("the replica is on disk")
        return MemoryDescriptor(self._descriptor)


class MooncakeHostMemAllocator:
    """Page-aligned host memory, which outlives the allocator until it is freed."""

    _mappings: ClassVar[dict[int, mmap.mmap]] = {}

    def alloc(self, size: int) -> int:
        """Return the address of `size` zeroed bytes, or 0 if there is no room."""
        try:
            mapping = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        except (OSError, OverflowError, ValueError):
            return 0
        with contextlib.suppress(OSError):
            mapping.madvise(mmap.MADV_HUGEPAGE)
        address = ctypes.addressof(ctypes.c_ubyte.from_buffer(mapping))
        self._mappings[address] = mapping
        return address

    def free(self, address: int) -> int:
        """Free what `alloc` returned. Returns 0, or -1 for any other address."""
        return -1 if self._mappings.pop(address, None) is None else 0
