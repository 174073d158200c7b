"""The store as a serving engine sees it: a cache whose every fault is a quick, logged miss."""

import os
import socket
import threading
import time
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from typing import Any, TypeVar

from kvmesh._client import Client, Encoding
from kvmesh._memory import Integers, Scattered
from kvmesh._native import Cancel, Lookup, Pieces
from kvmesh._results import ObjectInfo, Results
from kvmesh._settings import Settings, duration
from kvmesh._workers import Workers
from kvmesh.connectors import _identity
from kvmesh.connectors._logs import log
from kvmesh.errors import (
    ClosedError,
    DeniedError,
    InvalidError,
    KvmeshError,
    NotFoundError,
    TimedOutError,
    UnavailableError,
)

T = TypeVar("T")

SETTINGS = frozenset(
    {*Settings.__annotations__, "master", "memory"}
    | {"replicas", "lookup_timeout", "identity", "encoding"}
)
MAX_KEYS_PER_CALL = 131_072

_DEFAULT_TIMEOUT = "10s"
_DEFAULT_LOOKUP_TIMEOUT = "1s"
_DEFAULT_HOLD = "10s"
_PROBE_PAUSE_SECONDS = 0.2
_QUIET_SECONDS = 5.0
# Each attempt fetches the whole status, so thousands of engines must not make them often.
_FIRST_WARM_SECONDS, _LAST_WARM_SECONDS = 1.0, 600.0
# A namespace's facts are an object like any other, so they are stored again now and then.
_PUBLISH_SECONDS = 30.0
# The version of what connectors store. Data of another version is never looked at.
_FORMAT = 2


class Cache:
    """A connector's connection. While no master answers, lookups and saves fail at once."""

    def __init__(self, settings: Mapping[str, Any], others: Set[str] = frozenset()) -> None:
        """Raise for wrong settings or a wrong token, but not for a master that is down. `others`
        names the settings that the connector reads for itself."""
        if unknown := sorted(set(settings) - SETTINGS - others):
            known = ", ".join(sorted(SETTINGS | others))
            raise InvalidError(f"{unknown[0]!r} is not a kvmesh setting; choose from {known}")
        given = {name: value for name, value in settings.items() if name not in others}
        replicas = str(given.pop("replicas", 1))
        if not replicas.isdecimal() or int(replicas) == 0:
            raise InvalidError(f"replicas: {replicas!r} is not a number of copies")
        self.replicas = int(replicas)
        encoding = str(given.pop("encoding", "auto")).lower()
        if encoding not in ("auto", "plain", "bf16"):
            raise InvalidError(f"encoding: {encoding!r} is not auto, plain or bf16")
        self._may_pack = encoding != "plain"
        self.encoding: Encoding = "bf16" if encoding == "bf16" else "plain"
        self.identity: str | None = given.pop("identity", None)
        """The operator's name for the model, which stands in for its weights and settings."""
        if self.identity is not None and not (isinstance(self.identity, str) and self.identity):
            raise InvalidError(f'identity: {self.identity!r} is not a name such as "llama-8b-v2"')
        lookup_timeout = duration(
            "lookup_timeout", given.pop("lookup_timeout", None) or _DEFAULT_LOOKUP_TIMEOUT
        )
        assert lookup_timeout is not None
        self.lookup_seconds = lookup_timeout.total_seconds()
        given.setdefault("timeout", os.environ.get("KVMESH_TIMEOUT") or _DEFAULT_TIMEOUT)
        hold = duration("hold", given.get("hold") or os.environ.get("KVMESH_HOLD") or _DEFAULT_HOLD)
        assert hold is not None
        self.hold_seconds = hold.total_seconds()
        self.host: str = given.get("host") or os.environ.get("KVMESH_HOST") or socket.gethostname()
        self.client = Client(wait=False, **given)
        self._asking = self.client.with_options(timeout=lookup_timeout)
        self._probing = threading.Lock()
        self._quiet_until = 0.0
        self._facts: dict[str, _identity.Facts] = {}
        self._publish_at: dict[str, float] = {}
        self._publisher = Workers("kvmesh-identity", 1)
        try:
            self._asking.ping()
        except DeniedError:
            self.client.close()
            raise
        except KvmeshError as error:
            self.note([error])

    @property
    def is_up(self) -> bool:
        """Whether a master answered when it was last asked."""
        return not self._probing.locked()

    def namespace(self, engine: str, model: str, **facts: object) -> str:
        """Name the namespace of everything that decides what a block's bytes mean, and log it.

        `model` shows in the name, so it must not be a path. `facts` may be nested.
        """
        model = self.identity or model
        flat = _identity.flatten({"format": _FORMAT, "engine": engine, "model": model, **facts})
        name = f"{self.client.namespace}/{engine}/{model[-128:]}/{_identity.digest(flat)}"
        if name not in self._facts:
            self._facts[name] = flat
            log.info("kvmesh namespace %r comes from %s", name, _identity.describe(flat))
            self.publish(name)
        return name

    def differences(self, first: str, second: str) -> list[str]:
        """Name the facts in which two results of `namespace` differ."""
        return list(_identity.differences(self._facts[first], self._facts[second]))

    def publish(self, namespace: str) -> None:
        """Store a namespace's facts in the background, for `explain`, if that is due."""
        if namespace not in self._facts or time.monotonic() < self._publish_at.get(namespace, 0):
            return
        self._publish_at[namespace] = time.monotonic() + _PUBLISH_SECONDS
        client = self._asking.with_options(namespace=namespace, stream=0)
        text = _identity.describe(self._facts[namespace]).encode()
        # A failure needs no report: the blocks' own saves fail too.
        self._publisher.submit(lambda: client.put(_identity.FACTS_KEY, text, pin="soft"))

    def space(
        self, namespace: str, stream: int | None = None, cancel: Cancel | None = None
    ) -> "Space":
        """Open a namespace. GPU copies follow `stream`, and `cancel` ends loads and saves."""
        client = self.client.with_options(namespace=namespace, stream=stream)
        if cancel is not None:
            client = client._with_core(client._core.derive(cancel=cancel))
        return Space(self, client, self._asking.with_options(namespace=namespace))

    def register(self, buffer: Scattered) -> bool:
        """Make a buffer fast to use, and say whether that worked. It is usable either way."""
        try:
            self.client.register(buffer)
        except KvmeshError as error:
            log.warning("kvmesh cannot register the KV buffer, so copies may be slow: %s", error)
            return False
        return True

    def prefer_packing(self) -> None:
        """Pack what is saved, unless the settings forbid it."""
        if self._may_pack:
            self.encoding = "bf16"

    def start_warming(self) -> None:
        """Prepare this host's stores for the GPU in the background, and later ones as they come."""
        threading.Thread(target=self._warm, name="kvmesh-warm", daemon=True).start()

    def _warm(self) -> None:
        client, pause = self.client.with_options(timeout=_LAST_WARM_SECONDS), _FIRST_WARM_SECONDS
        while True:
            try:
                if client.warm():
                    pause = _LAST_WARM_SECONDS
            except ClosedError:
                return
            except KvmeshError as error:
                log.debug("kvmesh has not prepared this host's stores yet: %s", error)
            time.sleep(pause)
            pause = min(2 * pause, _LAST_WARM_SECONDS)

    def note(self, errors: Iterable[KvmeshError]) -> None:
        """Log faults, and watch for the master's return if it may be gone."""
        for error in set(errors):
            if not isinstance(error, NotFoundError) and time.monotonic() >= self._quiet_until:
                self._quiet_until = time.monotonic() + _QUIET_SECONDS
                log.warning("kvmesh failed, which counts as a cache miss: %s", error)
            if isinstance(error, UnavailableError | TimedOutError) and self._probing.acquire(False):
                threading.Thread(target=self._probe, name="kvmesh-probe", daemon=True).start()

    def _probe(self) -> None:
        while True:
            try:
                self._asking.ping()
            except ClosedError:
                return
            except KvmeshError:
                time.sleep(_PROBE_PAUSE_SECONDS)
            else:
                self._probing.release()
                return

    def close(self) -> None:
        """Disconnect. Calls in progress fail."""
        self.client.close()


