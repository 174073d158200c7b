"""`mooncake.store` on a kvmesh cluster. Failures are return codes, and their causes are logged."""

from collections.abc import Sequence
from itertools import chain, compress, islice
from typing import cast

from kvmesh._memory import Integers
from kvmesh._native import Lookup, Pieces
from kvmesh._native import Value as BufferHandle
from kvmesh.compat._codes import (
    INVALID,
    NOT_FOUND,
    READ_LAPSED,
    code_per_key,
    one_code,
    with_failures,
)
from kvmesh.compat._common import on_error, report
from kvmesh.compat._types import (
    Descriptor,
    MemoryDescriptor,
    MooncakeHostMemAllocator,
    ObjectDataType,
    ReplicaDescriptor,
    ReplicaStatus,
    ReplicateConfig,
    SoftPinAction,
)
from kvmesh.compat._writes import Writes
from kvmesh.errors import InvalidError

__all__ = [
    "BufferHandle",
    "Descriptor",
    "MemoryDescriptor",
    "MooncakeDistributedStore",
    "MooncakeHostMemAllocator",
    "ObjectDataType",
    "ReplicaDescriptor",
    "ReplicaStatus",
    "ReplicateConfig",
    "SoftPinAction",
]

_MAX_KEY_BYTES = 1024

Nested = Sequence[Sequence[Sequence[int]]]


