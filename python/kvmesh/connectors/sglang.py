"""An SGLang HiCache storage backend, for every host layout.

--hicache-storage-backend dynamic, with module_path "kvmesh.connectors.sglang" and class_name
"KvmeshStorage" in its extra config.
"""

import difflib
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from sglang.srt.mem_cache.hicache_storage import (
    HiCacheStorage,
    PoolHitPolicy,
    PoolName,
    PoolTransferResult,
    l3_page_span,
)
from sglang.srt.mem_cache.pool_host.mha import MHATokenToKVPoolHost
from sglang.srt.runtime_context import get_model

from kvmesh import _memory
from kvmesh._native import Pieces
from kvmesh.connectors._cache import SETTINGS, Cache
from kvmesh.errors import InvalidError

__all__ = ["KvmeshStorage"]

_KV = str(PoolName.KV)
# Flat copies of pages have their bytes in another order, so they are kept apart.
_FLAT = "flat"
_DRAFTS = (PoolName.DRAFT, PoolName.DRAFT_SWA)


def _settings(extra_config: Mapping[str, Any]) -> dict[str, Any]:
    """Our share of a dict that also has SGLang's keys. Misspellings stay in, to be refused."""
    return {
        name: value
        for name, value in extra_config.items()
        if difflib.get_close_matches(name, SETTINGS, cutoff=0.8)
    }


def _weights() -> list[Any]:
    try:
        model = get_model()
    except ValueError:
        # The storage layer is running without a server.
        return []
    return [model.revision, model.quantization]


def _restorable(transfer: Any, found: list[bool]) -> set[int]:
    """The lengths of prefix that a pool can restore, given which of its pages exist."""
    lengths = range(1, len(found) + 1)
    if transfer.hit_policy == PoolHitPolicy.TRAILING_PAGES:
        window = max(1, len(transfer.keys or ()))
        return {length for length in lengths if all(found[max(0, length - window) : length])}
    step = max(1, transfer.block_pages) if transfer.hit_policy == PoolHitPolicy.BLOCK_GROUPS else 1
    return set(itertools.takewhile(lambda length: found[length - 1], lengths[step - 1 :: step]))


