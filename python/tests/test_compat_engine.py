import socket
import subprocess

import numpy as np
import pytest
from mooncake.engine import TransferEngine, TransferNotify, TransferOpcode

from support import eventually, free_address, pause, python_command, value


def start():
    engine = TransferEngine()
    assert engine.initialize("127.0.0.1", "P2PHANDSHAKE", "tcp", "") == 0
    return engine


@pytest.fixture
def pair():
    """An engine with its memory, and its peer's name and memory."""
    near, far = start(), start()
    local, remote = np.frombuffer(value("a", 4096), np.uint8).copy(), np.zeros(4096, np.uint8)
    assert near.register_memory(local.ctypes.data, 4096) == 0
    assert far.register_memory(remote.ctypes.data, 4096) == 0
    yield near, local, far, f"127.0.0.1:{far.get_rpc_port()}", remote
    assert near.unregister_memory(local.ctypes.data) == 0
    assert far.batch_unregister_memory([remote.ctypes.data]) == 0


def test_synchronous_writes_and_reads(pair):
    engine, local, _, peer, remote = pair
    here, there, data = local.ctypes.data, remote.ctypes.data, local.tobytes()
    assert engine.transfer_sync_write(peer, here, there, 100) == 0
    assert engine.batch_transfer_sync_write(peer, [here + 100], [there + 100], [924]) == 0
    offsets = np.arange(1024, 4096, 512, dtype=np.uint64)
    arrays = (here + offsets, there + offsets, np.full(6, 512, np.uint64))
    assert engine.batch_transfer_sync_write_arrays(peer, *arrays) == 0
    assert remote.tobytes() == data
    local[:] = 0
    assert engine.transfer_sync_read(peer, here, there, length=96) == 0
    assert engine.batch_transfer_sync_read(peer, [here + 96], [there + 96], [4000], "") == 0
    assert local.tobytes() == data
    assert engine.batch_transfer_sync_write(peer, [], [], []) == 0


def test_asynchronous_batches_are_polled_or_awaited(pair):
    engine, local, _, peer, remote = pair
    here, there, data = local.ctypes.data, remote.ctypes.data, local.tobytes()
    first = engine.transfer_submit_write(peer, here, there, 96)
    second = engine.batch_transfer_async_write(peer, [here + 96], [there + 96], [4000])
    assert engine.get_batch_transfer_status([first, second]) == 0
    local[:] = 0
    read = engine.batch_transfer_async_read(peer, [here], [there], [4096])
    assert eventually(lambda: engine.transfer_check_status(read)) == 1
    assert local.tobytes() == data
    outside = engine.batch_transfer_async_write(peer, [here], [there + 4090], [8])
    assert eventually(lambda: engine.transfer_check_status(outside)) == -1


def test_a_message_follows_its_bytes(pair):
    engine, local, far, peer, remote = pair
    addresses, message = (local.ctypes.data, remote.ctypes.data), TransferNotify("layer", "7")
    assert engine.transfer_sync(peer, *addresses, 4096, TransferOpcode.Write, message) == 0
    assert (far.get_notifies(), far.get_notifies()) == ([message], [])
    assert np.array_equal(local, remote)


def test_failures_are_codes(pair):
    engine, local, _, peer, remote = pair
    here, spare = local.ctypes.data, np.zeros(64, np.uint8)
    assert engine.register_memory(here + 8, 8) == -7
    assert engine.batch_register_memory([spare.ctypes.data, here], [64, 8]) == -7
    assert engine.unregister_memory(spare.ctypes.data) == -3
    assert engine.batch_register_memory([spare.ctypes.data], [64]) == 0
    assert engine.unregister_memory(spare.ctypes.data) == 0
    assert engine.transfer_sync_write(peer, here, remote.ctypes.data + 4090, 8) == -1
    assert engine.batch_transfer_sync_write(peer, [here], [], []) == -1
    assert [engine.send_probe(peer), engine.send_probe(free_address())] == [0, -1]
    assert TransferEngine().transfer_sync_write(peer, here, remote.ctypes.data, 8) == -1


def test_managed_buffers_are_reachable_until_freed():
    near, far = start(), start()
    peer = f"127.0.0.1:{far.get_rpc_port()}"
    here, there = near.allocate_managed_buffer(100), far.allocate_managed_buffer(100)
    assert near.get_first_buffer_address(peer) == there
    assert near.write_bytes_to_buffer(here, b"hello!", 5) == 0
    assert near.transfer_sync_write(peer, here, there, 6) == 0
    assert far.read_bytes_from_buffer(there, 6) == b"hello\0"
    assert far.free_managed_buffer(there, 100) == 0
    assert near.transfer_sync_write(peer, here, there, 6) == -1


def test_a_probe_of_a_stopped_peer_fails():
    script = """
        from mooncake.engine import TransferEngine
        engine = TransferEngine()
        engine.initialize("127.0.0.1", "P2PHANDSHAKE", "tcp", "")
        print(engine.get_rpc_port(), flush=True)
        input()
    """
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(python_command(script), **pipes) as child:
        try:
            engine, peer = start(), f"127.0.0.1:{int(child.stdout.readline())}"
            eventually(lambda: engine.send_probe(peer) == 0)
            pause(child)
            assert engine.send_probe(peer) == -1
        finally:
            child.kill()


@pytest.mark.parametrize("name", ["::1", "::1:4000", "[::1]:4000"])
def test_the_last_colon_starts_the_port(name):
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("needs IPv6 on loopback")
    near, far = start(), TransferEngine()
    assert far.initialize(name, "P2PHANDSHAKE", "tcp", "") == 0
    here, there = near.allocate_managed_buffer(8), far.allocate_managed_buffer(8)
    peer = f"::1:{far.get_rpc_port()}"
    assert [near.send_probe(peer), near.get_first_buffer_address(peer)] == [0, there]
    assert near.transfer_sync_write(peer, here, there, 8) == 0
    assert near.get_batch_transfer_status([near.transfer_submit_write(peer, here, there, 8)]) == 0
