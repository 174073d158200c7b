import asyncio
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import kvmesh
from kvmesh.compat.allocator import NVLinkAllocator
from kvmesh.compat.store import MooncakeDistributedStore
from support import PATIENCE, REPOSITORY, run_python

torch = pytest.importorskip("torch", reason="needs torch: run scripts/test-hosts")

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU")
DEVICES = ["cpu", pytest.param("cuda", marks=needs_gpu)]
LONG_KERNEL_CYCLES = 500_000_000


@pytest.mark.parametrize("transport", ["shm", "tcp"])
@pytest.mark.parametrize("device", DEVICES)
def test_tensors_round_trip_whole_and_in_slices(cluster, device, transport):
    source = torch.randn(4, 1000, 33, dtype=torch.bfloat16, device=device)
    target, on_host = torch.zeros_like(source), torch.zeros_like(source, device="cpu")
    with cluster.connect(namespace=f"{device}/{transport}", transport=transport) as client:
        client.put("a", source)
        assert client.get_many_into(["a"], [list(target)]).transports == [transport]
        client.get_into("a", on_host)
        with pytest.raises(kvmesh.InvalidError, match="contiguous"):
            client.put("b", source[:, 0])
        with pytest.raises(kvmesh.InvalidError, match="meta"):
            client.put("b", torch.empty(4, device="meta"))
    assert torch.equal(source, target) and torch.equal(source.cpu(), on_host)


@needs_gpu
@pytest.mark.parametrize("api", ["blocking", "asyncio", "drop-in"])
def test_a_put_follows_the_work_queued_on_the_current_stream(cluster, client, api):
    tensor = torch.zeros(1 << 20, dtype=torch.uint8, device="cuda")
    store = MooncakeDistributedStore()
    store.setup("127.0.0.1", "", 0, 0, "tcp", "", cluster.address, tenant_id=client.namespace)
    put = {
        "blocking": lambda key: client.put(key, tensor),
        "asyncio": lambda key: asyncio.run(kvmesh.AsyncClient(client).put(key, tensor)),
        "drop-in": lambda key: store.put_from(key, tensor.data_ptr(), tensor.nbytes),
    }[api]
    # Set-up synchronises the device, which would hide a missing wait.
    put("warm-up")
    with torch.cuda.stream(torch.cuda.Stream()):
        tensor.fill_(1)
        torch.cuda._sleep(LONG_KERNEL_CYCLES)
        tensor.fill_(7)
        put("a")
    store.close()
    assert client.get("a") == b"\x07" * (1 << 20)


@needs_gpu
def test_a_large_put_waits_for_a_busy_stream_only_once(cluster):
    pages, stream = torch.ones(48, 1 << 20, dtype=torch.uint8, device="cuda"), torch.cuda.Stream()
    ended = threading.Event()

    def keep_busy():
        with torch.cuda.stream(stream):
            while not ended.is_set():
                torch.cuda._sleep(LONG_KERNEL_CYCLES)
                stream.synchronize()

    with cluster.connect(namespace="busy", timeout=3) as client, ThreadPoolExecutor(1) as thread:
        client.put("warm-up", pages[0])
        thread.submit(keep_busy)
        try:
            # A wait of a quarter of a second for each page would outlast the timeout.
            client.with_options(stream=stream.cuda_stream).put("a", list(pages))
        finally:
            ended.set()
        assert client.get("a") == b"\x01" * pages.nbytes


