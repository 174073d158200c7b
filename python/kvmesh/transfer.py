"""Direct transfer between processes, such as from prefill to decode. It needs no master.

A receiver registers memory and tells a sender its address. The sender writes there, and can add a
notice that arrives only after the bytes have landed.
"""

import contextlib
import ctypes
import os
import threading
from collections import deque
from collections.abc import Generator
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Unpack

from kvmesh import _memory, _native
from kvmesh._lifetime import Closable, close_at_exit
from kvmesh._memory import Batch, Integers, Scattered
from kvmesh._settings import Duration, EngineSettings, Size, duration, text, texts
from kvmesh._workers import in_background
from kvmesh.errors import ClosedError, KvmeshError, TimedOutError

__all__ = ["Engine", "Notice", "Peer", "Region", "RemoteRegion", "Transfer"]

_NOTICE_POLL = timedelta(milliseconds=50)


@dataclass(frozen=True)
class Notice:
    """A peer's message. The bytes that were sent with it have landed."""

    sender: int
    """The sending engine's id."""
    body: bytes


@dataclass(frozen=True)
class RemoteRegion:
    """Memory that a peer offers."""

    address: int
    length: int
    gpu: int | None


class Region(Closable):
    """Memory that peers can read and write, until it or its engine is closed."""

    def __init__(self, engine: "Engine", core: _native.Region) -> None:
        self.address, self.length = core.address, core.length
        self._open, self._timeout = engine._regions, engine._core.timeout
        self._process = os.getpid()
        self._open[self] = core

    def memory(self) -> memoryview:
        """View a region of host memory. The view keeps the memory alive, but must not be used in
        a forked child, which does not inherit allocated regions."""
        if self._process != os.getpid():
            raise ClosedError("this region was inherited through a fork; make a new engine")
        if (core := self._open.get(self)) is None:
            raise ClosedError("the region is closed")
        if core.gpu is not None:
            raise TypeError("the region is in GPU memory; use the tensor that was registered")
        array = (ctypes.c_ubyte * self.length).from_address(self.address)
        vars(array)["owner"] = core
        return memoryview(array).cast("B")

    def close(self) -> None:
        """Refuse peers, and return once none can touch the memory. After a `TimedOutError` a
        paused peer still can: close again before reusing it."""
        self._retire(self._timeout)

    def _retire(self, timeout: timedelta) -> None:
        if (core := self._open.get(self)) is not None and self._process == os.getpid():
            core.retire(timeout)
            self._open.pop(self, None)


class Transfer:
    """A batch in the background. Awaiting it gives the name of the transport."""

    def __init__(self, core: _native.Transfer) -> None:
        self._core = core

    def done(self) -> bool:
        """Say whether it has ended, well or not, so that its memory is the caller's again."""
        return self._core.done()

    def wait(self, timeout: Duration | None = None) -> str:
        """Return the transport that carried it, or raise what went wrong. If only `timeout`
        passes, the transfer goes on."""
        if (transport := self._core.wait(duration("timeout", timeout))) is None:
            raise TimedOutError("the transfer is still under way; wait again, or cancel it")
        return transport

    def cancel(self) -> None:
        """Start stopping it. Wait for it before reusing its memory."""
        self._core.cancel()

    def __await__(self) -> Generator[Any, None, str]:
        return in_background(self.wait, self.cancel).__await__()


class Peer:
    """Another engine. The link opens on first use, and again after it breaks.

    `local` is a list of buffers or a `Pieces`, and `remote` has an address in the peer for each.
    Success means that the bytes are visible at the destination.
    """

    def __init__(
        self, engine: "Engine", address: str, timeout: Duration | None, stream: int | None
    ) -> None:
        self._core, self._engine = engine._core.peer(address), engine
        self._timeout, self._stream = engine._timeout(timeout), stream

    def write(self, local: Batch, remote: Integers, *, notice: bytes | None = None) -> str:
        """Write to the peer, then deliver `notice`. Returns the transport's name."""
        if notice is None:
            return self._core.transfer(self._order(True, local, remote), self._timeout)
        transfer = self.submit_write(local, remote, notice=notice)
        try:
            return transfer.wait()
        finally:
            # After Ctrl-C it is still under way, and the memory not yet the caller's.
            transfer.cancel()
            with contextlib.suppress(KvmeshError):
                transfer.wait()

    def read(self, local: Batch, remote: Integers) -> str:
        """Read from the peer. Returns the transport's name."""
        return self._core.transfer(self._order(False, local, remote), self._timeout)

    def submit_write(
        self, local: Batch, remote: Integers, *, notice: bytes | None = None
    ) -> Transfer:
        """Start a `write`. Submissions to one peer run in order."""
        order = self._order(True, local, remote)
        return self._engine._track(self._core.submit(order, notice, self._timeout))

    def submit_read(self, local: Batch, remote: Integers) -> Transfer:
        """Start a `read`."""
        order = self._order(False, local, remote)
        return self._engine._track(self._core.submit(order, None, self._timeout))

    def notify(self, notice: bytes) -> None:
        """Deliver up to 4 KiB, after the bytes of every transfer that has ended."""
        self._core.notify(notice, self._timeout)

    def ping(self) -> int:
        """Make a round trip, and return the id of the engine that answers."""
        # An open connection knows the id without asking, even of a peer that has stopped.
        self._core.regions(self._timeout)
        return self._core.id(self._timeout)

    def regions(self) -> list[RemoteRegion]:
        """List the peer's regions, by address."""
        return [RemoteRegion(*fields) for fields in self._core.regions(self._timeout)]

    def resume(self) -> None:
        """Answer a `RevokedError`, having given up all work that the peer asked for before."""
        self._core.resume()

    def _order(
        self, writes: bool, local: Batch, remote: Integers
    ) -> tuple[bool, _native.Pieces, Integers, int]:
        pieces = _memory.of_batch(local)
        return writes, pieces, remote, _memory.stream_for(pieces, self._stream)


