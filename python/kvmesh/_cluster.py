"""A cluster inside this process."""

from typing import Unpack

from kvmesh import _native
from kvmesh._client import Client
from kvmesh._lifetime import Closable, close_at_exit
from kvmesh._settings import Settings, Size, texts


class LocalCluster(Closable):
    """A master and a store on free loopback ports, with nothing kept on disk."""

    def __init__(self, memory: Size, **settings: Unpack[Settings]) -> None:
        """Start it with `memory` to store objects in. Its clients inherit `settings`."""
        self._core = _native.Cluster(texts({"memory": memory, **settings}))
        self._settings = settings
        close_at_exit(self)

    @property
    def address(self) -> str:
        """Where the master listens. Other processes on this host can use it too."""
        return self._core.address

    def connect(self, **settings: Unpack[Settings]) -> Client:
        """Connect a new client."""
        client = Client(self.address, **(self._settings | settings))
        client._origin = self
        return client

    def close(self) -> None:
        """Stop it. Its objects are gone."""
        self._core.close()


class _Embedded(Client):
    def __init__(self, cluster: LocalCluster, settings: Settings) -> None:
        self._cluster = cluster
        super().__init__(cluster.address, **settings)

    def close(self) -> None:
        super().close()
        self._cluster.close()


def embedded(memory: Size, **settings: Unpack[Settings]) -> Client:
    """Start a `LocalCluster`, and return a client that stops it on closing."""
    return _Embedded(LocalCluster(memory, **settings), settings)
