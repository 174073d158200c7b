"""The drop-in while a master or space is missing."""

import signal
import tempfile
import time

import numpy as np
import pytest
from mooncake.store import MooncakeDistributedStore, ReplicateConfig

import kvmesh
from support import PATIENCE, Processes, eventually, pause, run_python


def set_up(master, lent=0):
    store = MooncakeDistributedStore()
    return store, store.setup("127.0.0.1", "P2PHANDSHAKE", lent, 0, "tcp", "", master)


def kill_master(processes):
    processes.master.kill()
    processes.master.wait()


@pytest.mark.parametrize("hung", [False, True])
def test_a_lost_master_costs_one_timeout(processes, monkeypatch, hung):
    monkeypatch.setenv("KVMESH_TIMEOUT", "2s")
    store, _ = set_up(processes.address)
    eventually(lambda: store.put("a", b"x") == 0)
    pause(processes.master) if hung else kill_master(processes)
    assert store.put("b", b"x") == -900
    started = time.monotonic()
    for _ in range(5):
        assert [store.put("b", b"x"), store.remove("a"), store.get_size("a")] == [-900] * 3
        assert [store.is_exist("a"), store.get("a"), store.health_check()] == [0, b"", 2]
    assert time.monotonic() - started < 2
    processes.master.send_signal(signal.SIGCONT) if hung else processes.restart("master")
    eventually(lambda: store.put("b", b"y") == 0 and store.get("b") == b"y")
    store.close()


def test_a_put_waits_for_stores_to_rejoin_a_restarted_master(processes):
    store, _ = set_up(processes.address)
    kill_master(processes)
    processes.restart("master")
    assert store.put("a", b"x") == 0
    store.close()


def test_a_store_connects_to_a_master_that_starts_after_setup(processes, monkeypatch):
    monkeypatch.setenv("KVMESH_TIMEOUT", "1s")
    processes.kill_store()
    kill_master(processes)
    store, code = set_up(processes.address, 4 << 20)
    address = (_buffer := np.ones(8, np.uint8)).ctypes.data
    assert [code, store.register_buffer(address, 8), store.put("a", b"x")] == [-900, 0, -900]
    processes.restart("master")
    eventually(lambda: store.put_from("a", address, 8) == 0)
    assert [store.get("a"), store.unregister_buffer(address)] == [b"\1" * 8, 0]
    store.close()


def test_a_program_exits_while_its_store_still_looks_for_a_master(processes):
    kill_master(processes)
    script = """
        import logging, sys, time
        from mooncake.store import MooncakeDistributedStore
        logging.disable()
        store = MooncakeDistributedStore()
        print(store.setup_dummy(0, 0, sys.argv[1]))
        time.sleep(0.2)
    """
    assert run_python(script, processes.address, KVMESH_TIMEOUT="500ms") == "-900"


def test_a_put_that_nothing_can_help_is_refused_at_once(monkeypatch):
    monkeypatch.setenv("KVMESH_TIMEOUT", str(PATIENCE))
    pinned, twice = ReplicateConfig(), ReplicateConfig()
    pinned.with_hard_pin, twice.replica_num = True, 2
    with kvmesh.LocalCluster("1MiB") as cluster:
        store, _ = set_up(cluster.address)
        assert store.put("pinned", bytes(1 << 20), pinned) == 0
        started = time.monotonic()
        for _ in range(4):
            assert [store.put("a", b"x"), store.put("a", b"x", twice)] == [-200, -200]
        assert time.monotonic() - started < 10
        store.close()


def test_remove_all_covers_a_store_that_is_away():
    with (
        tempfile.TemporaryDirectory(dir="/dev/shm") as memory,
        Processes("8MiB", "--memory-dir", memory) as processes,
        kvmesh.Client(processes.address) as client,
    ):
        store, _ = set_up(processes.address)
        kept = client.with_options(namespace="kept")
        eventually(lambda: client.status()["cluster_version"] >= 3)
        assert store.put("outdated", b"x") == 0 and kept.put("a", b"x")
        processes.store.terminate()
        eventually(lambda: not kept.keys())
        assert kept.keys(away=True) == ["a"]
        store.remove_all()
        processes.restart("store")
        eventually(lambda: "a" in kept)
        assert store.is_exist("outdated") == 0
        store.close()
