"""The blocking client."""

import copy
import json
from collections.abc import Sequence
from typing import Any, Literal, Self, TypeAlias, TypedDict, Unpack, cast

from kvmesh import _memory, _native
from kvmesh._lifetime import Closable, close_at_exit
from kvmesh._memory import Batch, Integers, Scattered
from kvmesh._results import CallMetrics, Metrics, Moved, ObjectInfo, Replica, Results
from kvmesh._settings import Duration, Settings, Size, duration, texts
from kvmesh._watch import Watch
from kvmesh.errors import InvalidError, NotFoundError

Pin: TypeAlias = Literal["none", "soft", "hard"]
Encoding: TypeAlias = Literal["plain", "bf16"]


class PutOptions(TypedDict, total=False):
    """The options of `Client.put_many` that also apply to a single put."""

    parent: str | None
    replicas: int
    replace: bool
    pin: Pin
    ttl: Duration | None
    near: str | None
    encoding: Encoding


class Client(Closable):
    """A connection to a cluster, for any number of threads.

    Calls release the GIL and answer Ctrl-C, and return only once nothing can touch their buffers
    any more. GPU copies follow the work queued on torch's current stream.
    """

    def __init__(
        self,
        master: str | Sequence[str] | None = None,
        *,
        memory: Size = 0,
        wait: bool = True,
        **settings: Unpack[Settings],
    ) -> None:
        """Connect to any of the masters, and lend the cluster `memory` until closed.

        With `wait=False`, a client that lends nothing looks for the leader in the background.
        """
        self._core = _native.Client(texts({"master": master, "memory": memory, **settings}), wait)
        self._stream: int | None = None
        self._registered: dict[int, _native.Prepared] = {}
        # What must outlive this handle: the one that it came from, or its cluster.
        self._origin: object = None
        close_at_exit(self)

    def with_options(
        self,
        *,
        namespace: str | None = None,
        timeout: Duration | None = None,
        hold: Duration | None = None,
        stream: int | None = None,
    ) -> Self:
        """Make a handle on the same connection with other settings. `stream` is a CUDA stream's
        handle, to follow in place of torch's current one."""
        handle = self._with_core(
            self._core.derive(
                namespace=namespace,
                timeout=duration("timeout", timeout),
                hold=duration("hold", hold),
            )
        )
        handle._stream = self._stream if stream is None else stream
        return handle

    def _with_core(self, core: _native.Client) -> Self:
        handle = copy.copy(self)
        handle._core, handle._origin = core, self
        return handle

    @property
    def namespace(self) -> str:
        """The namespace of this handle's keys."""
        return self._core.namespace

    @property
    def host(self) -> str:
        """The name of this client's host, as stores on it would report it."""
        return self._core.host

    @property
    def store_address(self) -> str | None:
        """Where the memory that it lends is served, if it lends any."""
        return self._core.store_address

    def put(
        self, key: str, value: Scattered, *, group: str = "", **options: Unpack[PutOptions]
    ) -> bool:
        """Store one object. False means that the key was in use, and kept its bytes."""
        return self.put_many([key], _memory.of_one(value), groups=[group], **options)[0]

    def put_many(
        self,
        keys: Sequence[str],
        values: Batch,
        *,
        parent: str | None = None,
        groups: Sequence[str] | None = None,
        replicas: int = 1,
        replace: bool = False,
        pin: Pin = "none",
        ttl: Duration | None = None,
        near: str | None = None,
        encoding: Encoding = "plain",
    ) -> Results[bool]:
        """Store objects, evicting others as needed. Each result says whether it was written.

        The keys are taken as consecutive blocks of a prompt, after the block `parent`. Objects
        with the same name in `groups` are evicted together. The first put of a key wins, unless
        `replace` is set. `near` is the host or store address for the first copy. With the
        `encoding` "bf16", values are packed without loss wherever that saves an eighth.
        """
        pieces = _memory.of_batch(values)
        stream = _memory.stream_for(pieces, self._stream)
        terms = (replicas, replace, pin, duration("ttl", ttl), near, encoding)
        return Results(*self._core.put(keys, pieces, stream, parent, groups, terms))

    def get(self, key: str) -> bytes:
        """Read one object, or raise `NotFoundError`."""
        return cast(bytes, self.get_many([key])[0])

    def get_many(self, keys: Sequence[str]) -> Results[bytes | None]:
        """Read objects into new `bytes`. `get_many_into` saves a copy."""
        return Results(*self._core.get(keys))

    def get_into(self, key: str, target: Scattered, *, offset: int | None = None) -> int:
        """Read one object into `target`, which may be longer, and return its size. With `offset`,
        fill `target` from that byte of the object on."""
        offsets = None if offset is None else [offset]
        return self.get_many_into([key], _memory.of_one(target), offsets=offsets)[0]

    def get_many_into(
        self, keys: Sequence[str], targets: Batch, *, offsets: Integers | None = None
    ) -> Results[int]:
        """Read objects into `targets`. Each result is the number of bytes read.

        With `offsets`, each target is filled from that byte of its object on; a row of offsets
        gives each of a target's pieces its own. A failed key's target has undefined contents.
        """
        pieces = _memory.of_batch(targets)
        stream = _memory.stream_for(pieces, self._stream)
        return Results(*self._core.get_into(keys, pieces, stream, offsets))

    def exists(self, keys: Sequence[str]) -> list[bool]:
        """Say whether each key has an object. This neither holds them nor counts as using them."""
        return Results(*self._core.exists(keys)).check()

    def __contains__(self, key: str) -> bool:
        return self.exists([key])[0]

    def lookup(self, keys: Sequence[str], *, prefix: bool = True) -> _native.Lookup:
        """Find how much of a prompt is stored, and hold it for as long as the answer is kept.
        With `prefix=False`, also find and hold the keys after the first miss."""
        return self._core.lookup(keys, prefix)

    def stat(self, key: str) -> ObjectInfo:
        """Describe an object, or raise a `NotFoundError` that says why there is none."""
        return cast(ObjectInfo, self.stat_many([key])[0])

    def stat_many(self, keys: Sequence[str]) -> Results[ObjectInfo | None]:
        """Describe objects."""
        answers, errors, _ = self._core.stat(keys)
        infos: list[ObjectInfo | None] = [None] * len(answers)
        for at, answer in enumerate(answers):
            if isinstance(answer, str):
                errors[at] = NotFoundError(f"no object has this key ({answer.replace('_', ' ')})")
            elif answer is not None:
                infos[at] = ObjectInfo(answer[0], [Replica(*it) for it in answer[1]], *answer[2:])
        return Results(infos, dict(sorted(errors.items())), [])

    def keys(self, prefix: str = "", *, away: bool = False) -> list[str]:
        """List the keys that start with `prefix`, in no particular order. With `away`, include
        those that only stores which are away have, as a removal should."""
        return self._core.keys(prefix, away)

    def prefix_by_host(self, keys: Sequence[str]) -> dict[str, int]:
        """Say how many keys, from the first, each host has in any tier. This neither holds them
        nor counts as using them."""
        return self._core.prefix_by_host(keys)

    def watch(
        self, host: str | None = None, *, existing: bool = False, all_namespaces: bool = False
    ) -> Watch:
        """Follow what is stored and removed from now on, on every host or on one. With `existing`,
        report what is already stored too, and again after each `lagged`."""
        return Watch(self._core.watch(host, all_namespaces, existing), self)

    def remove(self, key: str) -> bool:
        """Remove an object, and say whether there was one."""
        return self.remove_many([key])[0]

    def remove_many(self, keys: Sequence[str], *, held: bool = True) -> Results[bool]:
        """Remove objects. With `held=False`, one that a lookup holds stays, with a `HeldError`."""
        return Results(*self._core.remove(keys, held))

    def pin(self, keys: Sequence[str], pin: Pin) -> list[bool]:
        """Set how firmly objects resist eviction, and say whether each key had one."""
        return Results(*self._core.pin(keys, pin)).check()

    def expire(self, keys: Sequence[str], ttl: Duration | None) -> list[bool]:
        """Make objects expire after `ttl`, or never, and say whether each key had one."""
        return Results(*self._core.expire(keys, duration("ttl", ttl))).check()

    def clear(self) -> int:
        """Remove every object of this handle's namespace in one step, and return their number."""
        return self._core.clear()

    def register(self, buffer: Scattered) -> None:
        """Make a buffer that is used again and again faster, which matters for RDMA. Buffers work
        without this. It is kept alive until `unregister` or `close`."""
        pieces = _memory.of_one(buffer)
        address, _ = pieces._only_run()
        if address in self._registered:
            raise InvalidError(f"the buffer at {address:#x} is already registered")
        self._registered[address] = self._core.prepare(pieces)

    def unregister(self, buffer: Scattered) -> None:
        """Undo `register`."""
        address, _ = _memory.of_one(buffer)._only_run()
        if (prepared := self._registered.pop(address, None)) is None:
            raise InvalidError(f"no buffer is registered at {address:#x}")
        prepared.close()

    def warm(self) -> int:
        """Map the stores of this host, and page-lock them if this process uses a GPU, so that the
        first transfer is as fast as later ones. Return how many there are. It takes seconds for a
        large store, and after a timeout the next call goes on from the same place."""
        return self._core.warm()

    def ping(self) -> None:
        """Return once a leader has answered."""
        self._core.ping()

    def status(self) -> dict[str, Any]:
        """Fetch the leader's view of the cluster, with the fields of `kvmesh status --json`."""
        return cast(dict[str, Any], json.loads(self._core.status()))

    def metrics(self) -> Metrics:
        """Report what this connection has done so far."""
        calls, transports = self._core.metrics()
        puts, gets, lookups = (CallMetrics(*fields) for fields in calls)
        return Metrics(puts, gets, lookups, {by: Moved(*it) for by, it in transports.items()})

    def close(self) -> None:
        """Close the connection for all its handles. Calls in progress, and later ones, fail."""
        self._core.close()
        while self._registered:
            self._registered.popitem()[1].close()
