"""Packed bf16 beside plain bytes, from Python, with the store in another process.

    python benches/packed.py pages         shuffled GPU pages, against one pinned copy
    python benches/packed.py beside        a matrix product, beside nonstop loads
    python benches/packed.py first-load    a new process's first load from a large, full store
    python benches/packed.py link          host memory over 1 Gbit/s; needs `tc`
    python benches/packed.py model         how well a real model's KV packs; needs transformers

Several may be named. Values are normally distributed, and checked outside the timed part.
"""

import argparse
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

import kvmesh
from kvmesh._client import Encoding
from processes import KVMESH, Processes, isolate
from slowdown import slowdown

ENCODINGS: list[Encoding] = ["plain", "bf16"]
ROUNDS = 9
BLOCK_BYTES = 2 << 20
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def start_pool(processes: Processes, memory: int, **settings: Any) -> kvmesh.Client:
    """Start a master and a store, and connect."""
    master = processes.kvmesh_master(sys.executable)
    processes.spawn([*KVMESH, "store", "--master", master, "--memory", memory])
    client = processes.enter_context(kvmesh.Client(master, timeout=300, **settings))
    while not client.status()["stores"]:
        time.sleep(0.1)
    return client


def seconds(work: Callable[[], object]) -> float:
    """Time one call."""
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


