"""Finds a model's pools in GPU memory, and decides which objects each rank has of them."""

from typing import Any

from sglang.srt.mem_cache.hicache_storage import PoolName
from sglang.srt.mem_cache.hybrid_cache.linker_pool_assembler import (
    DevicePoolEntry,
    DevicePoolGroup,
    _mamba_device_pool_entry,
    _mha_device_pool_entry,
    resolve_hybrid_device_pool_group,
)
from sglang.srt.mem_cache.memory_pool import HybridLinearKVPool, MHATokenToKVPool, MLATokenToKVPool
from sglang.srt.mem_cache.swa_memory_pool import SWAKVPool
from sglang.srt.mem_cache.unified_cache.component_type import ComponentType

from kvmesh.connectors.sglang._device import DevicePool, SplitDevicePool
from kvmesh.connectors.sglang._keys import PoolKeys, unified_format
from kvmesh.errors import InvalidError


def _attention_pools(kvcache: Any) -> dict[Any, tuple[Any, dict[int, int]]]:
    """Each pool of K and V, with its buffer's index for each of its layers."""
    if type(kvcache) is SWAKVPool:
        full, window = (
            {layer: at for layer, (at, kind) in kvcache.layers_mapping.items() if kind == sliding}
            for sliding in (False, True)
        )
        return {
            PoolName.KV: (kvcache.full_kv_pool, full),
            PoolName.SWA: (kvcache.swa_kv_pool, window),
        }
    if type(kvcache) is HybridLinearKVPool:
        return {PoolName.KV: (kvcache.full_kv_pool, kvcache.full_attention_layer_id_mapping)}
    if type(kvcache) in (MHATokenToKVPool, MLATokenToKVPool):
        return {PoolName.KV: (kvcache, {layer: layer for layer in range(kvcache.layer_num)})}
    return {}


def _entry(name: Any, pool: Any, layers: dict[int, int], page_size: int) -> Any:
    if type(pool) is MHATokenToKVPool:
        return _mha_device_pool_entry(name, pool, layers, page_size)
    return DevicePoolEntry(
        name=name,
        indices_from_pool=name,
        device_pool=pool,
        components=[pool.kv_buffer],
        layer_mapping=layers,
        page_size=page_size,
        rows_are_pages=False,
        tp_replicated=True,
    )


def pool_group(params: Any, components: set[Any]) -> Any:
    """Describe the model's pools. SGLang does that only for some hybrid and sparse models, and
    raises a `ValueError` for those that neither it nor we know."""
    allocator, page_size = params.token_to_kv_pool_allocator, params.page_size
    kvcache = allocator.get_kvcache()
    pools = _attention_pools(kvcache)
    plain = all(type(it) in (MHATokenToKVPool, MLATokenToKVPool) for it, _ in pools.values())
    if not pools or not plain or params.mtp_draft_device_pools or params.sidecar_draft_device_pools:
        return resolve_hybrid_device_pool_group(
            kvcache=kvcache, page_size=page_size, params=params, components=components
        )
    entries = [_entry(name, pool, layers, page_size) for name, (pool, layers) in pools.items()]
    if ComponentType.MAMBA in components:
        entries.append(_mamba_device_pool_entry(allocator.state, kvcache.start_layer))
    layer_count = 1 + max(layer for entry in entries for layer in entry.layer_mapping)
    return DevicePoolGroup(entries, layer_count, page_size)


def _has_only_heads(entry: Any) -> bool:
    """Whether it holds K and V and nothing else, such as scales or a draft model's KV."""
    pool = entry.device_pool
    return type(pool) is MHATokenToKVPool and len(entry.kv_buffer) == 2 * pool.layer_num


def device_pools(
    group: Any, rank: int, ranks: int, head_partition: int | None
) -> tuple[dict[str, DevicePool], dict[str, object]]:
    """Return the pools of one of `ranks` tensor-parallel ranks, and the facts of their format.
    Keys are SGLang's unified ones, except for pools that only equal ranks can share."""
    pools: dict[str, DevicePool] = {}
    facts = unified_format(group.page_size, 0, 0)
    for entry in group.entries:
        name, source = str(entry.name), entry.device_pool
        if (layout := getattr(source, "kv_cache_layout", "nhd")) != "nhd":
            raise InvalidError(f"KvmeshLinker needs the nhd layout of the KV cache, not {layout}")
        layers = f"L0-{len(entry.layer_mapping)}"
        if group.rank_replicated or entry.tp_replicated:
            pools[name] = DevicePool(entry, PoolKeys(name, [layers]), saves=rank == 0)
        elif _has_only_heads(entry):
            heads = head_partition or source.head_num
            count, rest = divmod(source.head_num, heads)
            if rest:
                raise InvalidError(
                    f"head_partition: {heads} does not divide a rank's {source.head_num} KV heads"
                )
            keys = PoolKeys(name, [f"{layers}_H{rank * count + at}" for at in range(count)])
            pools[name] = (DevicePool if count == 1 else SplitDevicePool)(entry, keys, saves=True)
            own = unified_format(group.page_size, source.head_num * ranks, heads)
            facts |= own if entry.name == PoolName.KV else {name: own}
        else:
            pools[name] = DevicePool(entry, PoolKeys(name, [f"{rank}of{ranks}"]), saves=True)
    return pools, facts
