"""The store as a serving engine sees it: a cache whose every fault is a quick, logged miss."""

import hashlib
import json
import logging
import os
import threading
import time
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeVar

from kvmesh._client import Client
from kvmesh._memory import Scattered
from kvmesh._native import Lookup, Pieces
from kvmesh._results import Results
from kvmesh._settings import Settings, duration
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

log = logging.getLogger("kvmesh.connectors")

SETTINGS = frozenset({*Settings.__annotations__, "master", "memory", "replicas", "lookup_timeout"})
MAX_KEYS_PER_CALL = 131_072

_DEFAULT_TIMEOUT = "10s"
_DEFAULT_LOOKUP_TIMEOUT = "1s"
_PROBE_PAUSE_SECONDS = 0.2
_QUIET_SECONDS = 5.0
# The version of what connectors store. Data of another version is never looked at.
_FORMAT = 1


class Cache:
    """A connector's connection. While no master answers, lookups and saves fail at once."""

    def __init__(self, settings: Mapping[str, Any]) -> None:
        """Raise for wrong settings or a wrong token, but not for a master that is down."""
        if unknown := sorted(set(settings) - SETTINGS):
            known = ", ".join(sorted(SETTINGS))
            raise InvalidError(f"{unknown[0]!r} is not a kvmesh setting; choose from {known}")
        given = dict(settings)
        replicas = str(given.pop("replicas", 1))
        if not replicas.isdecimal() or int(replicas) == 0:
            raise InvalidError(f"replicas: {replicas!r} is not a number of copies")
        self.replicas = int(replicas)
        lookup_timeout = duration(
            "lookup_timeout", given.pop("lookup_timeout", _DEFAULT_LOOKUP_TIMEOUT)
        )
        given.setdefault("timeout", os.environ.get("KVMESH_TIMEOUT") or _DEFAULT_TIMEOUT)
        self.client = Client(wait=False, **given)
        self._asking = self.client.with_options(timeout=lookup_timeout)
        self._probing = threading.Lock()
        self._quiet_until = 0.0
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
        """Name the namespace of everything that decides what a block's bytes mean."""
        described = json.dumps([_FORMAT, model, facts], sort_keys=True, default=str)
        digest = hashlib.sha256(described.encode()).hexdigest()[:16]
        return f"{self.client.namespace}/{engine}/{model[-128:]}/{digest}"

    def space(self, namespace: str, stream: int | None = None) -> "Space":
        """Open a namespace. GPU copies follow `stream`."""
        return Space(
            self,
            self.client.with_options(namespace=namespace, stream=stream),
            self._asking.with_options(namespace=namespace),
        )

    def register(self, buffer: Scattered) -> None:
        """Make a buffer fast to use. It still works if that fails."""
        try:
            self.client.register(buffer)
        except KvmeshError as error:
            log.warning("kvmesh cannot register the KV buffer, so copies may be slow: %s", error)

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

    def lookup(self, keys: Sequence[str], *, prefix: bool = True) -> Lookup | None:
        """Find and hold keys, as far as one call can go. None is a fault."""
        if not self._cache.is_up:
            return None
        try:
            return self._asking.lookup(keys[:MAX_KEYS_PER_CALL], prefix=prefix)
        except KvmeshError as error:
            self._cache.note([error])
            return None

    def load(self, keys: Sequence[str], targets: Pieces, *, exact: bool = True) -> list[bool]:
        """Say which keys arrived. With `exact`, an object that leaves room in its target is not
        the block that was meant, and fails."""
        results = self._client.get_many_into(keys, targets)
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
        replicas = self._cache.replicas
        return self._succeeded(
            self._client.put_many(keys, sources, parent=parent, groups=groups, replicas=replicas)
        )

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
