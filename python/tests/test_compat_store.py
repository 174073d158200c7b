import ctypes
import shutil
from pathlib import Path

import numpy as np
import pytest
from mooncake.store import (
    MooncakeDistributedStore,
    MooncakeHostMemAllocator,
    ReplicateConfig,
    SoftPinAction,
)

import mooncake
from support import eventually, free_address, run_python, value


@pytest.fixture
def store(cluster, client):
    """A store whose tenant is the namespace of `client`."""
    store = MooncakeDistributedStore()
    arguments = ("127.0.0.1", "P2PHANDSHAKE", 0, 1 << 20, "tcp", "", cluster.address)
    assert store.setup(*arguments, tenant_id=client.namespace) == 0
    yield store
    assert store.close() == 0


def config(**fields):
    made = ReplicateConfig()
    for name, setting in fields.items():
        setattr(made, name, setting)
    return made


def test_values_round_trip_and_the_first_put_wins(store):
    assert [store.put("a", b"first"), store.put("a", b"second")] == [0, 0]
    assert store.put_parts("b", b"12", bytearray(b"3")) == 0
    assert store.put_batch(["c", "d"], [b"4", b"5"]) == 0
    assert store.get_batch(["a", "b", "absent", "d"]) == [b"first", b"123", b"", b"5"]
    assert [store.get_size("a"), store.get_size("absent")] == [5, -704]
    assert [store.upsert("a", b"new"), store.upsert_parts("b", b"x", b"y")] == [0, 0]
    assert store.upsert_batch(["c"], [b"z"]) == 0
    assert store.get_batch(["a", "b", "c"]) == [b"new", b"xy", b"z"]


def test_handles_lend_their_bytes(store):
    store.put("a", b"hello")
    handle, missing = store.batch_get_buffer(["a", "absent"])
    assert (bytes(handle), len(handle), missing) == (b"hello", 5, None)
    assert ctypes.string_at(handle.ptr(), handle.size()) == b"hello"
    assert bytes(memoryview(store.get_buffer("a"))) == b"hello"


def test_pointers_move_whole_and_in_pieces_over_shared_memory(store):
    allocator = MooncakeHostMemAllocator()
    base = allocator.alloc(8192)
    memory = np.ctypeslib.as_array((ctypes.c_ubyte * 8192).from_address(base))
    memory[:4096] = np.frombuffer(data := value("a", 4096), np.uint8)
    target = base + 4096
    assert [store.register_buffer(base, 8192), store.register_buffer(base, 8192)] == [0, -600]

    assert store.put_from("whole", base, 100) == 0
    assert store.batch_put_from(["x", "y"], [base, base + 10], [10, 20]) == [0, 0]
    assert store.batch_put_from_multi_buffers(["z"], [[base + 50, base]], [[5, 7]]) == [0]
    assert store.put_from_with_metadata("m", base, base + 9, 3, 1) == 0
    assert store.get_batch(["z", "m"]) == [data[50:55] + data[:7], data[9:10] + data[:3]]
    assert store.get_into("whole", target, 4096) == 100
    keys, pointers = ["y", "absent", "x"], [target + 100, target, target]
    assert store.batch_get_into(keys, pointers, [20, 9, 9]) == [20, -704, -600]
    assert store.batch_get_into_multi_buffers(["x"], [[target + 120, target + 123]], [[3, 99]]) == [
        10
    ]
    assert memory[4096:4226].tobytes() == data[:100] + data[10:30] + data[:10]

    assert store.upsert_from("x", base + 1, 1) == 0
    assert store.batch_upsert_from(["y"], [base + 2], [1]) == [0]
    assert store.batch_upsert_from_multi_buffers(["z"], [[base + 3]], [[1]]) == [0]
    assert b"".join(store.get_batch(["x", "y", "z"])) == data[1:4]
    assert list(store._client.metrics().transports) == ["shm"]
    assert [store.unregister_buffer(base), store.unregister_buffer(base)] == [0, -600]
    assert [allocator.free(base), allocator.free(base)] == [0, -1]


def test_ranges_and_sessions(store, client):
    store.put("a", b"0123456789")
    target = np.zeros(8, np.uint8)
    base = target.ctypes.data
    ranges = ([[[0, 4], [7]]], [[[8, 0], [0]]], [[[2, 3], [1]]])
    assert store.get_into_ranges([base], [["a", "absent"]], *ranges) == [[[2, 3], [-704]]]
    assert target[:7].tobytes() == b"89" + bytes(2) + b"012"

    assert store.batch_get_session_start(["a", "absent"]) == [0, -704]
    read = (["a"], [[base, base + 2]], [[2, 1]], [[5, 1]])
    assert store.batch_get_into_multi_buffer_ranges(*read) == [3]
    assert target[:3].tobytes() == b"561"
    assert [store.remove("a"), store.remove("a", True)] == [-706, 0]
    assert store.batch_get_into_multi_buffer_ranges(*read) == [-707]

    store.put("b", b"x")
    store.batch_get_session_start(["b"])
    assert store.batch_get_session_end(["b"]) == 0
    eventually(lambda: not client.stat("b").held)


