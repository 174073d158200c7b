from unittest.mock import Mock

import pytest

pytest.importorskip("sglang", reason="needs SGLang: run scripts/test-hosts")

import torch
from sglang.srt.disaggregation import role_switch
from sglang.srt.distributed.device_communicators.mooncake_transfer_engine import (
    MooncakeTransferEngine,
)
from sglang.srt.mem_cache.hicache_storage import (
    HiCacheStorageConfig,
    HiCacheStorageExtraInfo,
    PoolHitPolicy,
    PoolName,
    PoolTransfer,
)
from sglang.srt.mem_cache.memory_pool import MHATokenToKVPool
from sglang.srt.mem_cache.pool_host.mha import MHATokenToKVPoolHost
from sglang.srt.mem_cache.storage import StorageBackendFactory

from support import PATIENCE

pytestmark = pytest.mark.timeout(900)

PAGE = 16
KEYS = ["first", "second", "third"]


def host_pool(layout, dtype=torch.float16, filled=False):
    device = MHATokenToKVPool(256, PAGE, dtype, 2, 32, 3, "cpu", False, enable_alt_stream=False)
    pool = MHATokenToKVPoolHost(
        device.get_device_pool_infos()[0].buffer_info,
        2,
        0,
        PAGE,
        layout,
        pin_memory=False,
        device_capacity_tokens=device.size,
        start_layer=device.start_layer,
        end_layer=device.end_layer,
    )
    pool.kv_buffer.normal_() if filled else pool.kv_buffer.zero_()
    return pool


def attach(pool, kind, extra_config, model, rank=0):
    ranks = {"tp_rank": rank, "tp_size": 2, "pp_rank": 0, "pp_size": 1}
    config = HiCacheStorageConfig(
        **ranks,
        attn_cp_rank=0,
        attn_cp_size=1,
        is_mla_model=False,
        enable_storage_metrics=False,
        is_page_first_layout=pool.layout == "page_first",
        model_name=model,
        extra_config=extra_config,
    )
    backend = StorageBackendFactory.create_backend(kind, config, pool)
    backend.register_mem_pool_host(pool)
    return backend


def native(pool, address, model, rank=0):
    extra_config = {
        "backend_name": "kvmesh",
        "module_path": "kvmesh.connectors.sglang",
        "class_name": "KvmeshStorage",
        "interface_v1": 1,
        "master": address,
        "lookup_timeout": PATIENCE,
    }
    return attach(pool, "dynamic", extra_config, model, rank)


def drop_in(pool, address, model):
    extra_config = {
        "master_server_address": address,
        "metadata_server": "P2PHANDSHAKE",
        "local_hostname": "127.0.0.1",
        "protocol": "tcp",
        "global_segment_size": 0,
        "enable_group_semantics": True,
    }
    return attach(pool, "mooncake", extra_config, model)


def slots(pages):
    return torch.cat([torch.arange(page * PAGE, (page + 1) * PAGE) for page in pages])


def same_pages(first, first_pages, second, second_pages):
    return all(
        torch.equal(first.get_data_page(a * PAGE), second.get_data_page(b * PAGE))
        for a, b in zip(first_pages, second_pages, strict=True)
    )


@pytest.mark.parametrize(
    ("backend", "layout"),
    [
        (native, "layer_first"),
        (native, "page_first"),
        (native, "page_first_direct"),
        (drop_in, "page_first"),
        (drop_in, "page_first_direct"),
    ],
)
def test_a_host_pool_round_trips(cluster, backend, layout, request):
    source, target = host_pool(layout, filled=True), host_pool(layout)
    writer, reader = (backend(it, cluster.address, request.node.name) for it in (source, target))
    assert reader.batch_exists(KEYS) == 0
    assert writer.batch_set_v1(KEYS[:1], slots([4])) == [True]
    after = HiCacheStorageExtraInfo(prefix_keys=KEYS[:1])
    assert writer.batch_set_v1(KEYS[1:], slots([1, 9]), after) == [True, True]
    assert reader.batch_exists([*KEYS, "absent"]) == 3
    assert reader.batch_get_v1([*KEYS, "absent"], slots([2, 7, 0, 5])) == [True] * 3 + [False]
    assert same_pages(source, [4, 1, 9], target, [2, 7, 0])