class Engine(Closable):
    """Moves bytes between this process and its peers, over the fastest transport that works."""

    def __init__(self, listen: str | None = None, **settings: Unpack[EngineSettings]) -> None:
        """Start it. Peers can connect only if it listens; port 0 takes a free port."""
        self._core = _native.Engine(texts({"listen": listen, **settings}))
        self._regions: dict[Region, _native.Region] = {}
        self._unfinished: deque[_native.Transfer] = deque()
        # Notices that were taken for a task, which may have been cancelled since.
        self._taken: deque[Notice] = deque()
        self._tracking = threading.Lock()
        close_at_exit(self)

    @property
    def address(self) -> str | None:
        """Where peers reach it, if it listens."""
        return self._core.address

    @property
    def id(self) -> int:
        """What tells it from every other engine, past or future."""
        return self._core.id

    def register(self, buffer: Scattered) -> Region:
        """Let peers reach a buffer in host or GPU memory, which is kept alive meanwhile."""
        return Region(self, self._core.register(_memory.of_one(buffer)))

    def allocate(self, size: Size) -> Region:
        """Allocate zeroed host memory that peers on this host can map, which is faster."""
        return Region(self, self._core.allocate(_native.size("size", text(size))))

    def peer(
        self, address: str, *, timeout: Duration | None = None, stream: int | None = None
    ) -> Peer:
        """Name the engine at `host:port`. GPU copies follow `stream`, or torch's current one."""
        return Peer(self, address, timeout, stream)

    def next_notice(self, timeout: Duration | None = None) -> Notice | None:
        """Take the oldest notice, or None if there is none within `timeout`."""
        with contextlib.suppress(IndexError):
            return self._taken.popleft()
        fields = self._core.next_notice(duration("timeout", timeout))
        return None if fields is None else Notice(*fields)

    async def next_notice_async(self) -> Notice:
        """Take the oldest notice. Cancelling this loses none."""
        while (notice := self.next_notice(0)) is None:
            await in_background(self._await_notice)
        return notice

    def revoke(self, sender: int) -> None:
        """Cut off the engine with this id, and return once nothing that it began can land."""
        self._core.revoke(sender, self._core.timeout)

    def close(self) -> None:
        """Refuse peers, fail the transfers in progress and close the regions. After a
        `TimedOutError` a paused peer can still touch those that stay open: close again."""
        self._core.close()
        self._unfinished.clear()
        timeout, stuck = self._core.timeout, None
        for region in list(self._regions):
            try:
                region._retire(timeout)
            except TimedOutError as error:
                timeout, stuck = timedelta(0), error
        if stuck is not None:
            raise stuck

    def _close_for_exit(self) -> None:
        # Nothing will reuse the memory, so no paused peer is worth waiting for.
        self._core.close()

    def _await_notice(self) -> None:
        if (fields := self._core.next_notice(_NOTICE_POLL)) is not None:
            self._taken.append(Notice(*fields))

    def _timeout(self, chosen: Duration | None) -> timedelta:
        parsed = duration("timeout", chosen)
        return self._core.timeout if parsed is None else parsed

    def _track(self, transfer: _native.Transfer) -> Transfer:
        """Keep a transfer going even if the caller drops its handle."""
        with self._tracking:
            while self._unfinished and self._unfinished[0].done():
                self._unfinished.popleft()
            self._unfinished.append(transfer)
        return Transfer(transfer)