def test_existence_holds_and_a_probe_does_not(store):
    store.put_batch(["held", "probed", "k1", "xk2"], [b"x"] * 4)
    assert store.batch_is_exist(["absent", "", "held"]) == [0, 0, 1]
    assert store.batch_probe_key(["probed", "absent"]) == [1, 0]
    assert store.batch_remove(["held", "probed", "absent"]) == [-706, 0, -704]
    assert [store.remove_by_regex("k[0-9]"), store.remove_by_regex("(")] == [2, -600]
    assert [store.remove_all(), store.remove_all(force=True), store.is_exist("held")] == [0, 1, 0]


def test_bad_arguments_are_codes(store):
    address = (buffer := np.ones(8, np.uint8)).ctypes.data
    assert [store.put("", b"x"), store.put("empty", b""), store.put_batch(["a"], [])] == [-600] * 3
    assert store.batch_put_from(["a", "b"], [address], [8]) == [-600, -600]
    assert store.batch_put_from(["a", "b"], [address] * 2, [0, 8]) == [-600, 0]
    assert store.batch_put_from(["c"], [address], [8], config(group_ids=[])) == [-600]
    assert store.put("a", buffer, config(replica_num=0)) == -600
    assert store.put("huge", bytes(200 << 20)) == -200
    assert not hasattr(ReplicateConfig(), "session_ids")


def test_pins_reach_the_master(store, client):
    store.put("soft", b"x", config(soft_pin_action=SoftPinAction.ENABLE))
    store.put("older", b"x", config(with_soft_pin=True))
    store.put("hard", b"x", config(with_hard_pin=True, group_ids=["group"]))
    assert [client.stat(key).pin for key in ("soft", "older", "hard")] == ["soft", "soft", "hard"]


def test_a_dict_lends_memory_until_closed(store, cluster, client):
    lender = MooncakeDistributedStore()
    settings = {"local_hostname": "localhost", "global_segment_size": "4MB", "device_name": ""}
    assert lender.setup(settings | {"master_server_address": f"{cluster.address},"}) == 0
    assert store.put("a", b"x", config(preferred_segment=lender.get_hostname())) == 0
    assert store.put("b", b"y", config(replica_num=2)) == 0
    described = store.batch_get_replica_desc(["a", "b", "absent"])
    assert {key: len(copies) for key, copies in described.items()} == {"a": 1, "b": 2}
    where = described["a"][0].get_memory_descriptor().buffer_descriptor
    assert (where.transport_endpoint, where.size) == (lender.get_hostname(), 1)
    lender.close()
    eventually(lambda: len(client.status()["stores"]) == 1)
    assert store.get_batch(["a", "b"]) == [b"", b"y"]


def test_without_a_master_existence_is_a_miss_and_the_rest_are_codes(processes, monkeypatch):
    monkeypatch.setenv("KVMESH_TIMEOUT", "2s")
    store = MooncakeDistributedStore()
    assert [store.health_check(), store.put("a", b"x"), store.is_exist("a")] == [1, -600, 0]
    assert store.setup_dummy(0, 0, free_address()) == -900
    eventually(lambda: store.setup_dummy(0, 0, processes.address) == 0)
    eventually(lambda: [store.health_check(), store.put("a", b"x")] == [0, 0])
    processes.master.kill()
    processes.master.wait()
    assert [store.health_check(), store.put("b", b"x"), store.is_exist("a")] == [2, -900, 0]
    assert [store.close(), store.close(), store.get("a")] == [0, 0, b""]


def test_keys_may_be_bytes(store):
    assert store.put_batch([b"text", b"\xff\0", bytearray(b"\xfe")], [b"1", b"2", b"3"]) == 0
    assert store.get_batch(["text", b"text", b"\xff\0", b"\xfe"]) == [b"1", b"1", b"2", b"3"]
    assert [store.get_size(b"\xfe"), store.get_buffer(b"\xfe").size()] == [1, 1]
    assert store.batch_probe_key([b"\xfe", b"\xfd"]) == [1, 0]
    assert len(store.get_replica_desc(b"text")) == 1
    assert store.batch_get_session_start([b"\xfe"]) == [0]
    assert [store.is_exist(b"\xff\0"), store.remove(b"\xff\0", True)] == [1, 0]
    assert store.remove_by_regex(b"^te") == 1