class KvmeshStorage(HiCacheStorage):
    """Each page of each host pool is one object, gathered from and scattered to the pool itself."""

    rank_keyed_mha_drafts = True

    def __init__(self, storage_config: Any, _options: object = None) -> None:
        if storage_config.unified_suffixes or storage_config.unified_pool_plans:
            raise InvalidError(
                "KvmeshStorage has keys of its own; leave the unified key scheme off"
            )
        extra_config = storage_config.extra_config
        # SGLang reads this after making its backend. Without it, it would pass copies of pages.
        extra_config["interface_v1"] = 1
        self._config = storage_config
        self._cache = Cache(_settings(extra_config))
        self._pools: dict[str, Any] = {}
        self._buffers: set[int] = set()

    def register_mem_pool_host(self, mem_pool_host: Any) -> None:
        """Learn the KV pool, whose format names the namespace."""
        super().register_mem_pool_host(mem_pool_host)
        config, pool = self._config, mem_pool_host
        self._add_pool(_KV, pool)
        shape = ("page_size", "layer_num", "head_num", "head_dim", "v_head_dim", "kv_cache_dim")
        namespace = self._cache.namespace(
            "sglang",
            config.model_name or "",
            weights=_weights(),
            dtype=getattr(pool, "dtype", None),
            layout=[pool.layout, *(getattr(pool, name, None) for name in shape)],
            ranks=[config.tp_size, config.pp_size, config.attn_cp_size, config.dcp_size],
        )
        self._space = self._cache.space(namespace)

    def register_mem_host_pool_v2(self, host_pool: Any, host_pool_name: str) -> None:
        """Learn one of a hybrid model's pools."""
        super().register_mem_host_pool_v2(host_pool, host_pool_name)
        self._add_pool(str(host_pool_name), host_pool)

    def _add_pool(self, name: str, pool: Any) -> None:
        if type(pool).__name__ == "PageInterleaveHostPool":
            raise InvalidError("KvmeshStorage cannot store a sharded KV cache; turn sharding off")
        self._pools[name] = pool
        buffers = getattr(pool, "get_hybrid_pool_buffer", lambda: [pool.kv_buffer])()
        for storage in (buffer.untyped_storage() for buffer in buffers if buffer is not None):
            if storage.nbytes() > 0 and storage.data_ptr() not in self._buffers:
                self._buffers.add(storage.data_ptr())
                self._cache.register(Pieces([storage.data_ptr()], storage.nbytes(), storage))

    @property
    def _kv_has_bytes(self) -> bool:
        """In some hybrid models the KV pool only hands out indices."""
        return self.mem_pool_host.kv_buffer is not None

    def _keys(self, pool: str, pages: Sequence[str]) -> list[str]:
        config = self._config
        mha_draft = pool in _DRAFTS and isinstance(self._pools[pool], MHATokenToKVPoolHost)
        shared = config.is_rank_replicated and pool != PoolName.MAMBA and not mha_draft
        rank = config.dcp_rank if shared else config.tp_rank
        return [f"{page}/{pool}/{rank}.{config.pp_rank}.{config.attn_cp_rank}" for page in pages]

    def _pieces(self, pool: str, pages: int, indices: Any) -> Pieces:
        if pages == 0:
            return Pieces([], [])
        host_pool = self._pools[pool]
        if len(indices) != pages * l3_page_span(host_pool):
            raise InvalidError(f"{len(indices)} slots of the {pool} pool are not {pages} pages")
        addresses, lengths = np.array(host_pool.get_page_buffer_meta(indices), np.int64)
        return Pieces(addresses.reshape(pages, -1), lengths.reshape(pages, -1))

    def _save(self, pool: str, pages: list[str], sources: Pieces, extra_info: Any) -> list[bool]:
        before = (extra_info and extra_info.prefix_keys) or []
        parent = next(iter(self._keys(pool, before[-1:])), None)
        groups = [f"{page}/{pool}" for page in pages]
        return self._space.save(self._keys(pool, pages), sources, parent, groups)

    def batch_exists(self, keys: list[str], extra_info: Any = None) -> int:
        """Return how many pages, from the first, are stored, and hold them for the read."""
        if not self._kv_has_bytes:
            return len(keys)
        if (lookup := self._space.lookup(self._keys(_KV, keys))) is None:
            return 0
        lookup.detach()
        return lookup.prefix

    def _found(self, pool: str, pages: list[str]) -> list[bool]:
        hits = []
        if (lookup := self._space.lookup(self._keys(pool, pages), prefix=False)) is not None:
            lookup.detach()
            hits = list(map(bool, lookup.hits))
        return hits + [False] * (len(pages) - len(hits))

    def batch_exists_v2(
        self, keys: list[str], pool_transfers: Any = None, extra_info: Any = None
    ) -> Any:
        """Return the prefixes that all pools can restore, and hold their pages."""
        kv_pages = self.batch_exists(keys)
        hits = {_KV: kv_pages} if kv_pages else {}
        restorable = {*range(1, kv_pages + 1)}
        for transfer in pool_transfers or ():
            own = _restorable(transfer, self._found(transfer.name, keys[:kv_pages]))
            if own:
                hits[transfer.name] = max(own)
            # A second form of the KV pages is welcome, but not needed.
            if transfer.hit_policy != PoolHitPolicy.BLOCK_GROUPS:
                restorable &= own
        return PoolTransferResult(max(restorable, default=0), hits, sorted(restorable))

    def batch_get_v1(
        self, keys: list[str], host_indices: Any, extra_info: Any = None
    ) -> list[bool]:
        """Load pages into the KV pool."""
        if not self._kv_has_bytes:
            return [True] * len(keys)
        return self._space.load(self._keys(_KV, keys), self._pieces(_KV, len(keys), host_indices))

    def batch_set_v1(
        self, keys: list[str], host_indices: Any, extra_info: Any = None
    ) -> list[bool]:
        """Store pages from the KV pool."""
        if not self._kv_has_bytes:
            return [True] * len(keys)
        return self._save(_KV, keys, self._pieces(_KV, len(keys), host_indices), extra_info)

    def batch_get_v2(self, transfers: Any, extra_info: Any = None) -> dict[str, list[bool]]:
        """Load pages into several pools."""
        return {
            name: self._space.load(self._keys(name, pages), pieces)
            for name, pages, pieces in map(self._unpack, transfers)
        }

    def batch_set_v2(self, transfers: Any, extra_info: Any = None) -> dict[str, list[bool]]:
        """Store pages from several pools."""
        return {
            name: self._save(name, pages, pieces, extra_info)
            for name, pages, pieces in map(self._unpack, transfers)
        }

    def _unpack(self, transfer: Any) -> tuple[str, list[str], Pieces]:
        pages = transfer.keys or []
        return transfer.name, pages, self._pieces(transfer.name, len(pages), transfer.host_indices)

    def exists(self, key: str) -> bool:
        """Say whether one page or tensor is stored."""
        return self.batch_exists([key]) == 1 or self._found(_FLAT, [key])[0]

    def get(self, key: str, target_location: Any = None, target_sizes: Any = None) -> Any:
        """Load a tensor that `set` stored into `target_location`, and return that or None."""
        return self.batch_get([key], [target_location])[0]

    def batch_get(
        self, keys: list[str], target_locations: Any = None, target_sizes: Any = None
    ) -> Any:
        """Load several tensors."""
        arrived = self._space.load(self._keys(_FLAT, keys), _memory.of_batch(target_locations))
        return [
            tensor if ok else None for tensor, ok in zip(target_locations, arrived, strict=True)
        ]

    def set(self, key: str, value: Any = None, *_: Any, **__: Any) -> bool:
        """Store a tensor."""
        return self.batch_set([key], [value])

    def batch_set(self, keys: list[str], values: Any = None, *_: Any, **__: Any) -> bool:
        """Store several tensors."""
        return all(self._save(_FLAT, keys, _memory.of_batch(values), None))

    def clear(self) -> None:
        """Remove this model's pages from the store."""
        self._space.clear()

    def close(self) -> None:
        """Disconnect."""
        self._cache.close()
