"""The asyncio client."""

import functools
from collections.abc import Callable, Coroutine, Sequence
from typing import Any, Concatenate, ParamSpec, Self, TypeVar, Unpack

from kvmesh import _memory, _native
from kvmesh._client import Client
from kvmesh._settings import Settings, Size
from kvmesh._workers import in_background

P = ParamSpec("P")
T = TypeVar("T")


def _awaitable(
    method: Callable[Concatenate[Client, P], T],
) -> Callable[Concatenate["AsyncClient", P], Coroutine[Any, Any, T]]:
    @functools.wraps(method)
    def start(self: "AsyncClient", /, *args: P.args, **kwargs: P.kwargs) -> Coroutine[Any, Any, T]:
        # Taken now: the coroutine may first run outside the caller's `torch.cuda.stream` block.
        streams, cancel = _memory.current_streams(), _native.Cancel()
        client = self.blocking._with_core(self.blocking._core.derive(cancel=cancel))

        def call() -> T:
            _memory.borrowed_streams.set(streams)
            return method(client, *args, **kwargs)

        return in_background(call, cancel.cancel)

    return start


class AsyncClient:
    """The asyncio form of a `Client`, whose methods it mirrors.

    A call keeps its buffers alive. Cancelling it returns once nothing can touch them any more.
    """

    def __init__(self, blocking: Client) -> None:
        """Share the connection and the settings of a blocking handle."""
        self.blocking = blocking

    @classmethod
    async def connect(
        cls,
        master: str | Sequence[str] | None = None,
        *,
        memory: Size = 0,
        **settings: Unpack[Settings],
    ) -> Self:
        """Connect as `Client` does, without blocking the event loop."""
        return cls(await in_background(lambda: Client(master, memory=memory, **settings)))

    put = _awaitable(Client.put)
    put_many = _awaitable(Client.put_many)
    get = _awaitable(Client.get)
    get_many = _awaitable(Client.get_many)
    get_into = _awaitable(Client.get_into)
    get_many_into = _awaitable(Client.get_many_into)
    exists = _awaitable(Client.exists)
    lookup = _awaitable(Client.lookup)
    stat = _awaitable(Client.stat)
    stat_many = _awaitable(Client.stat_many)
    keys = _awaitable(Client.keys)
    prefix_by_host = _awaitable(Client.prefix_by_host)
    remove = _awaitable(Client.remove)
    remove_many = _awaitable(Client.remove_many)
    pin = _awaitable(Client.pin)
    expire = _awaitable(Client.expire)
    clear = _awaitable(Client.clear)
    register = _awaitable(Client.register)
    unregister = _awaitable(Client.unregister)
    warm = _awaitable(Client.warm)
    ping = _awaitable(Client.ping)
    status = _awaitable(Client.status)

    async def close(self) -> None:
        """Close the connection for all its handles."""
        await in_background(self.blocking.close)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()
