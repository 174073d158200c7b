import asyncio
import gc
import subprocess

import numpy as np
import pytest

import kvmesh
from kvmesh.transfer import Engine
from support import PATIENCE, eventually, free_address, pause, python_command, run_python, value


@pytest.fixture
def receiver():
    with Engine("127.0.0.1:0") as engine:
        yield engine


@pytest.fixture
def sender():
    with Engine() as engine:
        yield engine


def test_another_process_writes_pages_and_its_notice_follows_them(receiver):
    pages = np.zeros((64, 1024), np.uint8)
    region = receiver.register(pages)
    script = """
        import sys, kvmesh
        with kvmesh.transfer.Engine() as engine:
            rows = [bytes([page + 1]) * 1024 for page in range(64)]
            remote = [int(sys.argv[2]) + 1024 * page for page in reversed(range(64))]
            engine.peer(sys.argv[1]).write(rows, remote, notice=b"layer 0")
            print(engine.id)
    """
    sender_id = int(run_python(script, receiver.address, region.address))
    assert receiver.next_notice(PATIENCE) == kvmesh.transfer.Notice(sender_id, b"layer 0")
    assert np.array_equal(pages, np.arange(64, 0, -1).repeat(1024).reshape(64, 1024))
    assert receiver.next_notice(0) is None


def test_allocated_memory_is_mapped_and_outlives_its_engine_in_a_view(receiver, sender):
    region = receiver.allocate("4KiB")
    view = region.memory()
    view[:] = value("a", 4096)
    peer, target = sender.peer(receiver.address), bytearray(100)
    assert peer.ping() == receiver.id
    assert peer.regions() == [kvmesh.transfer.RemoteRegion(region.address, 4096, None)]
    assert peer.read([target], [region.address + 7]) == "shm"
    receiver.close()
    gc.collect()
    assert target == view[7:107] == value("a", 4096)[7:107]


def test_a_transfer_keeps_its_memory_and_goes_on_when_its_handle_is_dropped(receiver, sender):
    region, peer = receiver.allocate(8 << 20), sender.peer(receiver.address)
    for serial in range(8):
        peer.submit_write([value(serial, 1 << 20)], [region.address + (serial << 20)], notice=b"")
    assert all(receiver.next_notice(PATIENCE) for _ in range(8))
    assert region.memory() == b"".join(value(serial, 1 << 20) for serial in range(8))


def test_transfers_and_notices_can_be_awaited(receiver, sender):
    async def main():
        region, peer = receiver.allocate(4096), sender.peer(receiver.address)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(receiver.next_notice_async(), 0.1)
        notice = asyncio.create_task(receiver.next_notice_async())
        assert await peer.submit_write([b"hello"], [region.address], notice=b"done") == "shm"
        assert (await notice).body == b"done"
        target = bytearray(5)
        await peer.submit_read([target], [region.address])
        assert target == b"hello"

    asyncio.run(main())


def test_only_registered_memory_is_reached(receiver, sender):
    memory = bytearray(100)
    region, peer = receiver.register(memoryview(memory)[:50]), sender.peer(receiver.address)
    with pytest.raises(kvmesh.OverlapError):
        receiver.register(memory)
    with pytest.raises(kvmesh.KvmeshError):
        peer.write([b"xx"], [region.address + 49])
    peer.write([b"y"], [region.address + 49])
    region.close()
    with pytest.raises(kvmesh.KvmeshError):
        peer.write([b"z"], [region.address])
    assert memory == bytes(49) + b"y" + bytes(50)
    # Closing has let go of the buffer, so it can be resized.
    memory.clear()


def test_a_revoked_sender_is_refused_until_it_resumes(receiver, sender):
    region, peer = receiver.allocate(4096), sender.peer(receiver.address)
    peer.write([b"1"], [region.address])
    receiver.revoke(sender.id)
    with pytest.raises(kvmesh.RevokedError):
        peer.write([b"2"], [region.address])
    assert region.memory()[:1] == b"1"
    peer.resume()
    peer.write([b"3"], [region.address])
    assert region.memory()[:1] == b"3"


def test_an_absent_peer_and_a_closed_engine_are_errors(sender):
    peer = sender.peer(address := free_address())
    with pytest.raises(kvmesh.TransferError, match=address):
        peer.submit_write([b"x"], [1]).wait()
    with pytest.raises(kvmesh.InvalidError, match="read-only"):
        peer.read([b"x"], [1])
    sender.close()
    with pytest.raises(kvmesh.ClosedError):
        peer.write([b"x"], [1])


def close_under_a_paused_writer():
    """Return whether the writer was caught in mid-copy, and if so check what closing does."""
    script = """
        import sys, kvmesh
        peer, pages = kvmesh.transfer.Engine().peer(sys.argv[1]), bytes([1]) * (32 << 20)
        while True:
            peer.write([pages], [int(sys.argv[2])])
    """
    engine = Engine("127.0.0.1:0", timeout="200ms")
    region = engine.allocate(32 << 20)
    with subprocess.Popen(python_command(script, engine.address, region.address)) as writer:
        try:
            eventually(lambda: region.memory()[-1])
            pause(writer)
            engine.close()
        except kvmesh.TimedOutError:
            with pytest.raises(kvmesh.TimedOutError):
                region.close()
        else:
            return False
        finally:
            writer.kill()
    engine.close()
    with pytest.raises(kvmesh.ClosedError):
        region.memory()
    return True


def test_closing_reports_a_peer_that_is_paused_in_mid_copy_until_it_is_gone():
    assert any(close_under_a_paused_writer() for _ in range(20))