class MooncakeDistributedStore(Writes):
    """A client, which may also lend memory. A read into a buffer returns the bytes read."""

    def __init__(self) -> None:
        super().__init__()
        self._sessions: dict[str, Lookup] = {}

    def get(self, key: str) -> bytes:
        """Read a value. A miss is empty."""
        return self.get_batch([key])[0]

    @on_error(lambda _error, _store, keys: [b""] * len(keys))
    def get_batch(self, keys: Sequence[str]) -> list[bytes]:
        """Read values. A miss is empty."""
        results = self._client.get_many(keys)
        for at, error in results.errors.items():
            report(error)
            results.values[at] = b""
        return cast(list[bytes], results.values)

    def get_buffer(self, key: str) -> BufferHandle | None:
        """Read a value into a handle that has the buffer protocol."""
        return self.batch_get_buffer([key])[0]

    @on_error(lambda _error, _store, keys: [None] * len(keys))
    def batch_get_buffer(self, keys: Sequence[str]) -> list[BufferHandle | None]:
        """Read values into handles. A miss is None."""
        handles, errors, _ = self._client._core.get_buffers(keys)
        for error in set(errors.values()):
            report(error)
        return handles

    def _load(
        self, keys: Sequence[str], targets: Pieces, offsets: Integers | None = None
    ) -> list[int]:
        results = self._client.get_many_into(keys, targets, offsets=offsets)
        return with_failures(results.values, results)

    @one_code
    def get_into(self, key: str, buffer_ptr: int, size: int) -> int:
        """Read a value to an address."""
        return self._load([key], Pieces([buffer_ptr], size))[0]

    @code_per_key
    def batch_get_into(
        self, keys: Sequence[str], buffer_ptrs: Integers, sizes: Integers
    ) -> list[int]:
        """Read each key to an address."""
        return self._load(keys, Pieces(buffer_ptrs, sizes))

    @code_per_key
    def batch_get_into_multi_buffers(
        self,
        keys: Sequence[str],
        all_buffer_ptrs: Integers,
        all_sizes: Integers,
        prefer_alloc_in_same_node: bool = False,
    ) -> list[int]:
        """Read each key into a list of pieces. The nearest replica is always preferred."""
        return self._load(keys, Pieces(all_buffer_ptrs, all_sizes))

    def get_into_ranges(
        self,
        buffer_ptrs: Sequence[int],
        all_keys: Sequence[Sequence[str]],
        all_dst_offsets: Nested,
        all_src_offsets: Nested,
        all_sizes: Nested,
    ) -> list[list[list[int]]]:
        """Read ranges of several objects into each buffer. Returns a result for each range; the
        ranges of one object succeed or fail together."""
        keys = list(chain.from_iterable(all_keys))
        sizes = list(chain.from_iterable(all_sizes))
        codes = [INVALID] * len(sizes)
        if len(buffer_ptrs) == len(all_dst_offsets) and len(keys) == len(sizes):
            rows = zip(buffer_ptrs, all_dst_offsets, strict=True)
            addresses = [[base + offset for offset in row] for base, each in rows for row in each]
            offsets = list(chain.from_iterable(all_src_offsets))
            codes = self._load_ranges(keys, addresses, sizes, offsets)
        pairs = zip(codes, sizes, strict=True)
        results = (list(row) if code >= 0 else [code] * len(row) for code, row in pairs)
        return [list(islice(results, len(rows))) for rows in all_sizes]

    @code_per_key
    def _load_ranges(
        self, keys: Sequence[str], addresses: Integers, sizes: Integers, offsets: Integers
    ) -> list[int]:
        return self._load(keys, Pieces(addresses, sizes), offsets)

    @code_per_key
    def batch_get_session_start(self, keys: Sequence[str]) -> list[int]:
        """Hold objects for ranged reads, and return 0 for each that exists."""
        lookup = self._lookup(keys)
        hits = lookup.hits
        self._sessions.update(dict.fromkeys(compress(keys, hits), lookup))
        return list(map((NOT_FOUND, 0).__getitem__, hits))

    def batch_get_into_multi_buffer_ranges(
        self,
        keys: Sequence[str],
        all_buffer_ptrs: Integers,
        all_sizes: Integers,
        all_src_offsets: Integers,
    ) -> list[int]:
        """Read each piece from its own offset in its key's object."""
        codes = self._load_ranges(keys, all_buffer_ptrs, all_sizes, all_src_offsets)
        if NOT_FOUND in codes:
            for at, key in enumerate(keys):
                if codes[at] == NOT_FOUND and key in self._sessions:
                    codes[at] = READ_LAPSED
        return codes

    def batch_get_session_end(self, keys: Sequence[str]) -> int:
        """End the holds of `batch_get_session_start`, each with the last of its keys."""
        for key in keys:
            self._sessions.pop(key, None)
        return 0

    def _lookup(self, keys: Sequence[str]) -> Lookup:
        try:
            return self._client.lookup(keys, prefix=False)
        except InvalidError:
            # One impossible key must not hide the others, so a NUL stands in for it.
            possible = [key if 0 < len(key.encode()) <= _MAX_KEY_BYTES else "\0" for key in keys]
            return self._client.lookup(possible, prefix=False)

    def is_exist(self, key: str) -> int:
        """Return 1 and hold the object, or return 0."""
        return self.batch_is_exist([key])[0]

    # LMCache takes a negative code for a hit, so a failure must be a miss.
    @on_error(lambda _error, _store, keys: [0] * len(keys))
    def batch_is_exist(self, keys: Sequence[str]) -> list[int]:
        """Return 1 or 0 for each key, and hold the hits for `KVMESH_HOLD`."""
        lookup = self._lookup(keys)
        lookup.detach()
        return lookup.hits

    @on_error(lambda _error, _store, keys: [0] * len(keys))
    def batch_probe_key(self, keys: Sequence[str]) -> list[int]:
        """Return 1 or 0 for each key, and hold nothing."""
        found, errors, _ = self._client._core.exists(keys)
        for error in set(errors.values()):
            report(error)
        return list(map(int, found))

    @one_code
    def get_size(self, key: str) -> int:
        """Return an object's size."""
        return self._client.stat(key).size

    def get_replica_desc(self, key: str) -> list[ReplicaDescriptor]:
        """Describe an object's copies."""
        return self.batch_get_replica_desc([key]).get(key, [])

    @on_error(lambda *_, **__: {})
    def batch_get_replica_desc(self, keys: Sequence[str]) -> dict[str, list[ReplicaDescriptor]]:
        """Describe the copies of those keys that exist."""
        return {
            key: [
                ReplicaDescriptor(it.tier, Descriptor(info.size, it.address))
                for it in info.replicas
            ]
            for key, info in zip(keys, self._client.stat_many(keys).values, strict=True)
            if info is not None
        }
