import array
import ctypes
import mmap
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path

import numpy as np
import pytest

import kvmesh
from support import eventually, value


def test_one_line_starts_a_cluster_and_closing_stops_it():
    with kvmesh.embedded("8MiB") as client:
        assert client.put("a", b"first")
        assert not client.put("a", b"second")
        assert client.get("a") == b"first"
        address = client.status()["masters"][0]["address"]
    with pytest.raises(kvmesh.UnavailableError, match=address):
        kvmesh.Client(address, timeout="300ms")


def test_replace_remove_and_misses(client):
    client.put("a", b"old")
    assert client.put("a", b"", replace=True)
    assert client.get("a") == b""
    assert (client.remove("a"), client.remove("a"), "a" in client) == (True, False, False)
    with pytest.raises(KeyError, match=r"^no object"):
        client.get("a")
    with pytest.raises(kvmesh.NotFoundError, match="removed"):
        client.stat("a")


@pytest.mark.parametrize(
    "make",
    [
        bytearray,
        lambda data: memoryview(bytearray(data)),
        lambda data: array.array("f", data),
        lambda data: np.frombuffer(data, np.float16).reshape(4, -1).copy(),
        lambda data: (ctypes.c_ubyte * len(data)).from_buffer_copy(data),
        lambda data: (mapping := mmap.mmap(-1, len(data)), mapping.write(data))[0],
    ],
)
def test_any_buffer_is_a_source_and_a_target(client, make):
    data = value("a", 4096)
    client.put("a", make(data))
    target = make(bytes(4096))
    assert client.get_into("a", target) == 4096
    assert bytes(target) == data


def test_a_value_is_gathered_and_scattered_in_different_pieces(client):
    data = value("a", 1000)
    client.put("a", [data[:1], data[1:700], b"", data[700:]])
    head, tail = bytearray(300), bytearray(800)
    assert client.get_into("a", (head, tail)) == 1000
    assert head + tail == data + bytes(100)


def test_ranges_are_read_by_target_or_by_piece(client):
    data = value("a", 1000)
    client.put("a", data)
    first, second = bytearray(10), bytearray(20)
    assert client.get_into("a", [first, second], offset=970) == 30
    assert first + second == data[970:]
    assert client.get_many_into(["a"], [[first, second]], offsets=[[500, 3]]).check() == [30]
    assert (first, second) == (data[500:510], data[3:23])
    with pytest.raises(kvmesh.InvalidError, match="not within"):
        client.get_into("a", first, offset=991)


@pytest.mark.parametrize("form", [np.asarray, np.ndarray.tolist, list, np.asfortranarray])
def test_paged_blocks_move_by_tables_of_addresses(client, form):
    layers, blocks, page = 4, 32, 256
    source = np.frombuffer(value("pool", layers * blocks * page), np.uint8)
    target = np.zeros_like(source)
    offsets = (np.arange(blocks)[:, None] + np.arange(layers) * blocks) * page
    keys = [f"block-{block}" for block in range(blocks)]

    stored = client.put_many(keys, kvmesh.Pieces(form(source.ctypes.data + offsets), page))
    assert all(stored) and stored.transports == ["shm"]
    pieces = kvmesh.Pieces(form(target.ctypes.data + offsets), [page] * layers)
    assert client.get_many_into(keys, pieces).check() == [layers * page] * blocks
    assert np.array_equal(source, target)
    assert client.get("block-5") == source.reshape(layers, blocks, page)[:, 5].tobytes()


def test_a_batch_has_one_result_for_each_key(client):
    client.put_many(["a", "b"], [b"12", b"3456"]).check()
    results = client.get_many_into(["a", "gone", "b", ""], [bytearray(3) for _ in range(4)])
    assert (results.values, results.prefix, results[0]) == ([2, 0, 0, 0], 1, 2)
    kinds = {at: type(error) for at, error in results.errors.items()}
    assert kinds == {1: kvmesh.NotFoundError, 2: kvmesh.BufferTooSmallError, 3: kvmesh.InvalidError}
    with pytest.raises(kvmesh.NotFoundError):
        list(results)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda c: c.put("k" * 1025, b"x"), "limit is 1024"),
        (lambda c: c.put_many(["a", "b"], [b"x"]), "2 keys and 1 values"),
        (lambda c: c.put_many(["a"], [b"x"], groups=[]), "1 keys and 0 groups"),
        (lambda c: c.put("a", np.zeros((4, 4))[:, 0]), "contiguous"),
        (lambda c: c.put("a", np.array([object()])), "Python objects"),
        (lambda c: c.put("a", b"x", replicas=-1), "replicas"),
        (lambda c: c.put("a", b"x", pin="firm"), "none, soft or hard"),
        (lambda c: c.put("a", kvmesh.Pieces([0], 8)), "not valid memory"),
        (lambda c: c.get_into("a", b"immutable"), "read-only"),
        (lambda c: c.get_many_into(["a"], [bytearray(1)], offsets=[1, 2]), "offsets"),
        (lambda c: kvmesh.Pieces([-1], 8), "-1 is not an integer from 0 up"),
        (lambda c: kvmesh.Pieces([1, 2], [8]), "same shape"),
        (lambda c: kvmesh.Pieces(np.ones(2, np.int32), 8), "int64"),
        (lambda c: c.get_into("a", (ctypes.py_object * 2)(1, 2)), "Python objects"),
        (lambda c: c.get_into("a", np.zeros(2, [("n", "i8"), ("o", "O")])), "Python objects"),
        (lambda c: c.put("a", np.zeros(2, [("in", [("o", "O", 2)])])), "Python objects"),
        (lambda c: kvmesh.Pieces(np.array([-8]), 8), "from 0 up"),
        (lambda c: c.unregister(bytearray(1)), "no buffer is registered"),
    ],
)
def test_bad_input_names_its_cause_and_stores_nothing(client, call, message):
    with pytest.raises(ValueError, match=message) as raised:
        call(client)
    assert isinstance(raised.value, kvmesh.InvalidError)
    assert client.keys() == []


