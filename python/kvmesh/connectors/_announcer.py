"""Tells routers which blocks lie in the stores of an engine's own host.

Routers know a block by its tokens, which only engines have, and the masters know where its keys
are. So an engine describes the blocks of its requests, a watch says which keys are on the host, and
a block is announced while both are known.
"""

import contextlib
import itertools
import threading
import time
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

from kvmesh._native import switch
from kvmesh._watch import Event, Watch
from kvmesh.connectors._cache import Cache
from kvmesh.connectors._logs import log
from kvmesh.errors import ClosedError, KvmeshError

SETTING = "announce"

_POLL_SECONDS = 0.05
_RETRY_SECONDS = 1.0
# Blocks that are not on the host are remembered too, as a save may land or a store may return.
_MAX_ABSENT_BLOCKS = 1 << 17
_TIER_BITS = {"dram": 1, "gpu": 2, "disk": 4}

Describe = Callable[[], Iterable[tuple[str, bytes]]]
"""Yields the names and descriptions of blocks, each after its parent."""


class Stream(Protocol):
    """An engine's stream of KV events."""

    memory_medium: str
    disk_medium: str

    def namespace(self) -> str | None:
        """The namespace whose blocks the engine could load now."""

    def block_name(self, key: str) -> str | None:
        """The block that a key stands for. Of a block's keys, only one does."""

    def stored(self, description: bytes, medium: str) -> Any:
        """Make the event that announces a block."""

    def removed(self, description: bytes, medium: str) -> Any:
        """Make the event that takes that back."""

    def publish(self, events: list[Any]) -> None:
        """Send events. It is called from the announcer's thread, also while the engine is idle."""


def is_wanted(settings: Mapping[str, Any]) -> bool:
    """Whether a connector's settings leave announcements on."""
    return switch(SETTING, str(settings.get(SETTING, True)))


@dataclass(slots=True)
class _Block:
    description: bytes
    serial: int = 0
    announced_on: str | None = None


class Announcer:
    """Works on a thread of its own, until the cache is closed."""

    def __init__(self, cache: Cache, stream: Stream) -> None:
        self._cache, self._stream = cache, stream
        self._undescribed: deque[Describe] = deque()
        self._must_repeat = threading.Event()
        self._blocks: dict[str, _Block] = {}
        self._absent: OrderedDict[str, None] = OrderedDict()
        self._tiers: dict[str, int] = {}
        self._changed: set[str] = set()
        self._serials = itertools.count()
        self._namespace: str | None = None
        self._watch: Watch | None = None
        self._is_listing = self._has_warned = False
        threading.Thread(target=self._run, name="kvmesh-announce", daemon=True).start()

    def knows(self, name: str) -> bool:
        """Whether a block needs no description."""
        return name in self._blocks

    def describe(self, blocks: Describe) -> None:
        """Learn some blocks. `blocks` is called later, from the announcer's thread."""
        self._undescribed.append(blocks)

    def repeat(self) -> None:
        """Announce everything again, as routers have been told to forget this engine's blocks."""
        self._must_repeat.set()

    def _run(self) -> None:
        try:
            while self._follow():
                while self._undescribed:
                    self._learn(self._undescribed.popleft())
                if self._must_repeat.is_set():
                    self._must_repeat.clear()
                    self._retract_all()
                # A listing has children before their parents, which some routers would drop.
                if not self._is_listing:
                    self._announce_changes()
        except Exception:
            log.exception("kvmesh announces no more blocks to routers")
        self._undescribed = deque(maxlen=0)
        # An engine that is shutting down may have closed its stream.
        with contextlib.suppress(RuntimeError):
            self._retract_all()

    def _follow(self) -> bool:
        """Take in what has changed on the host. Return False once the cache is closed."""
        try:
            if (namespace := self._stream.namespace()) != self._namespace:
                self._namespace, self._watch = namespace, None
                self._forget_tiers()
            client = self._cache.client
            if namespace is None:
                client.ping()
                time.sleep(_RETRY_SECONDS)
                return True
            if self._watch is None:
                self._watch = client.with_options(namespace=namespace).watch(
                    client.host, existing=True
                )
            for event in self._watch.poll(_POLL_SECONDS):
                self._apply(event)
            self._has_warned = False
        except ClosedError:
            return False
        except KvmeshError as error:
            if not self._has_warned:
                log.warning("kvmesh cannot tell routers of changes for now: %s", error)
            self._has_warned = True
            time.sleep(_RETRY_SECONDS)
        return True

    def _apply(self, event: Event) -> None:
        if event.kind == "lagged":
            self._forget_tiers()
        elif event.kind == "synced":
            self._is_listing = False
        elif event.kind in ("stored", "removed") and (name := self._stream.block_name(event.key)):
            tiers, bit = self._tiers.pop(name, 0), _TIER_BITS.get(event.tier, 0)
            if tiers := tiers | bit if event.kind == "stored" else tiers & ~bit:
                self._tiers[name] = tiers
            if name in self._blocks:
                self._changed.add(name)

    def _forget_tiers(self) -> None:
        self._retract_all()
        self._tiers, self._is_listing = {}, True

    def _learn(self, blocks: Describe) -> None:
        new = []
        for name, description in blocks():
            if name not in self._blocks:
                new.append(name)
            # A known block moves behind its parent, which may have been forgotten and learnt again.
            self._blocks.setdefault(name, _Block(description)).serial = next(self._serials)
        self._changed.update(new)
        self._note_absent(new)

    def _note_absent(self, parents_first: list[str]) -> None:
        self._absent.update(dict.fromkeys(reversed(parents_first)))
        while len(self._absent) > _MAX_ABSENT_BLOCKS:
            oldest = self._absent.popitem(last=False)[0]
            del self._blocks[oldest]
            self._changed.discard(oldest)

    def _medium(self, name: str) -> str | None:
        if not (tiers := self._tiers.get(name)):
            return None
        is_on_disk = tiers == _TIER_BITS["disk"]
        return self._stream.disk_medium if is_on_disk else self._stream.memory_medium

    def _announce_changes(self) -> None:
        changed, self._changed = self._changed, set()
        self._note_absent(self._announce({name: self._medium(name) for name in changed}))

    def _retract_all(self) -> None:
        announced = [name for name, block in self._blocks.items() if block.announced_on]
        self._announce(dict.fromkeys(announced))
        self._changed.update(announced)

    def _announce(self, media: Mapping[str, str | None]) -> list[str]:
        """Store parents before their children and remove them after. Return the absent blocks."""
        stored, removed, absent = [], [], []
        for name in sorted(media, key=lambda it: self._blocks[it].serial):
            block, medium = self._blocks[name], media[name]
            if medium is None:
                absent.append(name)
            if medium == block.announced_on:
                continue
            if block.announced_on is not None:
                removed.append(self._stream.removed(block.description, block.announced_on))
            if medium is not None:
                stored.append(self._stream.stored(block.description, medium))
                self._absent.pop(name, None)
            block.announced_on = medium
        if stored or removed:
            self._stream.publish(removed[::-1] + stored)
        return absent
