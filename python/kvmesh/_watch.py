"""Following what is stored and removed."""

from collections import deque
from dataclasses import dataclass
from itertools import starmap
from typing import Self

from kvmesh import _native
from kvmesh._lifetime import Closable
from kvmesh._settings import Duration, duration
from kvmesh.errors import ClosedError


@dataclass(slots=True)
class Event:
    """One step of a `Watch`.

    Events maintain a set of (namespace, key, host, tier). One may add what the set already has, or
    remove what it lacks.
    """

    kind: str
    """`stored` or `removed`; or, with the other fields empty, `lagged` if events were missed and
    `synced` at the end of a listing. Ignore kinds that you do not know."""
    namespace: str
    key: str
    host: str
    tier: str
    """`dram`, `gpu` or `disk`."""
    index: int
    """The masters' log index as of which this holds."""


class Watch(Closable):
    """The committed changes to a cluster's objects, in order and across failovers.

    One thread at a time may read it. Iteration ends when the watch or its client is closed. Any
    other error loses nothing: the next read carries on from the same place.
    """

    def __init__(self, core: _native.Watch, client: object) -> None:
        """Use `Client.watch`."""
        self._core = core
        self._client = client
        self._unread: deque[Event] = deque()

    def poll(self, timeout: Duration | None = None) -> list[Event]:
        """Return the next events, or none if `timeout` passes first."""
        if not self._unread:
            return list(starmap(Event, self._core.poll(duration("timeout", timeout))))
        events, self._unread = self._unread, deque()
        return list(events)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Event:
        unread = self._unread
        if not unread:
            try:
                unread.extend(self.poll())
            except ClosedError:
                raise StopIteration from None
        return unread.popleft()

    def close(self) -> None:
        """Stop watching. Any thread may call it."""
        self._unread = deque()
        self._core.close()
