"""vLLM's stream of KV events, as the announcer uses it."""

import time
from collections.abc import Iterator
from functools import partial
from itertools import dropwhile
from typing import Any

import msgspec
from vllm.distributed.kv_events import AllBlocksCleared, BlockRemoved, BlockStored, KVEventBatch

from kvmesh.connectors._announcer import Announcer
from kvmesh.connectors._cache import Cache
from kvmesh.connectors.vllm import _internals
from kvmesh.connectors.vllm._internals import Engine, Request
from kvmesh.connectors.vllm._lookups import Names
from kvmesh.connectors.vllm._versions import Versions

_DECODER = msgspec.msgpack.Decoder(BlockStored)
# These have an item for each block of an event.
_PER_BLOCK = ("block_hashes", "extra_keys", "lookahead_token_ids")


class Events:
    """Announces the blocks of one table, by their first shard. Routers count only one table."""

    memory_medium, disk_medium = "CPU", "STORAGE"

    def __init__(self, cache: Cache, engine: Engine, versions: Versions) -> None:
        self._engine, self._versions = engine, versions
        kinds = [table.kind for table in engine.tables]
        self._table = kinds.index(next(it for it in ("full", "window", "state") if it in kinds))
        self._first_shard = f"/{self._table}/0/0of"
        self._announcer = Announcer(cache, self)
        self._publish = engine.observe_events(self._after_vllms_events)

    def _after_vllms_events(self, events: list[Any]) -> None:
        if any(isinstance(it, AllBlocksCleared) for it in events):
            self._announcer.repeat()

    def describe(self, request: Request) -> None:
        """Learn a finished request's blocks. Until now, vLLM's own events have stood for them."""
        if version := self._versions.known(request.lora_request):
            self._announcer.describe(partial(self._descriptions, request, version.prefix))

    def _descriptions(self, request: Request, prefix: str) -> Iterator[tuple[str, bytes]]:
        names = Names(prefix, _internals.block_hashes(request, []), self._engine.hash_tokens)
        size = self._engine.tables[self._table].block_tokens
        blocks = ((at, names.at((at + 1) * size)) for at in range(names.tokens // size))
        unknown = dict(dropwhile(lambda it: self._announcer.knows(it[1]), blocks))
        if not unknown:
            return
        whole = self._engine.stored_event(request, self._table, max(unknown) + 1)
        lists = {field: items for field in _PER_BLOCK if (items := getattr(whole, field, None))}
        for at, name in unknown.items():
            block = msgspec.structs.replace(
                whole,
                parent_block_hash=whole.block_hashes[at - 1] if at else None,
                token_ids=whole.token_ids[at * size : (at + 1) * size],
                **{field: items[at : at + 1] for field, items in lists.items()},
            )
            yield name, msgspec.msgpack.encode(block)

    def namespace(self) -> str:
        """The namespace of the present weights."""
        return self._versions.namespace

    def block_name(self, key: str) -> str:
        """What precedes the first shard's suffix, if the key has that."""
        return key.rpartition(self._first_shard)[0]

    def stored(self, description: bytes, medium: str) -> Any:
        """A `BlockStored`."""
        return msgspec.structs.replace(_DECODER.decode(description), medium=medium)

    def removed(self, description: bytes, medium: str) -> Any:
        """A `BlockRemoved`."""
        return BlockRemoved(_DECODER.decode(description).block_hashes, medium, self._table)

    def publish(self, events: list[Any]) -> None:
        """`take_events` would hold a removal back until the engine's next step."""
        self._publish(KVEventBatch(ts=time.time(), events=events))
