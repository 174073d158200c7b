"""A client that waits for a missing master in the background, so that its callers need not."""

import contextlib
import threading
import time
import weakref
from collections.abc import Callable

from kvmesh._client import Client
from kvmesh._native import Pieces
from kvmesh.compat._common import report
from kvmesh.errors import ClosedError, InvalidError, KvmeshError, TimedOutError, UnavailableError

_PING_TIMEOUT = "2s"
_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 1.0
# How long stores take to rejoin a master that has restarted empty.
_REJOIN_SECONDS = 3.0


class OutageError(UnavailableError):
    """A call was not tried. This is no news about the master."""


class MasterLink:
    """After one call has found no master, `client` raises at once until a master answers."""

    def __init__(self, connect: Callable[[], Client]) -> None:
        self._connect = connect
        self._lock = threading.Lock()
        self._closed = threading.Event()
        # Why calls fail at once. A thread runs `_recover` for as long as it is set.
        self._outage: str | None = None
        self._cluster: object = None
        self._rejoined_by = 0.0
        self._patient: Client | None = None
        # Its puts do not wait for stores to join.
        self.connected: Client | None = None
        # The size of each registered buffer, by address.
        self.buffers: dict[int, int] = {}

    @property
    def client(self) -> Client:
        """The client, unless its calls would only wait."""
        outage, client = self._outage, self.connected
        if outage is not None or client is None:
            raise OutageError(f"{outage or 'not connected'}; calls fail until a master is back")
        return client

    def connect(self) -> None:
        """Make one attempt to connect, and register the buffers that were given meanwhile."""
        client = self._connect()
        # A master that came up late is as new to the stores as a restarted one.
        if self._outage is None:
            with contextlib.suppress(KvmeshError):
                self._cluster = client.with_options(timeout=_PING_TIMEOUT).status()["cluster"]
        with self._lock:
            if self._closed.is_set():
                client.close()
                raise ClosedError("the store is closed")
            for address, size in list(self.buffers.items()):
                try:
                    client.register(Pieces([address], size))
                except KvmeshError as error:
                    # The buffer still works, only more slowly.
                    report(error)
                    del self.buffers[address]
            self._patient = client
            self.connected = client._with_core(client._core.without_waiting_for_stores())

    def note(self, error: KvmeshError) -> None:
        """Begin an outage if `error` means that no master answers."""
        if self._outage is not None or type(error) not in (UnavailableError, TimedOutError):
            return
        # A slow store also runs a call out of time, and must not fail the calls to other stores.
        if isinstance(error, TimedOutError) and self.connected is not None and self._attempt():
            return
        with self._lock:
            if self._outage is None:
                self._outage = str(error)
                arguments = (weakref.ref(self), self._closed)
                threading.Thread(target=_recover, args=arguments, daemon=True).start()

    def client_for_joining_stores(self) -> Client | None:
        """A client whose puts wait for stores, if the master has lately started anew."""
        with contextlib.suppress(KvmeshError):
            cluster = self.client.with_options(timeout=_PING_TIMEOUT).status()["cluster"]
            if cluster != self._cluster:
                self._rejoined_by, self._cluster = time.monotonic() + _REJOIN_SECONDS, cluster
        return self._patient if time.monotonic() < self._rejoined_by else None

    def ping(self) -> None:
        """Raise unless a master answers soon."""
        self.client.with_options(timeout=_PING_TIMEOUT).ping()

    def _attempt(self) -> bool:
        try:
            if self.connected is None:
                self.connect()
            else:
                self.connected.with_options(timeout=_PING_TIMEOUT).ping()
        except KvmeshError as error:
            # The cause may change: a master that has come up may refuse our token.
            self._outage = self._outage and str(error)
            return False
        return True

    def register(self, address: int, size: int) -> None:
        """Register a buffer, now or on connecting."""
        pieces = Pieces([address], size)
        with self._lock:
            if address in self.buffers:
                raise InvalidError(f"the buffer at {address:#x} is already registered")
            if self.connected is not None:
                self.connected.register(pieces)
            self.buffers[address] = size

    def unregister(self, address: int) -> None:
        """Undo `register`."""
        with self._lock:
            if self.buffers.pop(address, None) is None:
                raise InvalidError(f"no buffer is registered at {address:#x}")
            if self.connected is not None:
                self.connected.unregister(Pieces([address], 0))

    def close(self) -> None:
        """Disconnect, and stop trying to connect."""
        with self._lock:
            self._closed.set()
        if self.connected is not None:
            self.connected.close()


def _recover(reference: weakref.ref[MasterLink], closed: threading.Event) -> None:
    """The reference is weak, so that dropping a store ends this too."""
    pause = _FIRST_PAUSE
    while not closed.wait(pause) and (link := reference()) is not None:
        if link._attempt():
            link._outage = None
            return
        del link
        pause = min(2 * pause, _LONGEST_PAUSE)
