import json
import select
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("lmcache", reason="needs LMCache: run scripts/test-hosts")

import torch
from lmcache.v1.distributed.api import MemoryLayoutDesc, ObjectKey
from lmcache.v1.distributed.internal_api import L1MemoryDesc
from lmcache.v1.memory_management import MemoryFormat, MemoryObjMetadata, TensorMemoryObj

import kvmesh
from kvmesh.connectors.lmcache import KvmeshL2Adapter
from support import PATIENCE, eventually, value

pytestmark = pytest.mark.timeout(900)

SHAPE = torch.Size([2, 4, 16, 32])
CHUNK_BYTES = SHAPE.numel() * 2
KEYS = [ObjectKey(bytes([chunk]) * 32, "some/model", rank) for chunk in range(3) for rank in (0, 1)]
ALL = list(range(len(KEYS)))


class Server:
    """An adapter with an L1 arena, driven as LMCache's controllers drive it."""

    def __init__(self, address, dtype=torch.float16, **params):
        self.arena = torch.zeros(len(KEYS) * CHUNK_BYTES, dtype=torch.uint8)
        self.layouts = {0: MemoryLayoutDesc([SHAPE], [dtype])}
        self.objects = [
            TensorMemoryObj(
                chunk,
                MemoryObjMetadata(
                    SHAPE,
                    dtype,
                    0,
                    CHUNK_BYTES,
                    1,
                    fmt=MemoryFormat.KV_2LTD,
                    shapes=[SHAPE],
                    dtypes=[dtype],
                ),
                None,
            )
            for chunk in self.arena.split(CHUNK_BYTES)
        ]
        params |= {"master": address, "lookup_timeout": PATIENCE}
        arena = L1MemoryDesc(self.arena.data_ptr(), len(self.arena), 1)
        self.adapter = KvmeshL2Adapter(params, l1_memory_desc=arena)

    def _result(self, descriptor, take):
        assert select.select([descriptor], [], [], PATIENCE)[0]
        return eventually(lambda: [it for it in [take()] if it is not None])[0]

    def store(self):
        self.arena[:] = torch.frombuffer(bytearray(value("kv", len(self.arena))), dtype=torch.uint8)
        task = self.adapter.submit_store_task(KEYS, self.objects)
        take = self.adapter.pop_completed_store_tasks
        return self._result(self.adapter.get_store_event_fd(), lambda: take().get(task))

    def look_up(self):
        task = self.adapter.submit_lookup_and_lock_task(KEYS, self.layouts)
        descriptor = self.adapter.get_lookup_and_lock_event_fd()
        found = self._result(descriptor, lambda: self.adapter.query_lookup_and_lock_result(task))
        return found.get_indices_list()

    def load(self):
        task = self.adapter.submit_load_task(KEYS, self.objects)
        descriptor = self.adapter.get_load_event_fd()
        return self._result(
            descriptor, lambda: self.adapter.query_load_result(task)
        ).get_indices_list()


def test_lmcaches_own_benchmark_verifies_through_the_adapter(cluster):
    adapter = {
        "type": "plugin",
        "module_path": "kvmesh.connectors.lmcache",
        "class_name": "KvmeshL2Adapter",
        "adapter_params": {"master": cluster.address, "namespace": "bench"},
    }
    command = [Path(sys.executable).with_name("lmcache"), "bench", "l2", "--no-skip-verify"]
    sizes = ["--num-keys", "8", "--data-size-kb", "256", "--rounds", "2"]
    done = subprocess.run(
        [*command, "--l2-adapter", json.dumps(adapter), *sizes], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert "All 8 keys data verified OK" in done.stdout


def test_chunks_are_shared_held_while_locked_and_kept_apart_by_dtype(cluster):
    writer, reader = Server(cluster.address), Server(cluster.address, hold="1h")
    assert writer.store().bytes_transferred() == len(writer.arena)
    assert Server(cluster.address, torch.bfloat16).look_up() == []
    assert reader.look_up() == reader.load() == ALL
    assert torch.equal(reader.arena, writer.arena)

    [space] = reader.adapter._spaces.values()
    with kvmesh.Client(cluster.address, namespace=space._client.namespace) as observer:
        assert all(info.held for info in observer.stat_many(observer.keys()))
        reader.adapter.submit_unlock(KEYS)
        eventually(lambda: not any(info.held for info in observer.stat_many(observer.keys())))
    writer.adapter.delete(KEYS[:2])
    assert reader.look_up() == ALL[2:]
    assert writer.adapter.get_usage().total_bytes_used == 4 * CHUNK_BYTES
    writer.adapter.close()
    reader.adapter.close()


def test_a_store_that_dies_after_the_lookup_fails_the_load(processes):
    server = Server(processes.address)
    assert server.store().is_successful()
    assert server.look_up() == ALL
    processes.kill_store()
    assert server.load() == []
    server.adapter.close()
