"""The linker on SGLang's real pools, in GPU memory if there is a GPU."""

import signal
from types import SimpleNamespace

import pytest

pytest.importorskip("sglang", reason="needs SGLang: run scripts/test-hosts")

import torch

from sglang_stand_ins import ON_GPU

# isort: split
from sglang.srt.mem_cache.cache_init_params import CacheInitParams
from sglang.srt.mem_cache.hicache_storage import PoolHitPolicy, PoolName, PoolTransfer
from sglang.srt.mem_cache.memory_pool import MHATokenToKVPool, MLATokenToKVPool
from sglang.srt.mem_cache.swa_memory_pool import SWAKVPool
from sglang.srt.runtime_context import get_context, get_parallel

from kvmesh.connectors.sglang import KvmeshLinker, _device
from kvmesh.errors import InvalidError
from support import PATIENCE, eventually, pause

pytestmark = pytest.mark.timeout(900)

DEVICE = "cuda" if ON_GPU else "cpu"
PAGE, TOKENS, LAYERS = 16, 256, 10
KEYS = ["first", "second", "third"]


def heads(count=4, **options):
    return MHATokenToKVPool(
        TOKENS, PAGE, torch.bfloat16, count, 64, LAYERS, DEVICE, False, **options
    )


def latent():
    return MLATokenToKVPool(TOKENS, PAGE, torch.bfloat16, 512, 64, LAYERS, DEVICE, False)


def sliding():
    return SWAKVPool(TOKENS, TOKENS, PAGE, torch.bfloat16, 4, 64, [0, 2], [1, 3], DEVICE)


@pytest.fixture
def link(cluster, request):
    linkers = []

    def link(pool, rank=0, ranks=1, **settings):
        allocator = SimpleNamespace(get_kvcache=lambda: pool, size=TOKENS)
        defaults = {"master": cluster.address, "namespace": request.node.name}
        with get_parallel().override(
            tp_size=ranks, tp_rank=rank, attn_tp_size=ranks, attn_tp_rank=rank, moe_tp_size=ranks
        ):
            linker = KvmeshLinker(
                None,
                CacheInitParams(False, None, allocator, PAGE),
                components=set(),
                extra_config=defaults | {"lookup_timeout": PATIENCE} | settings,
            )
        for buffer in (it for entry in linker.pools.values() for it in entry.kv_buffer):
            buffer.normal_()
        linkers.append(linker)
        return linker

    with get_context().override_server_args():
        yield link
    for linker in linkers:
        linker.close()


def slots(pages):
    return torch.cat([torch.arange(page * PAGE, (page + 1) * PAGE) for page in pages]).to(DEVICE)


def kv(pages=None, keys=KEYS):
    return PoolTransfer(PoolName.KV, device_indices=pages and slots(pages), keys=keys)


def contents(linker, pages, pool=PoolName.KV):
    return torch.stack([buffer[slots(pages)] for buffer in linker.pools[pool].kv_buffer])


def save(linker, *transfers):
    assert linker.offload(list(transfers))
    eventually(linker.num_completed_offloads)
    return linker.pop_completed_offload()


def prefetch(linker, *transfers):
    return linker.prefetch(list(transfers)).result()


def layer_wise(linker, *transfers):
    assert linker.load("request", list(transfers))
    return linker.finish_layer_wise_loading(linker.start_layer_wise_loading())


