import asyncio
import random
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
ROUTES = [("cpu", "cpu")] + [
    pytest.param(*it, marks=needs_gpu)
    for it in [("cuda", "cuda"), ("cuda", "cpu"), ("cpu", "cuda")]
]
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
@pytest.mark.parametrize("api", ["blocking", "packed", "asyncio", "drop-in"])
def test_a_put_follows_the_work_queued_on_the_current_stream(cluster, client, api):
    tensor = torch.zeros(1 << 20, dtype=torch.uint8, device="cuda")
    store = MooncakeDistributedStore()
    store.setup("127.0.0.1", "", 0, 0, "tcp", "", cluster.address, tenant_id=client.namespace)
    put = {
        "blocking": lambda key: client.put(key, tensor),
        "packed": lambda key: client.put(key, tensor, encoding="bf16"),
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


def stored_share(client, key):
    info = client.stat(key)
    return info.stored_bytes / info.size


@pytest.mark.parametrize("transport", ["shm", "tcp"])
@pytest.mark.parametrize(("packer", "unpacker"), ROUTES)
def test_packed_values_of_any_shape_come_back_exactly(cluster, packer, unpacker, transport):
    rng = random.Random(1)
    torch.manual_seed(1)

    def cut(tensor):
        """Pieces of any length and alignment, or whole pages."""
        if rng.random() < 0.3:
            return list(tensor.split(rng.choice([2048, 8192, 32768])))
        cuts = sorted(rng.randrange(len(tensor) + 1) for _ in range(rng.randrange(9)))
        return list(tensor.tensor_split(cuts))

    numbers = torch.randn(3 << 20, dtype=torch.bfloat16)
    odd = torch.randint(len(numbers), (3000,))
    numbers.view(torch.int16)[odd] = torch.randint(1 << 14, (3000,), dtype=torch.int16)
    numbers[:4096], numbers[5000] = 0, float("nan")
    plain = numbers.view(torch.uint8)
    values = [plain[: rng.randrange(1 << rng.randrange(14, 22))] for _ in range(40)]
    values += [plain, torch.randint(256, (1 << 20,), dtype=torch.uint8)]
    keys = [str(at) for at in range(len(values))]
    with cluster.connect(namespace=f"{packer}/{unpacker}/{transport}", transport=transport) as it:
        it.put_many(keys, [cut(value.to(packer)) for value in values], encoding="bf16").check()
        assert stored_share(it, keys[-2]) < 0.77 and stored_share(it, keys[-1]) == 1

        # The last byte of each target must stay as it is.
        targets = [torch.full((len(value) + 1,), 9, dtype=torch.uint8) for value in values]
        targets = [target.to(unpacker) for target in targets]
        it.get_many_into(keys, [cut(target) for target in targets]).check()
        for value, target in zip(values, targets, strict=True):
            assert torch.equal(target[:-1].cpu(), value) and target[-1] == 9

        ranges = [(rng.randrange(len(plain) - 99_999), rng.randrange(99_999)) for _ in range(20)]
        parts = [torch.zeros(length, dtype=torch.uint8, device=unpacker) for _, length in ranges]
        parts[0] = parts[0].cpu() if transport == "tcp" else parts[0]
        it.get_many_into([keys[-2]], [parts], offsets=[[start for start, _ in ranges]]).check()
        for (start, length), part in zip(ranges, parts, strict=True):
            assert torch.equal(part.cpu(), plain[start : start + length])
        it.clear()


@needs_gpu
@pytest.mark.parametrize("encoding", ["plain", "bf16"])
def test_batches_and_values_larger_than_the_gpus_staging_come_back_exactly(encoding):
    source = torch.randn(6000, 16384, dtype=torch.bfloat16, device="cuda")
    order = torch.randperm(len(source)).view(100, -1).tolist()
    keys = [str(at) for at in range(len(order))]
    with kvmesh.embedded("1GiB") as client, ThreadPoolExecutor(16) as threads:
        assert client.warm() == 1
        client.put_many(keys, [[source[it] for it in row] for row in order], encoding=encoding)
        client.put("whole", source.cpu(), encoding=encoding)
        for key in ("0", "whole"):
            assert (stored_share(client, key) < 0.77) == (encoding == "bf16")

        def load(number):
            target = torch.zeros_like(source)
            if number == 0:
                client.get_into("whole", target)
            else:
                client.get_many_into(keys, [[target[it] for it in row] for row in order]).check()
            return torch.equal(source, target)

        assert all(threads.map(load, range(32)))


@pytest.mark.parametrize("device", DEVICES)
def test_a_packed_value_that_was_overwritten_is_an_error(device):
    source = torch.randn(1 << 20, dtype=torch.bfloat16, device=device)
    with kvmesh.embedded("4MiB") as client, kvmesh.transfer.Engine() as engine:
        client.put("a", source, encoding="bf16")
        peer = engine.peer(client.stat("a").replicas[0].address)
        [region] = peer.regions()
        peer.write([random.Random(1).randbytes(4 << 20)], [region.address])
        with pytest.raises(kvmesh.TransferError, match="damaged"):
            client.get_into("a", torch.zeros_like(source))
    assert source.sum().isfinite()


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