class Space:
    """The blocks of one model in one layout."""

    def __init__(self, cache: Cache, client: Client, asking: Client) -> None:
        self._cache, self._client, self._asking = cache, client, asking

    @property
    def namespace(self) -> str:
        """Its name."""
        return self._client.namespace

    def _ask(self, question: Callable[[], T]) -> T | None:
        if not self._cache.is_up:
            return None
        self._cache.publish(self._client.namespace)
        try:
            return question()
        except KvmeshError as error:
            self._cache.note([error])
            return None

    def lookup(self, keys: Sequence[str], *, prefix: bool = True) -> Lookup | None:
        """Find and hold keys, as far as one call can go. None is a fault."""
        return self._ask(lambda: self._asking.lookup(keys[:MAX_KEYS_PER_CALL], prefix=prefix))

    def hold(self, keys: Sequence[str]) -> None:
        """Keep objects from eviction for the `hold` time, even if this process dies."""
        if (found := self.lookup(keys, prefix=False)) is not None:
            found.detach()

    def exists(self, keys: Sequence[str]) -> list[bool] | None:
        """Say which keys have objects, without holding or using them. None is a fault."""
        return self._ask(lambda: self._asking.exists(keys))

    def stat(self, keys: Sequence[str]) -> list[ObjectInfo | None]:
        """Describe those objects that can be described."""
        results = self._ask(lambda: self._asking.stat_many(keys))
        return [None] * len(keys) if results is None else list(results.values)

    def load(
        self,
        keys: Sequence[str],
        targets: Pieces,
        *,
        exact: bool = True,
        offsets: Integers | None = None,
    ) -> list[bool]:
        """Say which keys arrived. With `exact`, an object that leaves room in its target is not
        the block that was meant, and fails. `offsets` are those of `Client.get_many_into`."""
        results = self._client.get_many_into(keys, targets, offsets=offsets)
        arrived = self._succeeded(results)
        if exact:
            sizes = zip(arrived, results.values, targets.sizes(), strict=True)
            return [ok and size == wanted for ok, size, wanted in sizes]
        return arrived

    def save(
        self, keys: Sequence[str], sources: Pieces, parent: str | None, groups: Sequence[str]
    ) -> list[bool]:
        """Store consecutive blocks of a prompt, and say which are now readable."""
        if not self._cache.is_up:
            return [False] * len(keys)
        replicas, encoding = self._cache.replicas, self._cache.encoding
        results = self._client.put_many(
            keys, sources, parent=parent, groups=groups, replicas=replicas, encoding=encoding
        )
        return self._succeeded(results)

    def remove(self, keys: Sequence[str]) -> list[int | None]:
        """Return the size of each key's object, if it had one that is now gone."""
        infos = self._asking.stat_many(keys).values
        results = self._client.remove_many(keys)
        self._cache.note(results.errors.values())
        pairs = zip(infos, results.values, strict=True)
        return [info.size if info and gone else None for info, gone in pairs]

    def clear(self) -> bool:
        """Remove all its blocks, and say whether that worked."""
        try:
            self._client.clear()
        except KvmeshError as error:
            self._cache.note([error])
            return False
        return True

    def _succeeded(self, results: Results[T]) -> list[bool]:
        self._cache.note(results.errors.values())
        return [at not in results.errors for at in range(len(results))]