def test_text_is_neither_a_value_nor_a_list_of_keys(client):
    with pytest.raises(TypeError, match="not str"):
        client.put("a", "text")
    with pytest.raises(TypeError):
        client.exists("abc")


def test_a_value_larger_than_the_pool_is_refused():
    with kvmesh.embedded("1MiB") as client, pytest.raises(kvmesh.NoSpaceError, match="largest"):
        client.put("a", bytes(2 << 20))


def test_a_lookup_holds_its_prefix_until_released(client):
    client.put_many(["a", "b", "d"], [b"1", b"22", b"4444"]).check()
    with client.lookup(["a", "b", "c", "d"]) as found:
        assert (found.prefix, found.sizes) == (2, [1, 2, None, None])
        assert isinstance(client.remove_many(["a"], held=False).errors[0], kvmesh.HeldError)
        assert not client.stat("d").held
    eventually(lambda: not client.stat("a").held)
    assert client.lookup(["a", "c", "d"], prefix=False).hits == [1, 0, 1]


def test_a_hard_pin_outlasts_eviction_and_can_be_lifted():
    with kvmesh.embedded("1MiB") as client:
        client.put("pinned", value("pinned", 100_000), pin="hard")
        client.put("plain", value("plain", 100_000))
        for serial in range(40):
            client.put(f"filler-{serial}", bytes(900_000), pin="soft")
        assert client.exists(["pinned", "plain"]) == [True, False]
        assert client.stat("pinned").pin == "hard"
        assert client.pin(["pinned", "plain"], "none") == [True, False]
        assert client.stat("pinned").pin == "none"


def test_objects_expire(client):
    client.put("short", b"x", ttl="50ms")
    client.put("long", b"x", ttl=timedelta(hours=1))
    eventually(lambda: "short" not in client)
    assert client.stat("long").expires_in > timedelta(minutes=50)
    assert client.expire(["long"], None) == [True]
    assert client.stat("long").expires_in is None


def test_clearing_a_namespace_spares_the_others(client):
    other = client.with_options(namespace=client.namespace + "/other")
    client.put_many(["a/1", "a/2", "b"], [b"x"] * 3).check()
    other.put("b", b"y")
    assert sorted(client.keys("a/")) == ["a/1", "a/2"]
    assert (client.clear(), client.keys(), other.get("b")) == (3, [], b"y")


def test_lent_memory_takes_first_copies_and_replicas(cluster):
    with kvmesh.Client(cluster.address, memory="4MiB", namespace="lender") as lender:
        lender.put("one", b"x")
        lender.put("two", b"y", replicas=2)
        assert [copy.address for copy in lender.stat("one").replicas] == [lender.store_address]
    with cluster.connect(namespace="lender") as other:
        eventually(lambda: len(other.status()["stores"]) == 1)
        assert other.get_many(["one", "two"]).values == [None, b"y"]


def test_a_required_transport_is_used_and_counted(cluster):
    with cluster.connect(namespace="tcp", transport="tcp") as client:
        buffer = bytearray(value("a", 5000))
        client.register(buffer)
        client.put("a", buffer)
        assert client.get_many(["a", "b"]).transports == ["tcp"]
        client.unregister(buffer)
        buffer.clear()
        metrics = client.metrics()
    assert metrics.transports == {"tcp": (5000, 5000)}
    assert (metrics.gets.calls, metrics.gets.succeeded, metrics.gets.missed) == (1, 1, 1)
    assert sum(calls for _, calls in metrics.puts.latency) == 1


def test_threads_share_a_client(client):
    def round_trip(serial):
        key = f"key-{serial}"
        client.put(key, value(key, 10_000 + serial))
        return client.get(key) == value(key, 10_000 + serial)

    with ThreadPoolExecutor(8) as threads:
        assert all(threads.map(round_trip, range(200)))


def test_the_installed_command_shares_objects_with_the_module(cluster):
    command = [Path(sys.executable).with_name("kvmesh")]
    target = ["from-the-command", "--master", cluster.address]
    assert subprocess.run([*command, "get", *target], capture_output=True).returncode == 1
    subprocess.run([*command, "put", *target, "-"], input=b"piped", check=True)
    with cluster.connect() as client:
        assert client.get("from-the-command") == b"piped"
    assert subprocess.run([*command, "--no-such-flag"], capture_output=True).returncode == 2


def test_the_command_starts_copies_of_itself_from_the_wheel():
    demo = subprocess.run([sys.executable, "-m", "kvmesh", "demo"], capture_output=True, text=True)
    assert demo.returncode == 0, demo.stderr


def test_a_field_named_like_the_object_type_is_plain_bytes(client):
    assert client.put("a", np.zeros(2, [("O", "i4"), ("Offset", "i4")]))
