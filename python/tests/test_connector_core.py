"""What the three connectors share. `hosts/` has the same faults under the real engines."""

import itertools
import signal
import subprocess
import sys
import time
from types import SimpleNamespace

import numpy as np
import pytest

import kvmesh
from kvmesh.connectors import explain
from kvmesh.connectors._cache import Cache
from kvmesh.connectors._identity import flatten
from kvmesh.connectors._paged import Layer, PagedCache
from support import PATIENCE, eventually, free_address, pause, run_python, value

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


def sharded_pool(heads, order, whole=None):
    """One rank's cache of these heads, with its dimensions in memory in `order`."""
    shape = (3, 8, len(heads), 4, 16)
    array = np.zeros([shape[axis] for axis in order], np.uint16).transpose(np.argsort(order))
    if whole is not None:
        array[:] = whole[:, :, heads]
    layers = (Layer(it.ctypes.data, it.shape, it.strides, 2, split_axis=1) for it in array)
    return array, PagedCache(layers)


@pytest.mark.parametrize("order", [(0, 1, 2, 3, 4), (0, 1, 3, 2, 4), (1, 0, 3, 2, 4)])
def test_any_number_of_ranks_loads_what_any_other_saved(cluster, connect, order):
    cache, sizes = connect(cluster.address), (1, 2, 3, 6)
    whole = np.random.default_rng(0).integers(1, 1 << 16, (3, 8, 6, 4, 16), np.uint16)
    space, formats = cache.space(f"resharding {order}"), []
    for size in sizes:
        for shard, heads in enumerate(np.split(np.arange(6), size)):
            _source, paged = sharded_pool(heads, order, whole)
            keys = [f"{key}/{shard}of{size}" for key in KEYS]
            assert paged.can_reshard and paged.save(space, keys, [5, 1, 2], None, KEYS) == 3
            formats.append(paged.run_lengths(size))
    assert all(it == formats[0] for it in formats)
    for size, stored in itertools.product(sizes, sizes):
        for shard, heads in enumerate(np.split(np.arange(6), size)):
            target, paged = sharded_pool(heads, order)
            for overlap in paged.overlaps(shard, size, stored):
                keys = [f"{key}/{overlap.shard}of{stored}" for key in KEYS]
                assert paged.load(space, keys, [0, 7, 3], overlap) == []
            assert np.array_equal(target[:, [0, 7, 3]], whole[:, [5, 1, 2]][:, :, heads])
            assert not target[:, [1, 2, 4, 5, 6]].any()


def test_a_layout_with_the_heads_outside_the_blocks_is_not_resharded():
    assert not sharded_pool(range(2), (0, 2, 1, 3, 4))[1].can_reshard


def test_settings_count_unless_they_are_listed():
    settings = {"model": SimpleNamespace(path="/a", rope={"base": 1e4}, new={2, 1}, unset=None)}
    assert flatten(settings, ["*.path"]) == {
        "model.class": "SimpleNamespace",
        "model.new": [1, 2],
        "model.rope.base": 1e4,
    }


def test_a_call_and_a_command_say_why_two_namespaces_differ(cluster, connect, caplog):
    caplog.set_level("INFO")
    cache = connect(cluster.address)
    first = cache.namespace("test", "why", weights="a", rope={"base": 1})
    second = cache.namespace("test", "why", weights="a", rope={"base": 2}, note="two\nlines")
    assert f"{first!r} comes from" in caplog.text and '"rope.base":1' in caplog.text
    for namespace in (first, second):
        eventually(lambda: "identity" in cache.client.with_options(namespace=namespace))  # noqa: B023
    assert explain(cache.client, first, second) == {
        "note": ("(not set)", "two\nlines"),
        "rope.base": (1, 2),
    }

    def run(*namespaces):
        command = [sys.executable, "-m", "kvmesh.connectors", "--master", cluster.address]
        return subprocess.run([*command, *namespaces], capture_output=True, text=True)

    assert run(first, second).stdout == 'note: "(not set)" != "two\\nlines"\nrope.base: 1 != 2\n'
    unknown = run(first, "nobody")
    assert unknown.returncode == 1 and "kvmesh namespace list" in unknown.stderr


@pytest.mark.parametrize("identity", ["", 7, ["a"]])
def test_an_identity_must_be_a_name(cluster, connect, identity):
    with pytest.raises(kvmesh.InvalidError, match="identity"):
        connect(cluster.address, identity=identity)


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


def test_the_librarys_own_records_go_through_the_engines_logging_and_not_to_stderr():
    script = """
        import logging, logging.handlers, queue
        import kvmesh
        from kvmesh.connectors._logs import log_through

        engine, records = logging.getLogger("engine"), queue.Queue()
        engine.setLevel("DEBUG")
        engine.addHandler(logging.handlers.QueueHandler(records))
        log_through("engine")
        log_through("engine")
        with kvmesh.embedded("8MiB"):
            print(records.get(timeout=30).getMessage())
    """
    assert run_python(script, KVMESH_LOG="info").startswith("kvmesh: ")
