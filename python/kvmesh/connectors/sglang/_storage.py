"""A HiCache storage backend, for every host layout."""

import difflib
import time
from collections import deque
from collections.abc import Callable, Mapping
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
from sglang.srt.observability.metrics_collector import StorageMetrics

from kvmesh import _memory
from kvmesh._native import Pieces
from kvmesh.connectors import _announcer
from kvmesh.connectors._cache import SETTINGS, Space
from kvmesh.connectors._logs import log
from kvmesh.connectors.sglang._connection import Connection
from kvmesh.connectors.sglang._engine import is_switching_roles
from kvmesh.connectors.sglang._keys import PoolKeys, unified_format
from kvmesh.errors import InvalidError

_KV = str(PoolName.KV)
# Flat copies of pages have their bytes in another order, so they are kept apart.
_FLAT = "flat"
_DRAFTS = (PoolName.DRAFT, PoolName.DRAFT_SWA)
# SGLang takes the samples at every step, or never.
_MOST_SAMPLES = 1024

# The pages of one call, and its speed in GiB/s.
_Samples = deque[tuple[int, float]]


def _settings(extra_config: Mapping[str, Any]) -> dict[str, Any]:
    """Our share of a dict that also has SGLang's keys. Misspellings stay in, to be refused."""
    return {
        name: value
        for name, value in extra_config.items()
        if difflib.get_close_matches(name, {*SETTINGS, _announcer.SETTING}, cutoff=0.8)
    }


def _coordinate(suffix: str) -> str:
    """The layers and heads that a unified key names. What comes before them hashes the model's
    path, so our namespace stands in for that."""
    return suffix[suffix.rindex("_L") + 1 :]


def _take(samples: _Samples) -> tuple[list[int], list[float]]:
    taken = [samples.popleft() for _ in range(len(samples))]
    return [pages for pages, _ in taken], [speed for _, speed in taken]


