"""SGLang's stream of KV events, as the announcer uses it.

SGLang's own way for a backend to publish is closed to the linker, and forbids pipeline stages and
attaching a backend later. So both connectors follow the tree, and publish directly.
"""

import time
from collections.abc import Callable
from typing import Any

import msgspec
from sglang.srt.disaggregation.kv_events import BlockRemoved, BlockStored, KVEventBatch

from kvmesh.connectors._announcer import Announcer
from kvmesh.connectors._cache import Cache
from kvmesh.connectors.sglang._engine import Engine
from kvmesh.connectors.sglang._keys import PoolKeys

# Tokens are pairs under a draft model, which `BlockStored` does not declare.
_DECODER = msgspec.msgpack.Decoder(dict)


class Events:
    """Announces the pages of the KV pool, by this rank's first part of each."""

    # `CPU_PINNED` is HiCache's own host memory, whose pages come and go apart from ours.
    memory_medium, disk_medium = "EXTERNAL", "DISK"

    def __init__(
        self, cache: Cache, engine: Engine, keys: PoolKeys, namespace: Callable[[], str | None]
    ) -> None:
        self._engine, self.namespace, self._suffix = engine, namespace, keys.of([""])[0]
        self._announcer = Announcer(cache, self)

    def after_insert(self, tree: Any, node: Any) -> None:
        """Learn the pages up to a node. Only the scheduler's thread may read the tree."""
        path = []
        while not tree.is_root(node):
            path.append(node)
            node = tree.get_parent_node_id(node)
        # The announcer may have forgotten an ancestor of pages that it knows.
        while path and self._announcer.knows(tree.get_last_hash_value(path[-1])):
            path.pop()
        nodes = [tree.storage_event_metadata(it) for it in reversed(path)]
        pages = (page for pages in nodes for page in pages.items())
        self._announcer.describe(lambda: ((key, msgspec.msgpack.encode(it)) for key, it in pages))

    def after_clear(self) -> None:
        """Routers have been told to forget all of this engine's pages."""
        self._announcer.repeat()

    def block_name(self, key: str) -> str | None:
        """The page's hash, if the key is that of our part."""
        return key.removesuffix(self._suffix) if key.endswith(self._suffix) else None

    def stored(self, description: bytes, medium: str) -> Any:
        """A `BlockStored`."""
        fields = _DECODER.decode(description)
        del fields["type"]
        return BlockStored(**fields | {"medium": medium})

    def removed(self, description: bytes, medium: str) -> Any:
        """A `BlockRemoved`."""
        return BlockRemoved(_DECODER.decode(description)["block_hashes"], medium)

    def publish(self, events: list[Any]) -> None:
        """Send them beside SGLang's own."""
        self._engine.publish(KVEventBatch(ts=time.time(), events=events))
