"""The puts and removals of a `MooncakeDistributedStore`."""

import re
from collections.abc import Sequence

from kvmesh import _memory
from kvmesh._client import Client, Pin
from kvmesh._memory import Integers, Memory
from kvmesh._native import Pieces
from kvmesh._results import Results
from kvmesh.compat._codes import NOT_FOUND, code_per_key, one_code
from kvmesh.compat._keys import Key, Keys, empty_keys_missing, key_text, key_texts
from kvmesh.compat._setup import Connection
from kvmesh.compat._types import ReplicateConfig
from kvmesh.errors import HeldError, InvalidError, NoSpaceError

_DEFAULTS = ReplicateConfig()
_EMPTY = InvalidError(
    "the value is empty and is not stored, as `get` could not tell it from a miss"
)
_KEYS_PER_REMOVAL = 65_536

Config = ReplicateConfig | None


def _first_failure(codes: list[int]) -> int:
    return next(filter(None, codes), 0)


def _check(config: ReplicateConfig) -> None:
    if config.soft_pin_ttl_ms is not None and not config.with_soft_pin:
        raise InvalidError("soft_pin_ttl_ms needs soft_pin_action = SoftPinAction.ENABLE")
    if config.nof_replica_num or config.dfs_replica_num:
        raise InvalidError(
            "nof_replica_num and dfs_replica_num must be 0; for disks, see `kvmesh store --disk`"
        )


class Writes(Connection):
    """A put returns 0, also if the key is in use. An upsert replaces the key's object."""

    def _store(
        self, keys: Keys, values: Pieces, config: Config, replace: bool = False
    ) -> list[int]:
        config = config or _DEFAULTS
        _check(config)
        texts, empty = key_texts(keys), []
        if 0 in (sizes := values.sizes()) and len(sizes) == len(keys):
            # An empty key makes the client refuse that object alone.
            empty = [at for at, size in enumerate(sizes) if size == 0]
            texts = [key if size else "" for key, size in zip(texts, sizes, strict=True)]
        pin: Pin = "hard" if config.with_hard_pin else "soft" if config.with_soft_pin else "none"

        def put(client: Client) -> Results[bool]:
            return client.put_many(
                texts,
                values,
                groups=config.group_ids,
                replicas=config.replica_num,
                replace=replace,
                pin=pin,
                near=config.preferred_segment or next(iter(config.preferred_segments), None),
            )

        results = put(self._client)
        if not results.errors:
            return [0] * len(keys)
        if NoSpaceError in map(type, results.errors.values()) and (
            (patient := self._link.client_for_joining_stores()) is not None
        ):
            results = put(patient)
        results.errors.update(dict.fromkeys(empty, _EMPTY))
        return self._with_failures([0] * len(keys), results.errors)

    def _store_unless_empty(
        self, key: Key, value: Pieces, config: Config, replace: bool = False
    ) -> int:
        """For the calls in which Mooncake skips an empty value, and returns 0."""
        if self._opened is not None and value.sizes() == [0]:
            self._report(_EMPTY)
            return 0
        return self._store([key], value, config, replace)[0]

    @one_code
    def put(self, key: Key, value: Memory, config: Config = None) -> int:
        """Store a bytes-like value."""
        return self._store([key], _memory.of_one(value), config)[0]

    @one_code
    def put_parts(self, key: Key, *parts: Memory, config: Config = None) -> int:
        """Store several bytes-like parts as one value."""
        return self._store_unless_empty(key, _memory.of_one(parts), config)

    @one_code
    def put_batch(self, keys: Keys, values: Sequence[Memory], config: Config = None) -> int:
        """Store bytes-like values, and return the first failure's code."""
        return _first_failure(self._store(keys, _memory.of_batch(values), config))

    @one_code
    def put_from(self, key: Key, buffer_ptr: int, size: int, config: Config = None) -> int:
        """Store `size` bytes from an address."""
        return self._store_unless_empty(key, Pieces([buffer_ptr], size), config)

    @one_code
    def put_from_with_metadata(
        self,
        key: Key,
        buffer_ptr: int,
        metadata_buffer_ptr: int,
        size: int,
        metadata_size: int,
        config: Config = None,
    ) -> int:
        """Store the metadata followed by the buffer."""
        value = Pieces([[metadata_buffer_ptr, buffer_ptr]], [[metadata_size, size]])
        return self._store_unless_empty(key, value, config)

    @code_per_key
    def batch_put_from(
        self, keys: Keys, buffer_ptrs: Integers, sizes: Integers, config: Config = None
    ) -> list[int]:
        """Store each key from an address."""
        return self._store(keys, Pieces(buffer_ptrs, sizes), config)

    @code_per_key
    def batch_put_from_multi_buffers(
        self,
        keys: Keys,
        all_buffer_ptrs: Integers,
        all_sizes: Integers,
        config: Config = None,
    ) -> list[int]:
        """Store each key from a list of pieces."""
        return self._store(keys, Pieces(all_buffer_ptrs, all_sizes), config)

    @one_code
    def upsert(self, key: Key, value: Memory, config: Config = None) -> int:
        """Replace, like `put`."""
        return self._store([key], _memory.of_one(value), config, replace=True)[0]

    @one_code
    def upsert_parts(self, key: Key, *parts: Memory, config: Config = None) -> int:
        """Replace, like `put_parts`."""
        return self._store_unless_empty(key, _memory.of_one(parts), config, replace=True)

    @one_code
    def upsert_batch(self, keys: Keys, values: Sequence[Memory], config: Config = None) -> int:
        """Replace, like `put_batch`."""
        return _first_failure(self._store(keys, _memory.of_batch(values), config, replace=True))

    @one_code
    def upsert_from(self, key: Key, buffer_ptr: int, size: int, config: Config = None) -> int:
        """Replace, like `put_from`."""
        return self._store_unless_empty(key, Pieces([buffer_ptr], size), config, replace=True)

    @code_per_key
    def batch_upsert_from(
        self, keys: Keys, buffer_ptrs: Integers, sizes: Integers, config: Config = None
    ) -> list[int]:
        """Replace, like `batch_put_from`."""
        return self._store(keys, Pieces(buffer_ptrs, sizes), config, replace=True)

    @code_per_key
    def batch_upsert_from_multi_buffers(
        self,
        keys: Keys,
        all_buffer_ptrs: Integers,
        all_sizes: Integers,
        config: Config = None,
    ) -> list[int]:
        """Replace, like `batch_put_from_multi_buffers`."""
        return self._store(keys, Pieces(all_buffer_ptrs, all_sizes), config, replace=True)

    def remove(self, key: Key, force: bool = False) -> int:
        """Remove an object. One that a lookup holds needs `force`."""
        return self.batch_remove([key], force)[0]

    @code_per_key
    def batch_remove(self, keys: Keys, force: bool = False) -> list[int]:
        """Remove objects, and return a code for each."""
        results = self._client.remove_many(keys := key_texts(keys), held=force)
        codes = list(map((NOT_FOUND, 0).__getitem__, results.values))
        return self._with_failures(codes, empty_keys_missing(keys, results.errors))

    @one_code
    def remove_by_regex(self, regex_pattern: Key, force: bool = False) -> int:
        """Remove the objects in whose keys the pattern occurs, and return their number."""
        try:
            pattern = re.compile(key_text(regex_pattern))
        except re.error as error:
            raise InvalidError(f"{regex_pattern!r} is no regular expression: {error}") from None
        keys, removed = list(filter(pattern.search, self._client.keys(away=True))), 0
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
