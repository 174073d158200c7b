"""Blocks of a paged KV cache as opaque bytes, whatever its layout.

An object is one rank's shard of a block: its runs of memory, one after another. Where every run
holds whole heads in order, shard `i` of `n` is the `i`th of `n` equal parts of each undivided run.
An engine with another number of ranks can then piece its own shard together from byte ranges.
"""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvmesh._native import Pieces
from kvmesh.connectors._cache import Space

_PIECES_PER_CALL = 1 << 16


class Layer(NamedTuple):
    """A layer's cache, whose first dimension counts blocks. Strides are in bytes. `split_axis` is
    the dimension that ranks divide among them, if that is known."""

    address: int
    shape: Sequence[int]
    strides: Sequence[int]
    item_bytes: int
    split_axis: int | None = None

    def _dimensions(self) -> tuple[int, list[tuple[int, int]]]:
        """The length of a run, and the stride and extent of each dimension outside it."""
        inner = zip(self.strides[1:], self.shape[1:], strict=True)
        outer = sorted((stride, extent) for stride, extent in inner if extent > 1)
        length = self.item_bytes
        while outer and outer[0][0] == length and length != self._split_bytes:
            length *= outer.pop(0)[1]
        return length, outer

    @property
    def _split_bytes(self) -> int | None:
        axis = self.split_axis
        return None if axis is None else self.strides[axis] * self.shape[axis]

    @property
    def can_reshard(self) -> bool:
        """Whether each run spans the split axis exactly."""
        return self._dimensions()[0] == self._split_bytes

    def runs(self) -> Iterator[tuple[int, int]]:
        """The contiguous runs of block 0, in memory order."""
        length, outer = self._dimensions()
        steps = (range(0, stride * extent, stride) for stride, extent in reversed(outer))
        return ((self.address + sum(offsets), length) for offsets in itertools.product(*steps))


class _Runs(NamedTuple):
    """Where an object's bytes belong in block 0, and how far on in each later block. Without
    `offsets` in the object, they are all of it."""

    addresses: NDArray[np.int64]
    lengths: NDArray[np.int64]
    strides: NDArray[np.int64]
    offsets: NDArray[np.int64] | None = None

    def pieces(self, blocks: Sequence[int]) -> Pieces:
        addresses = self.addresses + np.array(blocks, np.int64)[:, None] * self.strides
        return Pieces(addresses, np.tile(self.lengths, (len(blocks), 1)))

    def calls(self, count: int) -> Iterator[slice]:
        step = max(1, _PIECES_PER_CALL // max(1, len(self.lengths)))
        return (slice(first, first + step) for first in range(0, count, step))


def _table(rows: Iterable[Sequence[int]]) -> _Runs:
    return _Runs(*np.array(list(rows), np.int64).reshape(-1, 3).T.copy())


class Overlap(NamedTuple):
    """What our shard has in common with one that an engine of another size stored."""

    shard: int
    runs: _Runs


class PagedCache:
    """The layers that share one block table. An object is one block of all of them."""

    def __init__(self, layers: Iterable[Layer]) -> None:
        layers = list(layers)
        self.can_reshard = all(layer.can_reshard for layer in layers)
        # Layers that share their KV appear once.
        runs = dict.fromkeys((*run, layer.strides[0]) for layer in layers for run in layer.runs())
        merged: list[list[int]] = []
        for address, length, stride in runs:
            if merged and merged[-1][2] == stride and merged[-1][0] + merged[-1][1] == address:
                merged[-1][1] += length
            else:
                merged.append([address, length, stride])
        self._runs, self._merged = _table(runs), _table(merged)

    def run_lengths(self, shards: int) -> list[tuple[int, int]]:
        """An undivided block's format: each length of run, and how often it repeats."""
        repeats = itertools.groupby((self._runs.lengths * shards).tolist())
        return [(length, len(list(same))) for length, same in repeats]

    def overlaps(self, shard: int, shards: int, stored_shards: int) -> list[Overlap]:
        """Find our shard's bytes in the objects of an engine that has `stored_shards`."""
        if stored_shards == shards:
            return [Overlap(shard, self._merged)]
        addresses, lengths, strides, _ = self._runs
        stored_lengths = lengths * shards // stored_shards
        stored_starts = np.cumsum(stored_lengths) - stored_lengths
        overlaps = []
        # Positions count in units of which an undivided run has `shards * stored_shards`.
        ours = shard * stored_shards
        for stored in range(stored_shards):
            theirs = stored * shards
            first, stop = max(ours, theirs), min(ours + stored_shards, theirs + shards)
            if first < stop:
                skipped, length, offset = (
                    lengths * units // stored_shards
                    for units in (first - ours, stop - first, first - theirs)
                )
                runs = _Runs(addresses + skipped, length, strides, stored_starts + offset)
                overlaps.append(Overlap(stored, runs))
        return overlaps

    def load(
        self,
        space: Space,
        keys: Sequence[str],
        blocks: Sequence[int],
        overlap: Overlap | None = None,
    ) -> list[int]:
        """Fill `blocks`, or their `overlap`, and return those that must not be used. It gives up
        after the first call that fails, as the engine recomputes from there on anyway."""
        runs = self._merged if overlap is None else overlap.runs
        for part in runs.calls(len(keys)):
            rows = blocks[part]
            offsets = None if runs.offsets is None else np.tile(runs.offsets, (len(rows), 1))
            arrived = space.load(keys[part], runs.pieces(rows), offsets=offsets)
            if not all(arrived):
                failed = (block for block, ok in zip(rows, arrived, strict=True) if not ok)
                return [*failed, *blocks[part.stop :]]
        return []

    def save(
        self,
        space: Space,
        keys: Sequence[str],
        blocks: Sequence[int],
        parent: str | None,
        groups: Sequence[str],
    ) -> int:
        """Store `blocks`, up to the first call that fails, and return how many are stored."""
        stored = 0
        for part in self._merged.calls(len(keys)):
            outcomes = space.save(
                keys[part], self._merged.pieces(blocks[part]), parent, groups[part]
            )
            stored += sum(outcomes)
            if not all(outcomes):
                break
            parent = keys[part][-1]
        return stored
