"""Finding the longest prefix of a request that the pool can restore."""

import time
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from kvmesh._native import Lookup
from kvmesh._results import ObjectInfo
from kvmesh.connectors._cache import Space
from kvmesh.connectors.vllm._internals import Engine
from kvmesh.connectors.vllm._messages import Part

_MAX_SEGMENTS = 64
_STATE_ATTEMPTS = 3
_SOURCE_SAMPLES = 16


class Names(NamedTuple):
    """The names of a request's blocks. All objects of one name are evicted together."""

    prefix: str
    hashes: Sequence[bytes]
    hash_tokens: int

    @property
    def tokens(self) -> int:
        """How many tokens have been hashed."""
        return len(self.hashes) * self.hash_tokens

    def at(self, tokens: int) -> str:
        """The name of the blocks that end after this many tokens."""
        return self.prefix + self.hashes[tokens // self.hash_tokens - 1].hex()


class Tail(NamedTuple):
    """The end of a prompt that a prefiller hands over: what lies between a block boundary and the
    decoder's first token, and any recurrent state there. `digest` covers the whole prompt."""

    tokens: range
    digest: str
    ranks: int

    def name(self, prefix: str) -> str:
        """What the names of its blocks start with."""
        return f"{prefix}tail:{self.digest}"

    def names(self, prefix: str, positions: range) -> list[str]:
        """The names of its blocks at these positions of a table."""
        return [f"{self.name(prefix)}:{at}" for at in positions]


class Segment(NamedTuple):
    """Tokens whose blocks were stored by an engine with this many ranks to a stage."""

    tokens: range
    ranks: int


@dataclass
class Hit:
    """A lookup's answer. Attention blocks are stored from `start` to `reach`; the request can go
    on from `stop`, where any recurrent state is stored too."""

    start: int
    reach: int
    stop: int
    segments: list[Segment] = field(default_factory=list)
    state_ranks: int = 0
    tail: Tail | None = None
    """If set, `stop` is its end, and it has the recurrent state."""
    holds: list[Lookup] = field(default_factory=list)
    sources: dict[int, str] = field(default_factory=dict)
    """Where a sample of its blocks lie, by the tokens up to their end."""
    failed: bool = False
    found_at: float = field(default_factory=time.monotonic)

    def detach(self) -> None:
        """Leave its holds in place until they lapse."""
        for hold in self.holds:
            hold.detach()

    def tokens_by_source(self, tokens: range) -> Counter[str]:
        """Credit each token to the first sampled block that is not before it."""
        counts: Counter[str] = Counter()
        first = tokens.start
        for end, source in self.sources.items():
            if first < (stop := min(end, tokens.stop)):
                counts[source] += stop - first
                first = stop
        return counts


class Finder:
    """Looks among the objects of engines of our size first, and then among those of others."""

    def __init__(
        self, engine: Engine, parts: list[Part], ranks: int, heads: int, host: str
    ) -> None:
        self._engine, self.ranks, self._host = engine, ranks, host
        self._states = [it for it in parts if engine.tables[it.table].kind == "state"]
        self._attention = [it for it in parts if it not in self._states]
        sizes = [ranks, *(size for size in range(1, heads + 1) if heads % size == 0)]
        self._sizes = sizes
        self._attention_sizes = self._readable_sizes(self._attention, sizes)
        self._state_sizes = self._readable_sizes(self._states, sizes)

    def _readable_sizes(self, parts: list[Part], sizes: list[int]) -> list[int]:
        """One size of engine for each division of these parts that we can load, ours first."""
        divisions: dict[tuple[int, ...], int] = {}
        for size in sizes:
            if all(it.can_reshard or it.shards(size) == it.shards(self.ranks) for it in parts):
                divisions.setdefault(tuple(it.shards(size) for it in parts), size)
        return list(divisions.values())

    def can_read(self, ranks: int) -> bool:
        """Whether we can load all that an engine with this many ranks to a stage stores."""
        parts = self._attention + self._states
        return ranks in self._sizes and bool(self._readable_sizes(parts, [ranks]))

    def find(self, space: Space, names: Names, tokens: range, tail: Tail | None = None) -> Hit:
        """Find and hold the longest run of `tokens` from their start, and then any `tail`."""
        hit = Hit(tokens.start, tokens.start if self._attention else tokens.stop, tokens.start)
        if self._attention and tokens:
            self._find_attention(space, names, tokens.stop, hit)
        last = hit.reach - self._engine.step_tokens * self._engine.last_block_is_unsafe
        if tail is not None and self._find_tail(space, names, tail, hit):
            hit.tail, hit.reach, hit.stop = tail, tail.tokens.stop, tail.tokens.stop
        elif self._states:
            self._find_state(space, names, last, hit)
        else:
            hit.stop = max(hit.start, last)
        if hit.stop > hit.start:
            self._sample_sources(space, names, hit)
        hit.found_at = time.monotonic()
        return hit

    def _suffixes(self, parts: list[Part], ranks: int) -> Iterator[tuple[Part, str]]:
        for part in parts:
            yield from ((part, part.suffix(shard, ranks)) for shard in range(part.shards(ranks)))

    def _find_attention(self, space: Space, names: Names, stop: int, hit: Hit) -> None:
        step, ranks = self._engine.step_tokens, self.ranks
        for attempt in range(_MAX_SEGMENTS):
            objects = [
                (end, suffix)
                for part, suffix in self._suffixes(self._attention, ranks)
                for size in [self._engine.tables[part.table].block_tokens]
                for end in range(size, step + 1, size)
            ]
            firsts = range(hit.reach, stop, step)
            keys = [names.at(first + end) + suffix for first in firsts for end, suffix in objects]
            if (hold := space.lookup(keys)) is None:
                hit.failed = True
                return
            if found := hold.prefix // len(objects) * step:
                hit.segments.append(Segment(range(hit.reach, hit.reach + found), ranks))
                hit.holds.append(hold)
                hit.reach += found
            others = [size for size in self._attention_sizes if size != ranks]
            if hit.reach == stop or not others or (attempt > 0 and not found):
                return
            name, part = names.at(hit.reach + step), self._attention[0]
            stored = space.exists([name + part.suffix(0, size) for size in others]) or ()
            if True not in stored:
                return
            ranks = others[stored.index(True)]

    def tail_keys(self, prefix: str, tail: Tail) -> list[str]:
        """The keys of all of a tail's objects."""
        return [
            name + suffix
            for part, suffix in self._suffixes(self._attention + self._states, tail.ranks)
            for name in tail.names(prefix, self._engine.needed_positions(part.table, tail.tokens))
        ]

    def _find_tail(self, space: Space, names: Names, tail: Tail, hit: Hit) -> bool:
        if hit.reach < tail.tokens.start or not (keys := self.tail_keys(names.prefix, tail)):
            return False
        hold = space.lookup(keys)
        hit.failed |= hold is None
        if hold is None or hold.prefix < len(keys):
            return False
        hit.holds.append(hold)
        return True

    def _find_state(self, space: Space, names: Names, last: int, hit: Hit) -> None:
        """vLLM keeps a state at only a few block boundaries, so look for the latest."""
        ends = range(last, hit.start, -self._engine.step_tokens)
        places = [(end, size) for end in ends for size in self._state_sizes]
        if not places:
            return
        stored = space.exists([names.at(end) + self._states[0].suffix(0, it) for end, it in places])
        hit.failed |= stored is None
        found = [place for place, exists in zip(places, stored or (), strict=False) if exists]
        for end, ranks in found[:_STATE_ATTEMPTS]:
            keys = [names.at(end) + suffix for _, suffix in self._suffixes(self._states, ranks)]
            if (hold := space.lookup(keys)) is not None and hold.prefix == len(keys):
                hit.stop, hit.state_ranks = end, ranks
                hit.holds.append(hold)
                return

    def _sample_sources(self, space: Space, names: Names, hit: Hit) -> None:
        """Asking where every block lies would delay a long prompt by milliseconds."""
        step, keys = self._engine.step_tokens, {}
        stop = hit.stop if hit.tail is None else hit.tail.tokens.start
        stride = max(1, -((hit.start - stop) // (step * _SOURCE_SAMPLES))) * step
        for end in range(stop, hit.start, -stride)[::-1] if self._attention else ():
            ranks = next(it.ranks for it in hit.segments if end - 1 in it.tokens)
            keys[end] = names.at(end) + self._attention[0].suffix(0, ranks)
        if hit.tail is not None:
            keys[hit.stop] = self.tail_keys(names.prefix, hit.tail)[0]
        keys = keys or {hit.stop: names.at(hit.stop) + self._states[0].suffix(0, hit.state_ranks)}
        infos = space.stat(list(keys.values()))
        hit.sources = dict(zip(keys, map(self._source, infos), strict=True))

    def _source(self, info: ObjectInfo | None) -> str:
        """vLLM's word for the nearest copy."""
        if info is None:
            return "external_unspecified"
        hosts = {replica.host for replica in info.replicas if replica.tier != "disk"}
        return "host" if self._host in hosts else "p2p" if hosts else "disk"