class Pages:
    """A cache whose blocks of 2 MiB are each scattered over pages."""

    def __init__(self, page_bytes: int, total_bytes: int = 1 << 30, device: str = "cuda") -> None:
        self.source = torch.randn(total_bytes // 2, dtype=torch.bfloat16, device=device)
        self.target = torch.zeros_like(self.source)
        self.keys = [str(at) for at in range(total_bytes // BLOCK_BYTES)]
        order = np.random.default_rng(1).permutation(total_bytes // page_bytes)
        self._offsets, self._page_bytes = order.reshape(len(self.keys), -1) * page_bytes, page_bytes
        self._addresses = [it.data_ptr() + self._offsets for it in (self.source, self.target)]

    def put(self, client: kvmesh.Client, encoding: Encoding) -> None:
        """Store all blocks."""
        pieces = kvmesh.Pieces(self._addresses[0], self._page_bytes)
        client.put_many(self.keys, pieces, encoding=encoding).check()

    def get(self, client: kvmesh.Client) -> None:
        """Load all blocks."""
        client.get_many_into(self.keys, kvmesh.Pieces(self._addresses[1], self._page_bytes)).check()

    def check(self) -> None:
        """Compare what was loaded, and wipe it."""
        if not torch.equal(self.source, self.target):
            raise SystemExit("wrong bytes")
        self.target.zero_().sum().item()

    def rates(self, client: kvmesh.Client, encoding: Encoding, rounds: int) -> list[float]:
        """The median GB/s of puts and of gets."""
        times = []
        for _ in range(rounds):
            client.clear()
            time.sleep(0.05)
            put = seconds(partial(self.put, client, encoding))
            times.append((put, seconds(partial(self.get, client))))
            self.check()
        return [self.source.nbytes / statistics.median(it) / 1e9 for it in zip(*times, strict=True)]


def pages(processes: Processes, _: argparse.Namespace) -> None:
    """Print each size of page and each encoding, as shares of one pinned copy."""
    client = start_pool(processes, 2 << 30)
    on_gpu = torch.zeros(1 << 30, dtype=torch.uint8, device="cuda")
    pinned = torch.zeros(1 << 30, dtype=torch.uint8, pin_memory=True)
    client.warm()
    limits = [
        on_gpu.nbytes / statistics.median(seconds(copy) for _ in range(ROUNDS)) / 1e9
        for copy in (partial(pinned.copy_, on_gpu), partial(on_gpu.copy_, pinned))
    ]
    print(f"One pinned copy: {limits[0]:.1f} / {limits[1]:.1f} GB/s")
    for kibibytes in (2, 8, 32, 256):
        cache = Pages(kibibytes << 10)
        for encoding in ENCODINGS:
            put, get = cache.rates(client, encoding, ROUNDS)
            shares = f"{put / limits[0]:.0%} / {get / limits[1]:.0%}"
            print(f"Pages of {kibibytes} KiB, {encoding}: {put:.1f} / {get:.1f} GB/s, {shares}")


def beside(processes: Processes, _: argparse.Namespace) -> None:
    """Print how much nonstop loads of 32 KiB pages slow a product of two 8,192-square matrices."""
    client, cache = start_pool(processes, 2 << 30), Pages(32 << 10)

    def measure(load: Callable[[], object]) -> tuple[float, float]:
        share, rate = np.median([slowdown(load) for _ in range(3)], axis=0)
        return share, rate * cache.source.nbytes / 1e9

    print(f"Beside nothing: {measure(partial(time.sleep, 0.01))[0]:.1%} slower")
    for encoding in ENCODINGS:
        cache.rates(client, encoding, 1)
        share, rate = measure(partial(cache.get, client))
        cache.check()
        print(f"Beside {encoding} loads at {rate:.0f} GB/s: {share:.1%} slower")


def first_load(processes: Processes, options: argparse.Namespace) -> None:
    """Fill a store, with the blocks to load spread all over it. A new client warms it as a
    connector does, beside small kernels whose longest delay is printed too."""
    client, cache = start_pool(processes, options.gibibytes << 30), Pages(32 << 10)
    filler = bytes((options.gibibytes << 30) // len(cache.keys) - BLOCK_BYTES)
    blocks = cache.source.view(len(cache.keys), -1).cpu()
    for key, block in zip(cache.keys, blocks, strict=True):
        client.put_many([key, f"filler/{key}"], [block, filler]).check()
    targets = kvmesh.Pieces(
        cache.target.data_ptr() + np.arange(len(cache.keys))[:, None] * BLOCK_BYTES, BLOCK_BYTES
    )
    master = client.status()["masters"][0]["address"]
    with kvmesh.Client(master, timeout=300) as new, ThreadPoolExecutor(1) as thread:
        warming, small, delays = thread.submit(seconds, new.warm), cache.target[:8], []
        while not warming.done():
            delays.append(seconds(lambda: float(small.sum())))
            time.sleep(0.001)
        load = partial(new.get_many_into, cache.keys, targets)
        times = [seconds(load)]
        cache.check()
        times += [seconds(load) for _ in range(ROUNDS)]
    usual, worst = (1e3 * it for it in np.percentile(delays, [99, 100]))
    print(f"Warming {options.gibibytes} GiB took {warming.result():.1f} s")
    print(f"A small kernel meanwhile: {usual:.1f} ms at the 99th percentile, {worst:.1f} at worst")
    first, later = 1e3 * times[0], 1e3 * statistics.median(times[1:])
    print(f"First load of 1 GiB: {first:.1f} ms; later: {later:.1f} ms; {first / later:.2f} times")


def link(processes: Processes, _: argparse.Namespace) -> None:
    """Print the rates of host memory, with loopback limited to 1 Gbit/s."""
    client = start_pool(processes, 1 << 29, transport="tcp")
    qdisc = ["tc", "qdisc", "add", "dev", "lo", "root", "tbf"]
    subprocess.run([*qdisc, "rate", "1gbit", "burst", "256k", "latency", "20ms"], check=True)
    processes.callback(subprocess.run, ["tc", "qdisc", "del", "dev", "lo", "root"])
    cache = Pages(32 << 10, 256 << 20, "cpu")
    plain, packed = (np.array(cache.rates(client, it, 3)) * 1e3 for it in ENCODINGS)
    for call, ours, theirs in zip(("Put", "Get"), packed, plain, strict=True):
        print(f"{call}: {ours:.0f} MB/s packed, {theirs:.0f} plain, {ours / theirs:.2f} times")


def model(processes: Processes, _: argparse.Namespace) -> None:
    """Print the gain on a model's KV for the README, in blocks of 64 tokens as vLLM lays them."""
    import transformers

    text = (Path(__file__).parents[1] / "README.md").read_text()
    tokens = transformers.AutoTokenizer.from_pretrained(MODEL)(text, return_tensors="pt").input_ids
    network = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.bfloat16)
    with torch.inference_mode():
        layers = network(tokens[:, : tokens.shape[1] // 64 * 64]).past_key_values.layers
    cache = torch.stack([torch.cat([it.keys[0], it.values[0]], dim=-1) for it in layers])
    blocks = [block.contiguous() for block in cache.split(64, dim=2)]
    client, keys = start_pool(processes, 1 << 28), [str(at) for at in range(len(blocks))]
    client.put_many(keys, blocks, encoding="bf16").check()
    gains = [it.size / (it.stored_bytes or 0) for it in client.stat_many(keys) if it]
    print(f"{len(gains)} blocks: {statistics.harmonic_mean(gains):.3f}; worst {min(gains):.3f}")


CASES = {"pages": pages, "beside": beside, "first-load": first_load, "link": link, "model": model}


def main() -> None:
    """Run the cases, each with a pool of its own."""
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("cases", nargs="+", choices=CASES)
    parser.add_argument("--gibibytes", type=int, default=64, help="the store of first-load")
    parser.add_argument("--isolated", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    # The model may have to be downloaded, and its case listens on loopback alone.
    if options.cases != ["model"]:
        isolate(options.isolated)
    for case in options.cases:
        with Processes(sys.stderr.buffer) as processes:
            CASES[case](processes, options)


if __name__ == "__main__":
    main()
