"""What the three connectors share. `hosts/` has the same faults under the real engines."""

import itertools
import signal
import time

import numpy as np
import pytest

from kvmesh.connectors._cache import Cache
from kvmesh.connectors._paged import Layer, PagedCache
from support import PATIENCE, eventually, free_address, pause, value

SHAPE = (3, 8, 2, 4, 16)  # layers, blocks, heads, tokens, channels
KEYS = ["first", "second", "third"]


def pool(order=range(5), filled=False):
    """A KV cache whose dimensions lie in memory in `order`, and its paged view."""
    size = 2 * np.prod(SHAPE)
    flat = np.frombuffer(bytearray(value("kv", size) if filled else size), np.uint16)
    array = flat.reshape([SHAPE[axis] for axis in order]).transpose(np.argsort(order))
    return array, PagedCache(Layer(it.ctypes.data, it.shape, it.strides, 2) for it in array)


@pytest.fixture
def connect():
    caches = []

    def connect(address, **settings):
        caches.append(Cache({"master": address, "lookup_timeout": PATIENCE} | settings))
        return caches[-1]

    yield connect
    for cache in caches:
        cache.close()


def test_blocks_move_whole_in_every_layout(cluster, connect):
    cache = connect(cluster.address)
    for order in ((*outer, 4) for outer in itertools.permutations(range(4))):
        space = cache.space(cache.namespace("test", "layouts", layout=order))
        (source, paged_source), (target, paged_target) = pool(order, filled=True), pool(order)
        paged_source.save(space, KEYS, [5, 1, 2], None, KEYS)
        assert paged_target.load(space, KEYS, [0, 7, 3]) == []
        assert np.array_equal(target[:, [0, 7, 3]], source[:, [5, 1, 2]])
        assert not target[:, [1, 2, 4, 5, 6]].any()


def test_engines_that_differ_miss_each_other_and_are_cleared_apart(cluster, connect):
    cache, facts = connect(cluster.address), {"dtype": "bf16", "layout": "NHD", "revision": "a"}
    variants = [facts, *(facts | {name: "other"} for name in facts)]
    spaces = [cache.space(cache.namespace("test", "model", **variant)) for variant in variants]
    _source, paged = pool(filled=True)
    for space in spaces:
        assert space.lookup(KEYS).prefix == 0
        paged.save(space, KEYS, [0, 1, 2], None, KEYS)
    assert spaces[0].clear()
    assert [space.lookup(KEYS).prefix for space in spaces] == [0, 3, 3, 3]


def test_a_missing_or_short_object_names_its_block(cluster, connect):
    cache = connect(cluster.address)
    space, (_source, paged) = cache.space("short"), pool(filled=True)
    paged.save(space, ["first"], [0], None, ["first"])
    cache.client.with_options(namespace="short").put("second", b"not a whole block")
    assert paged.load(space, KEYS, [4, 5, 6]) == [5, 6]


@pytest.mark.parametrize("fault", ["killed", "paused"])
def test_a_store_that_fails_after_the_lookup_fails_each_block_in_time(processes, connect, fault):
    space = connect(processes.address, transport="tcp", timeout="3s").space("fault")
    _source, paged = pool(filled=True)
    eventually(
        lambda: paged.save(space, KEYS, [0, 1, 2], None, KEYS) or space.lookup(KEYS).prefix == 3
    )
    processes.kill_store() if fault == "killed" else pause(processes.store)
    started = time.monotonic()
    assert paged.load(space, KEYS, [4, 5, 6]) == [4, 5, 6]
    assert time.monotonic() - started < PATIENCE


def test_a_silent_master_is_a_miss_until_it_is_back(processes, connect):
    cache = connect(processes.address, lookup_timeout="1s")
    space, (_source, paged) = cache.space("silent"), pool(filled=True)
    eventually(lambda: cache.is_up)
    paged.save(space, KEYS, [0, 1, 2], None, KEYS)
    pause(processes.master)
    assert space.lookup(KEYS) is None
    assert not cache.is_up
    processes.master.send_signal(signal.SIGCONT)
    assert eventually(lambda: space.lookup(KEYS)).prefix == 3


def test_an_engine_starts_while_the_master_is_down(connect, caplog):
    cache = connect(address := free_address(), lookup_timeout="200ms")
    assert cache.space("down").lookup(KEYS) is None
    assert address in caplog.text