def test_a_hybrid_prefix_ends_where_its_window_exists(cluster):
    pools = [[host_pool("page_first", filled=filled) for _ in range(2)] for filled in (True, False)]
    writer, reader = backends = [native(kv, cluster.address, "hybrid") for kv, _ in pools]
    for backend, (_, window) in zip(backends, pools, strict=True):
        backend.register_mem_host_pool_v2(window, PoolName.SWA)

    def window(key, page):
        policy = PoolHitPolicy.TRAILING_PAGES
        return [PoolTransfer(PoolName.SWA, slots([page]), keys=[key], hit_policy=policy)]

    writer.batch_set_v1(KEYS, slots([0, 1, 2]))
    assert writer.batch_set_v2(window("second", 3)) == {"swa": [True]}
    found = reader.batch_exists_v2(KEYS, window("third", 0))
    assert (found.kv_hit_pages, found.extra_pool_hit_pages) == (2, {"kv": 3, "swa": 2})
    assert reader.batch_get_v2(window("second", 6)) == {"swa": [True]}
    assert same_pages(pools[0][1], [3], pools[1][1], [6])


def test_flat_pages_round_trip(cluster):
    backend, page = native(host_pool("page_first"), cluster.address, "flat"), torch.randn(100)
    assert backend.set("a", page) and backend.exists("a")
    assert torch.equal(backend.get("a", torch.zeros(100)), page)
    assert backend.get("absent", torch.zeros(100)) is None


def test_other_dtypes_layouts_and_ranks_miss_and_a_clear_spares_other_formats(cluster):
    pools = [
        host_pool("page_first"),
        host_pool("page_first", torch.bfloat16),
        host_pool("layer_first"),
    ]
    backends = [native(pool, cluster.address, "apart") for pool in pools]
    for backend in backends:
        assert backend.batch_exists(KEYS) == 0
        backend.batch_set_v1(KEYS, slots([0, 1, 2]))
    assert native(pools[0], cluster.address, "apart", rank=1).batch_exists(KEYS) == 0
    backends[0].clear()
    assert [backend.batch_exists(KEYS) for backend in backends] == [0, 3, 3]


def test_a_server_that_switches_roles_clears_nothing_for_the_others(cluster):
    backend = native(host_pool("page_first"), cluster.address, "roles")
    backend.batch_set_v1(KEYS, slots([0, 1, 2]))
    scheduler = Mock(disable_radix_cache=False)
    scheduler.tree_cache.clear_storage_backend.side_effect = backend.clear
    role_switch._release_prefix_cache_for_role_switch(scheduler)
    scheduler.tree_cache.clear_storage_backend.assert_called_once()
    assert backend.batch_exists(KEYS) == 3


def test_statistics_count_the_pages_that_moved_once(cluster):
    backend = native(host_pool("page_first"), cluster.address, "statistics")
    backend.batch_set_v1(KEYS, slots([0, 1, 2]))
    backend.batch_get_v1(["first", "absent"], slots([3, 4]))
    stats = backend.get_stats()
    assert (stats.backup_pgs, stats.prefetch_pgs) == ([3], [1])
    assert min(stats.backup_bandwidth + stats.prefetch_bandwidth) > 0
    assert backend.get_stats().backup_pgs == []


def test_a_store_that_dies_after_the_lookup_fails_each_page(processes):
    backend = native(host_pool("page_first"), processes.address, "fault")
    backend.batch_set_v1(KEYS, slots([0, 1, 2]))
    assert backend.batch_exists(KEYS) == 3
    processes.kill_store()
    assert backend.batch_get_v1(KEYS, slots([3, 4, 5])) == [False] * 3


def test_the_prefill_decode_engine_transfers_through_the_drop_in():
    prefill, decode = MooncakeTransferEngine("127.0.0.1"), MooncakeTransferEngine("127.0.0.1")
    source, target = torch.randn(8, 1024), torch.zeros(8, 1024)
    prefill.batch_register([source.data_ptr()], [source.nbytes])
    decode.batch_register([target.data_ptr()], [target.nbytes])
    here, there = [row.data_ptr() for row in source], [row.data_ptr() for row in target][::-1]
    session = decode.get_session_id()
    assert prefill.send_probe(session) == 0
    assert prefill.transfer_sync(session, here[0], there[0], 4096) == 0
    assert prefill.batch_transfer_sync(session, here[1:], there[1:], [4096] * 7) == 0
    assert torch.equal(target, source.flip(0))
    assert decode.batch_deregister([target.data_ptr()]) == 0