@needs_gpu
@pytest.mark.parametrize("transport", ["nvlink", "mnnvl"])
def test_another_process_writes_into_a_gpu_tensor(transport):
    if transport == "mnnvl":
        pool = torch.cuda.MemPool(NVLinkAllocator.get_allocator("cuda:0").allocator())
        with torch.cuda.use_mem_pool(pool):
            pages = torch.zeros(1 << 20, dtype=torch.int32, device="cuda")
    else:
        pages = torch.zeros(1 << 20, dtype=torch.int32, device="cuda")
    torch.cuda.synchronize()
    script = """
        import sys, torch, kvmesh
        source = torch.arange(1 << 20, dtype=torch.int32, device="cuda")
        peer = kvmesh.transfer.Engine().peer(sys.argv[1])
        print(peer.write([source], [int(sys.argv[2])], notice=b"landed"))
    """
    with kvmesh.transfer.Engine("127.0.0.1:0") as engine:
        assert run_python(script, engine.address, engine.register(pages).address) == transport
        assert engine.next_notice(PATIENCE).body == b"landed"
    assert torch.equal(pages.cpu(), torch.arange(1 << 20, dtype=torch.int32))
    del pages


@needs_gpu
@pytest.mark.parametrize("stream", ["default", "named"])
@pytest.mark.parametrize("transport", ["shm", "tcp"])
def test_a_graph_capture_and_transfers_on_another_thread_both_succeed(cluster, transport, stream):
    # In a new process, so that loading the kernels and page-locking fall within the capture.
    script = """
        import ctypes, sys, torch, kvmesh
        from concurrent.futures import ThreadPoolExecutor

        master, transport, named = sys.argv[1:]
        source = torch.arange(3 << 20, dtype=torch.int32, device="cuda")
        loaded, written = torch.zeros_like(source), torch.zeros_like(source)
        pages, side = list(loaded.view(96, -1)), torch.cuda.Stream()
        stream = side.cuda_stream if named == "named" else None
        counter = torch.zeros(1, device="cuda").add_(1)

        def use_kvmesh():
            with kvmesh.Client(master, namespace=transport + named, transport=transport) as client:
                client.with_options(stream=stream).put("a", source)
                client.with_options(stream=stream).get_into("a", pages)
            with kvmesh.transfer.Engine("127.0.0.1:0") as engine:
                region = engine.register(written)
                engine.peer(engine.address, stream=stream).write([source], [region.address])
            allocator, word = ctypes.CDLL(kvmesh._native.__file__), ctypes.c_uint64
            allocator.kvmesh_gpu_allocate.restype = word
            assert (address := allocator.kvmesh_gpu_allocate(word(4096), 0, None))
            allocator.kvmesh_gpu_free(word(address), word(4096), 0, None)

        graph = torch.cuda.CUDAGraph()
        with ThreadPoolExecutor(1) as thread, torch.cuda.graph(graph, capture_error_mode="global"):
            counter.add_(1)
            thread.submit(use_kvmesh).result()
            counter.add_(1)
        graph.replay()
        print(counter.item(), torch.equal(source, loaded), torch.equal(source, written))
    """
    assert run_python(script, cluster.address, transport, stream) == "3.0 True True"


@needs_gpu
def test_a_call_on_a_stream_under_capture_is_refused_and_the_capture_survives(client):
    counter, graph = torch.zeros(1, device="cuda").add_(1), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        counter.add_(1)
        with pytest.raises(kvmesh.InvalidError, match="being captured"):
            client.put("a", counter)
    graph.replay()
    assert counter.item() == 2


@needs_gpu
def test_work_on_the_cpu_creates_no_cuda_context():
    script = """
        import torch, kvmesh
        with kvmesh.embedded("1MiB") as client:
            client.put("a", torch.ones(8))
            client.get_into("a", kvmesh.Pieces([(target := torch.zeros(8)).data_ptr()], 32))
        print(torch._C._cuda_hasPrimaryContext(0), target.sum().item())
    """
    assert run_python(script) == "False 8.0"


@pytest.mark.timeout(900)
def test_a_second_process_decodes_the_same_tokens_from_stored_kv():
    pytest.importorskip("transformers", reason="needs transformers: run scripts/test-hosts")
    example = [sys.executable, REPOSITORY / "examples" / "share_prefill.py", "--tokens", "512"]
    done = subprocess.run(example, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "the same 16 tokens" in done.stdout
    assert done.stdout.count("first token") == 2
