"""Blocks of a paged KV cache as opaque bytes, whatever its layout."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from kvmesh._native import Pieces
from kvmesh.connectors._cache import Space

_PIECES_PER_CALL = 1 << 16


class Layer(NamedTuple):
    """A layer's cache, whose first dimension counts blocks. Strides are in bytes."""

    address: int
    shape: Sequence[int]
    strides: Sequence[int]
    item_bytes: int

    def runs(self) -> Iterator[tuple[int, int]]:
        """The contiguous runs of block 0, in memory order."""
        inner = zip(self.strides[1:], self.shape[1:], strict=True)
        outer = sorted((stride, extent) for stride, extent in inner if extent > 1)
        length = self.item_bytes
        while outer and outer[0][0] == length:
            length *= outer.pop(0)[1]
        steps = (range(0, stride * extent, stride) for stride, extent in reversed(outer))
        return ((self.address + sum(offsets), length) for offsets in itertools.product(*steps))


class PagedCache:
    """The layers that share one block table. An object is one block of all of them."""

    def __init__(self, layers: Iterable[Layer]) -> None:
        # Layers that share their KV appear once.
        runs = dict.fromkeys((*run, layer.strides[0]) for layer in layers for run in layer.runs())
        merged: list[list[int]] = []
        for address, length, stride in runs:
            if merged and merged[-1][2] == stride and merged[-1][0] + merged[-1][1] == address:
                merged[-1][1] += length
            else:
                merged.append([address, length, stride])
        columns = np.array(merged, np.int64).reshape(-1, 3).T.copy()
        self._addresses, self._lengths, self._strides = columns
        self._blocks_per_call = max(1, _PIECES_PER_CALL // max(1, len(merged)))

    def _pieces(self, blocks: Sequence[int]) -> Pieces:
        addresses = self._addresses + np.array(blocks, np.int64)[:, None] * self._strides
        return Pieces(addresses, np.tile(self._lengths, (len(blocks), 1)))

    def _calls(self, count: int) -> Iterator[slice]:
        step = self._blocks_per_call
        return (slice(first, first + step) for first in range(0, count, step))

    def load(self, space: Space, keys: Sequence[str], blocks: Sequence[int]) -> list[int]:
        """Fill `blocks`, and return those that must not be used. It gives up after the first call
        that fails, as the engine recomputes from there on anyway."""
        for part in self._calls(len(keys)):
            arrived = space.load(keys[part], self._pieces(blocks[part]))
            if not all(arrived):
                failed = (block for block, ok in zip(blocks[part], arrived, strict=True) if not ok)
                return [*failed, *blocks[part.stop :]]
        return []

    def save(
        self,
        space: Space,
        keys: Sequence[str],
        blocks: Sequence[int],
        parent: str | None,
        groups: Sequence[str],
    ) -> None:
        """Store `blocks`, up to the first call that fails."""
        for part in self._calls(len(keys)):
            if not all(space.save(keys[part], self._pieces(blocks[part]), parent, groups[part])):
                return
            parent = keys[part][-1]