@pytest.mark.parametrize("load", [prefetch, layer_wise])
@pytest.mark.parametrize(("pool", "head_partition"), [(heads, None), (heads, 2), (latent, None)])
def test_pages_land_in_their_slots_and_nowhere_else(link, monkeypatch, pool, head_partition, load):
    # Small enough that three pages take several calls.
    monkeypatch.setattr(_device, "_PIECES_PER_CALL", 4 * LAYERS)
    monkeypatch.setattr(_device, "_STAGING_BYTES", 400_000)
    writer, reader = (link(pool(), head_partition=head_partition) for _ in range(2))
    others = [page for page in range(TOKENS // PAGE) if page not in (2, 7, 5)]
    before = contents(reader, others)
    assert save(writer, kv([4, 1, 9]))
    assert reader.submit_lookup("request", [kv(keys=[*KEYS, "absent"])]).result() == [1, 2, 3]
    assert load(reader, kv([2, 7, 5]))
    assert torch.equal(contents(reader, [2, 7, 5]), contents(writer, [4, 1, 9]))
    assert torch.equal(contents(reader, others), before)
    assert not load(reader, kv([2, 7], keys=["first", "absent"]))


def test_two_ranks_and_one_share_heads_and_a_page_needs_them_all(link):
    whole = link(heads(4), head_partition=2)
    halves = [link(heads(2), rank, 2) for rank in range(2)]
    assert save(halves[0], kv([1, 2, 3])) and save(halves[1], kv([1, 2], KEYS[:2]))
    assert whole.lookup("request", [kv()]) == [1, 2]
    assert prefetch(whole, kv([5, 6], KEYS[:2]))
    joined = torch.cat([contents(it, [1, 2]) for it in halves], dim=2)
    assert torch.equal(contents(whole, [5, 6]), joined)

    assert save(whole, kv([8], ["other"]))
    assert all(prefetch(it, kv([9], ["other"])) for it in halves)
    assert torch.equal(torch.cat([contents(it, [9]) for it in halves], dim=2), contents(whole, [8]))


def test_latent_kv_is_stored_once_for_any_number_of_ranks(link):
    first, second, alone = link(latent(), 0, 2), link(latent(), 1, 2), link(latent())
    assert save(second, kv([1, 2, 3]))
    assert alone.lookup("request", [kv()]) == []
    assert save(first, kv([1, 2, 3]))
    assert alone.lookup("request", [kv()]) == second.lookup("request", [kv()]) == [1, 2, 3]


def test_a_prefix_ends_only_where_its_window_is_stored(link):
    def window(keys, pages=None):
        policy = PoolHitPolicy.TRAILING_PAGES
        return PoolTransfer(PoolName.SWA, None, pages and slots(pages), keys, policy)

    writer, reader = link(sliding()), link(sliding())
    assert save(writer, kv([1, 2, 3]), window(["second"], [4]))
    assert reader.lookup("request", [kv(), window(["third"])]) == [2]
    assert layer_wise(reader, kv([5, 6], KEYS[:2]), window(["second"], [7]))
    assert torch.equal(contents(reader, [7], PoolName.SWA), contents(writer, [4], PoolName.SWA))
    assert torch.equal(contents(reader, [5, 6]), contents(writer, [1, 2]))


def test_a_hung_master_cannot_make_saves_lock_the_whole_cache(link, processes):
    linker = link(heads(), master=processes.address, timeout="1h")
    pause(processes.master)
    accepted = [linker.offload([kv([page], [str(page)])]) for page in range(8)]
    processes.master.send_signal(signal.SIGCONT)
    assert accepted == [True] * 4 + [False] * 4
    eventually(lambda: linker.num_completed_offloads() == 4)
    assert all(linker.pop_completed_offload() for _ in range(4))
    assert save(linker, kv([1, 2, 3]))


@pytest.mark.skipif(not ON_GPU, reason="needs a GPU")
def test_a_save_waits_for_the_forward_pass_that_writes_its_pages(link):
    writer, reader = link(heads()), link(heads())
    writer.forward_stream = torch.cuda.Stream()
    transfer = kv([1, 2, 3])
    torch.cuda.synchronize()
    with torch.cuda.stream(writer.forward_stream):
        torch.cuda._sleep(1 << 29)
        for buffer in writer.pools[PoolName.KV].kv_buffer:
            buffer.fill_(7)
    assert save(writer, transfer) and prefetch(reader, transfer)
    assert (contents(reader, [1, 2, 3]) == 7).all()


@pytest.mark.parametrize(
    ("options", "settings", "message"),
    [
        ({}, {"head_partition": 3}, "3 does not divide a rank's 4 KV heads"),
        ({}, {"head_partition": "all"}, "'all' is not a number of KV heads"),
        ({}, {"mastre": "127.0.0.1:1"}, "'mastre' is not a kvmesh setting"),
        ({"kv_cache_layout": "hnd"}, {}, "needs the nhd layout"),
    ],
)
def test_what_it_cannot_serve_is_refused_at_the_start(link, options, settings, message):
    with pytest.raises(InvalidError, match=message):
        link(heads(**options), **settings)
