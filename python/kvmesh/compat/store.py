"""`mooncake.store` on a kvmesh cluster. Failures are return codes, and their causes are logged."""

from collections.abc import Sequence
from itertools import compress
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
)
from kvmesh.compat._common import on_error
from kvmesh.compat._keys import Key, Keys, empty_keys_missing, key_text, key_texts
from kvmesh.compat._ranges import Nested, Read, refused, well_formed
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


class MooncakeDistributedStore(Writes):
    """A client, which may also lend memory. A read into a buffer returns the bytes read."""

    def __init__(self) -> None:
        super().__init__()
        self._sessions: dict[str, Lookup] = {}

    def get(self, key: Key) -> bytes:
        """Read a value. A miss is empty."""
        return self.get_batch([key])[0]

    @on_error(lambda _error, _store, keys: [b""] * len(keys))
    def get_batch(self, keys: Keys) -> list[bytes]:
        """Read values. A miss is empty."""
        results = self._client.get_many(key_texts(keys))
        self._report_all(results.errors)
        for at in results.errors:
            results.values[at] = b""
        return cast(list[bytes], results.values)

    def get_buffer(self, key: Key) -> BufferHandle | None:
        """Read a value into a handle that has the buffer protocol."""
        return self.batch_get_buffer([key])[0]

    @on_error(lambda _error, _store, keys: [None] * len(keys))
    def batch_get_buffer(self, keys: Keys) -> list[BufferHandle | None]:
        """Read values into handles. A miss is None."""
        handles, errors, _ = self._client._core.get_buffers(key_texts(keys))
        self._report_all(errors)
        return handles

    def _load(self, keys: Keys, targets: Pieces, offsets: Integers | None = None) -> list[int]:
        results = self._client.get_many_into(keys := key_texts(keys), targets, offsets=offsets)
        if not results.errors:
            return results.values
        return self._with_failures(results.values, empty_keys_missing(keys, results.errors))

    @one_code
    def get_into(self, key: Key, buffer_ptr: int, size: int) -> int:
        """Read a value to an address."""
        return self._load([key], Pieces([buffer_ptr], size))[0]

    @code_per_key
    def batch_get_into(self, keys: Keys, buffer_ptrs: Integers, sizes: Integers) -> list[int]:
        """Read each key to an address."""
        return self._load(keys, Pieces(buffer_ptrs, sizes))

    @code_per_key
    def batch_get_into_multi_buffers(
        self,
        keys: Keys,
        all_buffer_ptrs: Integers,
        all_sizes: Integers,
        prefer_alloc_in_same_node: bool = False,
    ) -> list[int]:
        """Read each key into a list of pieces. The nearest replica is always preferred."""
        return self._load(keys, Pieces(all_buffer_ptrs, all_sizes))

    def get_into_ranges(
        self,
        buffer_ptrs: Sequence[int],
        all_keys: Sequence[Keys],
        all_dst_offsets: Nested,
        all_src_offsets: Nested,
        all_sizes: Nested,
    ) -> list[list[list[int]]]:
        """Read ranges of several objects into each buffer. Returns a result for each range."""
        results = refused(len(buffer_ptrs), all_keys, all_dst_offsets)
        parts = (all_keys, all_dst_offsets, all_src_offsets, all_sizes)
        registered = dict(self._opened.buffers) if self._opened else {}
        reads = list(well_formed(buffer_ptrs, parts, results, registered))
        # A range past its object's end fails the key's read, so the others are read again.
        if failed := self._read(reads):
            sizes = self._sizes([read.key for read in failed])
            pairs = zip(failed, sizes, strict=True)
            self._read([read.within(read.offsets, size) for read, size in pairs if size >= 0])
        return results

    def _read(self, reads: list[Read]) -> list[Read]:
        """Returns those that were refused as invalid."""
        reads = [read for read in reads if len(read.sizes) > 0]
        codes = self._load_ranges(
            [read.key for read in reads],
            [read.addresses for read in reads],
            [read.sizes for read in reads],
            [read.offsets for read in reads],
        )
        for read, code in zip(reads, codes, strict=True):
            read.finish(code)
        return [read for read, code in zip(reads, codes, strict=True) if code == INVALID]

    @code_per_key
    def _load_ranges(
        self, keys: Keys, addresses: Integers, sizes: Integers, offsets: Integers
    ) -> list[int]:
        return self._load(keys, Pieces(addresses, sizes), offsets)

    @code_per_key
    def batch_get_session_start(self, keys: Keys) -> list[int]:
        """Hold objects for ranged reads, and return 0 for each that exists."""
        lookup = self._lookup(keys := key_texts(keys))
        hits = lookup.hits
        self._sessions.update(dict.fromkeys(compress(keys, hits), lookup))
        return list(map((NOT_FOUND, 0).__getitem__, hits))

    def batch_get_into_multi_buffer_ranges(
        self,
        keys: Keys,
        all_buffer_ptrs: Integers,
        all_sizes: Integers,
        all_src_offsets: Integers,
    ) -> list[int]:
        """Read each piece from its own offset in its key's object."""
        codes = self._load_ranges(keys, all_buffer_ptrs, all_sizes, all_src_offsets)
        if NOT_FOUND in codes:
            for at, key in enumerate(keys):
                if codes[at] == NOT_FOUND and key_text(key) in self._sessions:
                    codes[at] = READ_LAPSED
        return codes

    def batch_get_session_end(self, keys: Keys) -> int:
        """End the holds of `batch_get_session_start`, each with the last of its keys."""
        for key in keys:
            self._sessions.pop(key_text(key), None)
        return 0

    def _lookup(self, keys: Sequence[str]) -> Lookup:
        try:
            return self._client.lookup(keys, prefix=False)
        except InvalidError:
            # One impossible key must not hide the others, so a NUL stands in for it.
            possible = [key if 0 < len(key.encode()) <= _MAX_KEY_BYTES else "\0" for key in keys]
            return self._client.lookup(possible, prefix=False)

    def is_exist(self, key: Key) -> int:
        """Return 1 and hold the object, or return 0."""
        return self.batch_is_exist([key])[0]

    # LMCache takes a negative code for a hit, so a failure must be a miss.
    @on_error(lambda _error, _store, keys: [0] * len(keys))
    def batch_is_exist(self, keys: Keys) -> list[int]:
        """Return 1 or 0 for each key, and hold the hits for `KVMESH_HOLD`."""
        lookup = self._lookup(key_texts(keys))
        lookup.detach()
        return lookup.hits

    @on_error(lambda _error, _store, keys: [0] * len(keys))
    def batch_probe_key(self, keys: Keys) -> list[int]:
        """Return 1 or 0 for each key, and hold nothing."""
        found, errors, _ = self._client._core.exists(key_texts(keys))
        self._report_all(errors)
        return list(map(int, found))

    def get_size(self, key: Key) -> int:
        """Return an object's size."""
        return self._sizes([key])[0]

    @code_per_key
    def _sizes(self, keys: Keys) -> list[int]:
        results = self._client.stat_many(keys := key_texts(keys))
        sizes = [info.size if info else 0 for info in results.values]
        return self._with_failures(sizes, empty_keys_missing(keys, results.errors))

    def get_replica_desc(self, key: Key) -> list[ReplicaDescriptor]:
        """Describe an object's copies."""
        return self.batch_get_replica_desc([key]).get(key_text(key), [])

    @on_error(lambda *_, **__: {})
    def batch_get_replica_desc(self, keys: Keys) -> dict[str, list[ReplicaDescriptor]]:
        """Describe the copies of those keys that exist."""
        results = self._client.stat_many(keys := key_texts(keys))
        self._report_all(results.errors)
        return {
            key: [
                ReplicaDescriptor(it.tier, Descriptor(info.size, it.address))
                for it in info.replicas
            ]
            for key, info in zip(keys, results.values, strict=True)
            if info is not None
        }
