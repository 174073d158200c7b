import asyncio
import signal

import pytest

import kvmesh
from support import pause, value


def test_concurrent_tasks_store_and_load(cluster):
    async def round_trip(client, key):
        await client.put(key, value(key, 20_000))
        target = bytearray(20_000)
        await client.get_into(key, target)
        return target == value(key, 20_000)

    async def main():
        async with await kvmesh.AsyncClient.connect(cluster.address, namespace="aio") as client:
            keys = [f"key-{serial}" for serial in range(100)]
            assert all(await asyncio.gather(*(round_trip(client, key) for key in keys)))
            assert (await client.lookup(keys)).prefix == 100
            with pytest.raises(kvmesh.NotFoundError):
                await client.get("absent")
        with pytest.raises(kvmesh.ClosedError):
            await client.get("key-0")

    asyncio.run(main())


def test_a_cancelled_get_leaves_the_loop_running_and_its_buffer_alone(processes):
    async def main(client):
        await client.put("a", value("a", 1 << 20))
        target = bytearray(1 << 20)
        pause(processes.store)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(client.get_into("a", target), 0.2)
        target[:] = marker = b"\xee" * len(target)
        processes.store.send_signal(signal.SIGCONT)
        assert await client.get("a") == value("a", 1 << 20)
        assert target == marker

    with kvmesh.Client(processes.address, transport="tcp", timeout="1h") as client:
        asyncio.run(main(kvmesh.AsyncClient(client)))
