"""The puts and removals of a `MooncakeDistributedStore`."""

import re
from collections.abc import Sequence

from kvmesh import _memory
from kvmesh._client import Pin
from kvmesh._memory import Integers, Memory
from kvmesh._native import Pieces
from kvmesh.compat._codes import NOT_FOUND, code_per_key, one_code, with_failures
from kvmesh.compat._setup import Connection
from kvmesh.compat._types import ReplicateConfig
from kvmesh.errors import HeldError, InvalidError

_DEFAULTS = ReplicateConfig()
_KEYS_PER_REMOVAL = 65_536

Config = ReplicateConfig | None


def _first_failure(codes: list[int]) -> int:
    return next(filter(None, codes), 0)


class Writes(Connection):
    """A put returns 0, also if the key is in use. An upsert replaces the key's object."""

    def _store(
        self, keys: Sequence[str], values: Pieces, config: Config, replace: bool = False
    ) -> list[int]:
        config = config or _DEFAULTS
        if 0 in (sizes := values.sizes()) and len(sizes) == len(keys):
            # `get` could not tell an empty value from a miss, so it is refused like an empty key.
            keys = [key if size else "" for key, size in zip(keys, sizes, strict=True)]
        pin: Pin = "hard" if config.with_hard_pin else "soft" if config.with_soft_pin else "none"
        results = self._client.put_many(
            keys,
            values,
            groups=config.group_ids,
            replicas=config.replica_num,
            replace=replace,
            pin=pin,
            near=config.preferred_segment or next(iter(config.preferred_segments), None),
        )
        return with_failures([0] * len(keys), results)

    @one_code
    def put(self, key: str, value: Memory, config: Config = None) -> int:
        """Store a bytes-like value."""
        return self._store([key], _memory.of_one(value), config)[0]

    @one_code
    def put_parts(self, key: str, *parts: Memory, config: Config = None) -> int:
        """Store several bytes-like parts as one value."""
        return self._store([key], _memory.of_one(parts), config)[0]

    @one_code
    def put_batch(
        self, keys: Sequence[str], values: Sequence[Memory], config: Config = None
    ) -> int:
        """Store bytes-like values, and return the first failure's code."""
        return _first_failure(self._store(keys, _memory.of_batch(values), config))

    @one_code
    def put_from(self, key: str, buffer_ptr: int, size: int, config: Config = None) -> int:
        """Store `size` bytes from an address."""
        return self._store([key], Pieces([buffer_ptr], size), config)[0]

    @one_code
    def put_from_with_metadata(
        self,
        key: str,
        buffer_ptr: int,
        metadata_buffer_ptr: int,
        size: int,
        metadata_size: int,
        config: Config = None,
    ) -> int:
        """Store the metadata followed by the buffer."""
        value = Pieces([[metadata_buffer_ptr, buffer_ptr]], [[metadata_size, size]])
        return self._store([key], value, config)[0]

    @code_per_key
    def batch_put_from(
        self, keys: Sequence[str], buffer_ptrs: Integers, sizes: Integers, config: Config = None
    ) -> list[int]:
        """Store each key from an address."""
        return self._store(keys, Pieces(buffer_ptrs, sizes), config)

    @code_per_key
    def batch_put_from_multi_buffers(
        self,
        keys: Sequence[str],
        all_buffer_ptrs: Integers,
        all_sizes: Integers,
        config: Config = None,
    ) -> list[int]:
        """Store each key from a list of pieces."""
        return self._store(keys, Pieces(all_buffer_ptrs, all_sizes), config)

    @one_code
    def upsert(self, key: str, value: Memory, config: Config = None) -> int:
        """Replace, like `put`."""
        return self._store([key], _memory.of_one(value), config, replace=True)[0]

    @one_code
    def upsert_parts(self, key: str, *parts: Memory, config: Config = None) -> int:
        """Replace, like `put_parts`."""
        return self._store([key], _memory.of_one(parts), config, replace=True)[0]

    @one_code
    def upsert_batch(
        self, keys: Sequence[str], values: Sequence[Memory], config: Config = None
    ) -> int:
        """Replace, like `put_batch`."""
        return _first_failure(self._store(keys, _memory.of_batch(values), config, replace=True))

    @one_code
    def upsert_from(self, key: str, buffer_ptr: int, size: int, config: Config = None) -> int:
        """Replace, like `put_from`."""
        return self._store([key], Pieces([buffer_ptr], size), config, replace=True)[0]

    @code_per_key
    def batch_upsert_from(
        self, keys: Sequence[str], buffer_ptrs: Integers, sizes: Integers, config: Config = None
    ) -> list[int]:
        """Replace, like `batch_put_from`."""
        return self._store(keys, Pieces(buffer_ptrs, sizes), config, replace=True)

    @code_per_key
    def batch_upsert_from_multi_buffers(
        self,
        keys: Sequence[str],
        all_buffer_ptrs: Integers,
        all_sizes: Integers,
        config: Config = None,
    ) -> list[int]:
        """Replace, like `batch_put_from_multi_buffers`."""
        return self._store(keys, Pieces(all_buffer_ptrs, all_sizes), config, replace=True)

    def remove(self, key: str, force: bool = False) -> int:
        """Remove an object. One that a lookup holds needs `force`."""
        return self.batch_remove([key], force)[0]

    @code_per_key
    def batch_remove(self, keys: Sequence[str], force: bool = False) -> list[int]:
        """Remove objects, and return a code for each."""
        results = self._client.remove_many(keys, held=force)
        return with_failures(list(map((NOT_FOUND, 0).__getitem__, results.values)), results)

    @one_code
    def remove_by_regex(self, regex_pattern: str, force: bool = False) -> int:
        """Remove the objects in whose keys the pattern occurs, and return their number."""
        try:
            pattern = re.compile(regex_pattern)
        except re.error as error:
            raise InvalidError(f"{regex_pattern!r} is no regular expression: {error}") from None
        keys, removed = list(filter(pattern.search, self._client.keys())), 0
        for first in range(0, len(keys), _KEYS_PER_REMOVAL):
            results = self._client.remove_many(keys[first : first + _KEYS_PER_REMOVAL], held=force)
            removed += sum(results.values)
            for failure in results.errors.values():
                if not isinstance(failure, HeldError):
                    raise failure
        return removed

    @one_code
    def remove_all(self, force: bool = False) -> int:
        """Remove all objects of this tenant, and return their number."""
        return self._client.clear() if force else self.remove_by_regex("")
