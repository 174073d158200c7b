import json
import select
import shutil
import subprocess
import sys
from dataclasses import replace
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

    def __init__(self, address, dtype=torch.float16, model="some/model", **params):
        self.keys = [replace(key, model_name=str(model)) for key in KEYS]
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
        task = self.adapter.submit_store_task(self.keys, self.objects)
        take = self.adapter.pop_completed_store_tasks
        return self._result(self.adapter.get_store_event_fd(), lambda: take().get(task))

    def look_up(self):
        task = self.adapter.submit_lookup_and_lock_task(self.keys, self.layouts)
        descriptor = self.adapter.get_lookup_and_lock_event_fd()
        found = self._result(descriptor, lambda: self.adapter.query_lookup_and_lock_result(task))
        return found.get_indices_list()

    def load(self):
        task = self.adapter.submit_load_task(self.keys, self.objects)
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
        chunks = [key for key in observer.keys() if "@" in key]  # noqa: SIM118
        assert [info.held for info in observer.stat_many(chunks)] == [True] * len(KEYS)
        reader.adapter.submit_unlock(KEYS)
        eventually(lambda: not any(info.held for info in observer.stat_many(chunks)))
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


@pytest.fixture
def serve(cluster, request):
    servers = []

    def serve(model, **params):
        servers.append(Server(cluster.address, model=model, namespace=request.node.name, **params))
        return servers[-1]

    yield serve
    for server in servers:
        server.adapter.close()


@pytest.fixture
def folder(tmp_path):
    (folder := tmp_path / "model").mkdir()
    (folder / "config.json").write_text("{}")
    (folder / "model.safetensors").write_bytes(value("weights", 4096))
    return folder


def test_a_model_on_this_host_is_known_by_its_files_and_not_by_its_path(serve, folder, tmp_path):
    assert serve(folder).store().is_successful()
    copy = shutil.copytree(folder, tmp_path / "copy")
    (copy / "README.md").write_text("The same weights.")
    assert serve(f"{copy}/").look_up() == ALL
    (folder / "model.safetensors").write_bytes(value("weights", 4096, version=1))
    assert serve(folder).look_up() == []
    (copy / "config.json").write_text('{"rope_theta": 1}')
    assert serve(copy).look_up() == []


def test_a_server_stops_sharing_a_model_whose_files_change_under_it(serve, folder):
    server = serve(folder)
    assert server.store().is_successful()
    (folder / "model.safetensors").touch()
    assert server.look_up() == ALL
    (folder / "model.safetensors").write_bytes(value("new weights", 8192))
    assert server.look_up() == []
    assert not server.store().is_successful()
    assert serve(folder).look_up() == []


def test_an_identity_separates_versions_and_never_joins_two_models(serve):
    assert serve("org/model", identity="v1").store().is_successful()
    assert serve("org/model", identity="v1").look_up() == ALL
    assert serve("org/model", identity="v2").look_up() == []
    assert serve("org/other", identity="v1").look_up() == []