@pytest.mark.parametrize("dtype", [np.int32, np.uint32, np.int16])
def test_sizes_may_be_narrow_integers(store, dtype):
    address = (_buffer := np.ones(8, np.uint8)).ctypes.data
    assert store.batch_put_from(["a"], [address], np.array([8], dtype)) == [0]
    sizes = np.array([[3, 5]], dtype)
    assert store.batch_get_into_multi_buffers(["a"], [[address, address + 3]], sizes) == [8]
    assert store.batch_put_from(["b"], [address], np.array([-8], np.int32)) == [-600]


@pytest.mark.parametrize("size", ["4194304.0", 4194304.0])
def test_a_size_may_be_a_float(cluster, client, size):
    lender = MooncakeDistributedStore()
    settings = {"local_hostname": "127.0.0.1", "master_server_addr": cluster.address}
    assert lender.setup(settings | {"global_segment_size": size}) == 0
    assert 4 << 20 in [store["capacity_bytes"] for store in client.status()["stores"]]
    lender.close()
    eventually(lambda: len(client.status()["stores"]) == 1)


# Here and in the next two tests, the results are those of Mooncake 0.3.13.post1.
def test_a_config_is_checked_as_in_mooncake(store):
    enabled = {"soft_pin_action": SoftPinAction.ENABLE}
    assert store.put("a", b"x", config(nof_replica_num=0, dfs_replica_num=0)) == 0
    assert store.put("b", b"x", config(nof_replica_num=1)) == -600
    assert store.put("b", b"x", config(soft_pin_ttl_ms=5)) == -600
    assert store.put("b", b"x", config(soft_pin_ttl_ms=0, **enabled)) == 0
    for field in ("soft_pin_ttl_ms", "replica_num"):
        with pytest.raises(TypeError, match=field):
            config(**{field: -1})


def test_empty_keys_and_values_have_mooncakes_codes(store):
    address = (_buffer := np.ones(8, np.uint8)).ctypes.data
    assert [store.get_size(""), store.remove(""), store.get_into("", address, 8)] == [-704] * 3
    assert [store.put_from("a", address, 0), store.put_parts("a"), store.is_exist("a")] == [0] * 3


@pytest.mark.parametrize(
    ("targets", "offsets", "sizes", "results"),
    [
        ([[[0, 4], [8]]], [[[0], [0]]], [[[2, 2], [1]]], [[[-600, -600], [1]]]),
        ([[[0], [8]]], [[[0, 1], [0]]], [[[2, 2], [1]]], [[[-600], [1]]]),
        ([[[0, 4], [8]]], [[[0, 1], [0]]], [[[2], [1]]], [[[-600, -600], [1]]]),
        ([[[], [8]]], [[[], [0]]], [[[], [1]]], [[[], [1]]]),
        ([[[0, 4]]], [[[0, 1], [0]]], [[[2, 2], [1]]], [[[-600, -600], [-600]]]),
        ([], [[[0, 1], [0]]], [[[2, 2], [1]]], [[[-600], [-600]]]),
        ([[[0, 4], [8]]], [[[0, 9], [0]]], [[[2, 2], [1]]], [[[2, -600], [1]]]),
        ([[[0, 15], [8]]], [[[0, 1], [0]]], [[[2, 2], [1]]], [[[2, -600], [1]]]),
    ],
)
def test_a_malformed_range_fails_alone(store, targets, offsets, sizes, results):
    store.put_batch(["a", "b"], [b"0123456789"] * 2)
    address = (buffer := np.zeros(32, np.uint8)).ctypes.data
    assert store.register_buffer(address, 16) == 0
    assert store.get_into_ranges([address], [["a", "b"]], targets, offsets, sizes) == results
    read = sum(size for row in results[0] for size in row if size > 0)
    assert np.count_nonzero(buffer) == read
    assert store.unregister_buffer(address) == 0


def test_messages_name_the_cause(store, caplog, monkeypatch):
    monkeypatch.setattr("kvmesh.compat._common._QUIET_SECONDS", 0)
    assert store.put("a", b"") == -600
    assert "the value is empty" in caplog.text
    assert MooncakeDistributedStore().setup_dummy(0, 0, "etcd://127.0.0.1:2379") == -600
    assert "list them with commas" in caplog.text


def test_beside_mooncakes_wheel_kvmesh_is_imported_and_says_so(tmp_path):
    package = shutil.copytree(Path(mooncake.__file__).parent, tmp_path / "mooncake")
    for name in ("__init__.py", "store.so", "engine.so"):
        (package / name).write_text("")
    script = """
        import logging, sys
        logging.basicConfig(stream=sys.stdout)
        sys.path.insert(0, sys.argv[1])
        import mooncake.engine, mooncake.store
    """
    assert run_python(script, tmp_path).count("both kvmesh-mooncake and Mooncake's") == 1