class KvmeshStorage(HiCacheStorage):
    """Objects are gathered from and scattered to the host pools themselves. A page of a pool is
    one object, or under unified keys one for each range of layers and group of heads."""

    rank_keyed_mha_drafts = True

    def __init__(self, storage_config: Any, _options: object = None) -> None:
        extra_config = storage_config.extra_config
        # SGLang reads this after making its backend. Without it, it would pass copies of pages.
        extra_config["interface_v1"] = 1
        self._config = storage_config
        self._connection = Connection(_settings(extra_config), storage_config.model_name or "")
        self._pools: dict[str, Any] = {}
        self._loads: _Samples = deque(maxlen=_MOST_SAMPLES)
        self._saves: _Samples = deque(maxlen=_MOST_SAMPLES)

    def register_mem_pool_host(self, mem_pool_host: Any) -> None:
        """Learn the KV pool, whose format is part of the namespace."""
        super().register_mem_pool_host(mem_pool_host)
        self._add_pool(_KV, mem_pool_host)
        self._connection.open(self._format(mem_pool_host))
        self._connection.announce(self._keys(_KV))

    def _format(self, pool: Any) -> dict[str, object]:
        config = self._config
        if config.unified_suffixes:
            layout = pool.page_unified_layout
            heads = (layout.head_num * config.tp_size, layout.heads_per_group)
            facts = unified_format(pool.page_size, *((0, 0) if layout.is_mla else heads))
            return facts | {"tag": pool.storage_format_tag}
        names = ("layout", "page_size", "head_num", "head_dim", "v_head_dim", "kv_cache_dim")
        facts = {name: getattr(pool, name, None) for name in (*names, "dtype")}
        if not config.unified_pool_plans:
            facts["ranks"] = [config.tp_size, config.pp_size, config.attn_cp_size, config.dcp_size]
        return facts | {"tag": pool.storage_format_tag}

    def register_mem_host_pool_v2(self, host_pool: Any, host_pool_name: str) -> None:
        """Learn one of a hybrid model's pools."""
        super().register_mem_host_pool_v2(host_pool, host_pool_name)
        self._add_pool(str(host_pool_name), host_pool)

    def _add_pool(self, name: str, pool: Any) -> None:
        if type(pool).__name__ == "PageInterleaveHostPool":
            raise InvalidError("KvmeshStorage cannot store a sharded KV cache; turn sharding off")
        self._pools[name] = pool
        self._connection.register(
            getattr(pool, "get_hybrid_pool_buffer", lambda: [pool.kv_buffer])()
        )

    @property
    def _kv_has_bytes(self) -> bool:
        """In some hybrid models the KV pool only hands out indices."""
        return self.mem_pool_host.kv_buffer is not None

    def _keys(self, pool: str) -> PoolKeys:
        config, pool = self._config, str(pool)
        if pool == _KV and config.unified_suffixes:
            return PoolKeys(pool, list(map(_coordinate, config.unified_suffixes)))
        if plan := (config.unified_pool_plans or {}).get(pool):
            # Every rank of a stage has these pages whole, so one object serves any number of them.
            ends = (_coordinate(plan.suffixes[0]), _coordinate(plan.suffixes[-1]))
            return PoolKeys(pool, ["..".join(ends)])
        mha_draft = pool in _DRAFTS and isinstance(self._pools[pool], MHATokenToKVPoolHost)
        shared = config.is_rank_replicated and pool != PoolName.MAMBA and not mha_draft
        rank = config.dcp_rank if shared else config.tp_rank
        return PoolKeys(pool, [f"{rank}.{config.pp_rank}.{config.attn_cp_rank}"])

    def _memory(self, pool: str, pages: int, indices: Any) -> tuple[Any, Any]:
        """The addresses and lengths of the pages' pieces, by page and part."""
        host_pool = self._pools[pool]
        if len(indices) != pages * l3_page_span(host_pool):
            raise InvalidError(f"{len(indices)} slots of the {pool} pool are not {pages} pages")
        meta = np.array(host_pool.get_page_buffer_meta(indices), np.int64)
        addresses, lengths = meta.reshape(2, pages, 1, -1)
        if pool == _KV and self._config.unified_suffixes:
            offsets, lengths = np.array(self._config.unified_chunk_spans, np.int64).T[..., None]
            return addresses + offsets, np.tile(lengths, (pages, 1, 1))
        return addresses, lengths

    def _copy(
        self,
        samples: _Samples,
        pool: str,
        pages: list[str],
        indices: Any,
        copy: Callable[[Space, Any, Any], list[bool]],
    ) -> list[bool]:
        if pool == _KV and not self._kv_has_bytes:
            return [True] * len(pages)
        if not pages or (space := self._connection.space()) is None:
            return [False] * len(pages)
        addresses, lengths = self._memory(pool, len(pages), indices)
        start = time.perf_counter()
        copied = copy(space, addresses, lengths)
        if any(copied):
            gibibytes = int(lengths[copied].sum()) / 2**30
            samples.append((sum(copied), gibibytes / (time.perf_counter() - start)))
        return copied

    def _load(self, pool: str, pages: list[str], indices: Any) -> list[bool]:
        def load(space: Space, addresses: Any, lengths: Any) -> list[bool]:
            keys, width = self._keys(pool), lengths.shape[2]
            targets = Pieces(addresses.reshape(-1, width), lengths.reshape(-1, width))
            return keys.whole(space.load(keys.of(pages), targets))

        return self._copy(self._loads, pool, pages, indices, load)

    def _save(self, pool: str, pages: list[str], indices: Any, extra_info: Any) -> list[bool]:
        def save(space: Space, addresses: Any, lengths: Any) -> list[bool]:
            parts = zip(addresses.swapaxes(0, 1).copy(), lengths.swapaxes(0, 1).copy(), strict=True)
            parent = next(reversed((extra_info and extra_info.prefix_keys) or []), None)
            return self._keys(pool).save(space, pages, [Pieces(*it) for it in parts], parent)

        return self._copy(self._saves, pool, pages, indices, save)

    def batch_exists(self, keys: list[str], extra_info: Any = None) -> int:
        """Return how many pages, from the first, are stored, and hold them for the read."""
        if not self._kv_has_bytes:
            return len(keys)
        return self._keys(_KV).prefix(self._connection.space(), keys)

    def batch_exists_v2(
        self, keys: list[str], pool_transfers: Any = None, extra_info: Any = None
    ) -> Any:
        """Return the prefixes that all pools can restore, and hold their pages."""
        kv_pages, space = self.batch_exists(keys), self._connection.space()
        hits = {_KV: kv_pages} if kv_pages else {}
        restorable = {*range(1, kv_pages + 1)}
        for transfer in pool_transfers or ():
            own = self._keys(transfer.name).restorable(space, keys[:kv_pages], transfer)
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
        return self._load(_KV, keys, host_indices)

    def batch_set_v1(
        self, keys: list[str], host_indices: Any, extra_info: Any = None
    ) -> list[bool]:
        """Store pages from the KV pool."""
        return self._save(_KV, keys, host_indices, extra_info)

    def batch_get_v2(self, transfers: Any, extra_info: Any = None) -> dict[str, list[bool]]:
        """Load pages into several pools."""
        return {it.name: self._load(it.name, it.keys or [], it.host_indices) for it in transfers}

    def batch_set_v2(self, transfers: Any, extra_info: Any = None) -> dict[str, list[bool]]:
        """Store pages from several pools."""
        return {
            it.name: self._save(it.name, it.keys or [], it.host_indices, extra_info)
            for it in transfers
        }

    def exists(self, key: str) -> bool:
        """Say whether one page or tensor is stored."""
        space = self._connection.space()
        return self.batch_exists([key]) == 1 or self._keys(_FLAT).prefix(space, [key]) == 1

    def get(self, key: str, target_location: Any = None, target_sizes: Any = None) -> Any:
        """Load a tensor that `set` stored into `target_location`, and return that or None."""
        return self.batch_get([key], [target_location])[0]

    def batch_get(
        self, keys: list[str], target_locations: Any = None, target_sizes: Any = None
    ) -> Any:
        """Load several tensors."""
        if (space := self._connection.space()) is None:
            return [None] * len(keys)
        arrived = space.load(self._keys(_FLAT).of(keys), _memory.of_batch(target_locations))
        return [
            tensor if ok else None for tensor, ok in zip(target_locations, arrived, strict=True)
        ]

    def set(self, key: str, value: Any = None, *_: Any, **__: Any) -> bool:
        """Store a tensor."""
        return self.batch_set([key], [value])

    def batch_set(self, keys: list[str], values: Any = None, *_: Any, **__: Any) -> bool:
        """Store several tensors."""
        if (space := self._connection.space()) is None:
            return False
        return all(self._keys(_FLAT).save(space, keys, [_memory.of_batch(values)], None))

    def get_stats(self) -> Any:
        """Hand over the size and speed of each load and save since the last call."""
        (loaded, load_speeds), (saved, save_speeds) = _take(self._loads), _take(self._saves)
        return StorageMetrics(loaded, saved, load_speeds, save_speeds)

    def clear(self) -> None:
        """Remove this model's pages from the store, for every server that shares them."""
        # SGLang also clears when a server changes its role, which must not cost the others.
        if is_switching_roles():
            return
        if (space := self._connection.space()) is None:
            log.warning("kvmesh is off, so it cleared nothing; use `kvmesh namespace clear`")
        else:
            space.clear()

    def close(self) -> None:
        """Disconnect."""
        self._connection.close()
