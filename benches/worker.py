"""One process of the comparison. It makes the same calls on whichever package it is told.

Every round moves new bytes under new keys into a zeroed target, and checks all codes and bytes
outside the timed part. One thread has one call in flight.
"""

import contextlib
import importlib
import mmap
import statistics
import sys
import time
import uuid
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection
from typing import Any

import numpy as np

from cases import CASES, MIB, Case
from slowdown import slowdown

# Multiplying by an odd number keeps words distinct, so a misplaced piece shows.
_MIXER = 0x5851F42D4C957F2D


def require(holds: object, what: str) -> None:
    """Stop the benchmark unless all is well."""
    if not holds:
        raise SystemExit(f"{what} went wrong")


class Words:
    """A buffer in host or GPU memory, whose contents follow from a seed."""

    def __init__(self, size: int, on_gpu: bool) -> None:
        self.size = size
        self.library: Any = importlib.import_module("torch") if on_gpu else np
        self.words: Any
        if on_gpu:
            self.words = self.library.arange(size // 8, device="cuda")
            self.address = int(self.words.data_ptr())
        else:
            memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
            memory.madvise(mmap.MADV_HUGEPAGE)
            self.words = np.frombuffer(memory, np.int64)
            self.words[:] = np.arange(size // 8)
            self.address = int(self.words.ctypes.data)
        self.settle: Callable[[], None] = self.library.cuda.synchronize if on_gpu else lambda: None
        self.words *= _MIXER

    def renew(self) -> None:
        """Change every word."""
        self.words += _MIXER // 3
        self.settle()

    def zero(self) -> None:
        """Erase it, which also pushes other data out of the CPU's caches."""
        self.words[:] = 0
        self.settle()

    def starts_like(self, other: "Words", size: int) -> bool:
        """Compare the first `size` bytes."""
        step = 16 * MIB // 8
        parts = (slice(at, min(at + step, size // 8)) for at in range(0, size // 8, step))
        return all((self.words[part] == other.words[part]).all() for part in parts)


def offsets(case: Case, size: int, shuffled: bool) -> Any:
    """Where each key's pieces lie in a buffer of `size` bytes."""
    keys = min(size // (case.piece_bytes * case.pieces_per_key), case.most_keys or size)
    count = keys * case.pieces_per_key
    pieces = np.random.default_rng().permutation(count) if shuffled else np.arange(count)
    return pieces.reshape(case.pieces_per_key, keys).T * case.piece_bytes


def timed(call: Callable[..., Any], calls: Sequence[Any], wanted: int) -> list[float]:
    """Return the seconds that each call took. Every key must get the code `wanted`."""
    seconds, answers = [], []
    for arguments in calls:
        started = time.perf_counter()
        answers.append(call(*arguments))
        seconds.append(time.perf_counter() - started)
    codes = set(np.hstack(answers).tolist())
    require(codes == {wanted}, f"{call.__name__}, with the codes {codes},")
    return seconds


class Worker:
    """Its public methods are the commands that `compare.py` sends."""

    def __init__(self, package: str, size: int, on_gpu: bool) -> None:
        self.package, self.size, self.on_gpu = package, size, on_gpu

    def _make(self, module: str, name: str) -> Any:
        made = getattr(importlib.import_module(f"{self.package}.{module}"), name)
        ours = made.__module__.startswith("kvmesh")
        require(ours == self.package.startswith("kvmesh"), "importing the real Mooncake")
        return made()

    def connect(self, master: str, lent: int) -> None:
        """Join a cluster."""
        self.store = self._make("store", "MooncakeDistributedStore")
        staging = 2 * self.size if self.on_gpu else 16 * MIB
        code = self.store.setup("127.0.0.1", "P2PHANDSHAKE", lent, staging, "tcp", "", master)
        require(code == 0, "setup")

    def allocate(self) -> None:
        """Make and register the buffers of a store's client."""
        self.source, self.target = (Words(self.size, self.on_gpu) for _ in range(2))
        for buffer in (self.source, self.target):
            require(self.store.register_buffer(buffer.address, self.size) == 0, "register_buffer")

    def _calls(self, case: Case, keys: list[str], addresses: Any) -> list[tuple[Any, ...]]:
        addresses = addresses if case.pieces_per_key > 1 else addresses[:, 0]
        columns = (keys, addresses.tolist(), np.full_like(addresses, case.piece_bytes).tolist())
        if (step := case.keys_per_call) == 1:
            return list(zip(*columns, strict=True))
        return [tuple(it[at : at + step] for it in columns) for at in range(0, len(keys), step)]

    def _methods(self, case: Case) -> tuple[Any, Any]:
        if case.keys_per_call == 1:
            return self.store.put_from, self.store.get_into
        if case.pieces_per_key == 1:
            return self.store.batch_put_from, self.store.batch_get_into
        return self.store.batch_put_from_multi_buffers, self.store.batch_get_into_multi_buffers

    def round(self, name: str) -> dict[str, float]:
        """Put and get a case's working set, and return a figure for each operation."""
        case = CASES[name]
        layout, (put, get) = offsets(case, self.size, self.on_gpu), self._methods(case)
        keys = [uuid.uuid4().hex * 2 for _ in layout]
        object_bytes = case.piece_bytes * case.pieces_per_key
        self.source.renew()
        seconds = {"put": timed(put, self._calls(case, keys, layout + self.source.address), 0)}
        self.target.zero()
        gets = self._calls(case, keys, layout + self.target.address)
        seconds["get"] = timed(get, gets, object_bytes)
        require(self.source.starts_like(self.target, len(keys) * object_bytes), "comparing bytes")
        if case.unit == "keys/s":
            seconds["exists"] = timed(self.store.batch_is_exist, [call[:1] for call in gets], 1)
        amount = len(keys) * (object_bytes / 1e9 if case.unit == "GB/s" else 1)
        figures = {
            operation: statistics.median(each) * 1e6 if case.unit == "µs" else amount / sum(each)
            for operation, each in seconds.items()
        }
        if name == "gpu32k":
            figures["slowdown"] = 100 * slowdown(lambda: timed(get, gets, object_bytes))[0]
        timed(self.store.batch_remove, [(keys, True)], 0)
        return figures

    def listen(self) -> tuple[str, int]:
        """Start a transfer engine, and return its name and its buffer's address."""
        self.source = Words(self.size, on_gpu=True)
        self.engine = self._make("engine", "TransferEngine")
        require(self.engine.initialize("127.0.0.1", "P2PHANDSHAKE", "tcp", "") == 0, "initialize")
        require(self.engine.register_memory(self.source.address, self.size) == 0, "register_memory")
        self.source.settle()
        return f"127.0.0.1:{self.engine.get_rpc_port()}", self.source.address

    def push(self, name: str, peer: str, remote: int) -> dict[str, float]:
        """Write new contents to a peer's buffer, in shuffled pages."""
        case = CASES[name]
        pages = offsets(case, self.size, shuffled=True).ravel()
        here, there = ((pages + base).tolist() for base in (self.source.address, remote))
        self.source.renew()
        call = (peer, here, there, [case.piece_bytes] * len(pages))
        [seconds] = timed(self.engine.batch_transfer_sync_write, [call], 0)
        return {"write": self.size / seconds / 1e9}

    def verify(self) -> None:
        """Check that one more push has arrived."""
        if not hasattr(self, "target"):
            self.target = Words(self.size, on_gpu=True)
        self.target.renew()
        require(self.source.starts_like(self.target, self.size), "comparing bytes")


def main() -> None:
    """Obey the commands that arrive on the descriptor in the first argument."""
    commands = Connection(int(sys.argv[1]))
    worker = Worker(*commands.recv())
    with contextlib.suppress(EOFError):
        while True:
            method, *arguments = commands.recv()
            commands.send(getattr(worker, method)(*arguments))


if __name__ == "__main__":
    main()
