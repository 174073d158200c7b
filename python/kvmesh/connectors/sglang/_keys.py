"""How the pages of SGLang's pools are named, found and stored."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

from sglang.srt.mem_cache.hicache_storage import PoolHitPolicy

from kvmesh._native import Pieces
from kvmesh.connectors._cache import Space


def unified_format(page_size: int, heads: int, head_partition: int) -> dict[str, object]:
    """What the objects under unified keys hold: `head_partition` of the model's `heads` KV heads,
    or with 0 for both, KV that has no heads. Their bytes go by layer, K or V, token and head."""
    return {
        "layout": "page_unified",
        "page_size": page_size,
        "kv_heads": heads,
        "head_partition": head_partition,
    }


class PoolKeys(NamedTuple):
    """The objects of one pool on this rank. A page has an object for each of `parts`."""

    pool: str
    parts: Sequence[str]

    def of(self, pages: Sequence[str]) -> list[str]:
        """The keys of the pages' objects, page by page."""
        return [f"{page}/{self.pool}/{part}" for page in pages for part in self.parts]

    def whole(self, objects: Sequence[int]) -> list[bool]:
        """Turn a flag for each object into a flag for each page."""
        step = len(self.parts)
        return [all(objects[at : at + step]) for at in range(0, len(objects) - step + 1, step)]

    def prefix(self, space: Space | None, pages: Sequence[str]) -> int:
        """Return how many pages, from the first, are stored, and hold them for the load."""
        if space is None or not pages or (lookup := space.lookup(self.of(pages))) is None:
            return 0
        lookup.detach()
        return lookup.prefix // len(self.parts)

    def found(self, space: Space | None, pages: Sequence[str]) -> list[bool]:
        """Say which pages are stored, and hold them for the load."""
        hits = []
        if space and pages and (lookup := space.lookup(self.of(pages), prefix=False)) is not None:
            lookup.detach()
            hits = self.whole(lookup.hits)
        return hits + [False] * (len(pages) - len(hits))

    def restorable(self, space: Space | None, pages: Sequence[str], transfer: Any) -> set[int]:
        """Return the lengths of the prefixes of `pages` that meet the transfer's hit policy."""
        if transfer.hit_policy == PoolHitPolicy.ALL_PAGES:
            return set(range(1, self.prefix(space, pages) + 1))
        found, lengths = self.found(space, pages), range(1, len(pages) + 1)
        if transfer.hit_policy == PoolHitPolicy.TRAILING_PAGES:
            window = max(1, len(transfer.keys or ()))
            return {length for length in lengths if all(found[max(0, length - window) : length])}
        step = max(1, transfer.block_pages)
        return set(itertools.takewhile(lambda it: found[it - 1], lengths[step - 1 :: step]))

    def save(
        self, space: Space, pages: Sequence[str], sources: Sequence[Pieces], parent: str | None
    ) -> list[bool]:
        """Store the consecutive pages after `parent`, and say which are now readable. `sources`
        has the memory of each part."""
        groups = [f"{page}/{self.pool}" for page in pages]
        stored = [True] * len(pages)
        # A put's keys are one chain of blocks, so each part needs its own.
        for part, pieces in zip(self.parts, sources, strict=True):
            chain = PoolKeys(self.pool, [part])
            before = chain.of([parent])[0] if parent else None
            saved = space.save(chain.of(pages), pieces, before, groups)
            stored = [a and b for a, b in zip(stored, saved, strict=True)]
            if not any(stored):
                break
        return stored
