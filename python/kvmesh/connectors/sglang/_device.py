"""Copies between the store and one of SGLang's pools in GPU memory."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from kvmesh._native import Pieces
from kvmesh.connectors._cache import Space
from kvmesh.connectors.sglang._keys import PoolKeys
from kvmesh.errors import InvalidError

_PIECES_PER_CALL = 1 << 16
_STAGING_BYTES = 64 << 20


def _in_layer_order(entry: Any) -> list[tuple[int, Any]]:
    """Each buffer of a `DevicePoolEntry`, with the layer that first reads it."""
    layers: dict[int, int] = {}
    for layer, mapped in sorted(entry.layer_mapping.items()):
        for index in [mapped] if isinstance(mapped, int) else mapped:
            layers.setdefault(index, layer)
    if any(len(component) != len(layers) for component in entry.components):
        raise InvalidError(f"the {entry.name} pool has buffers that belong to no layer")
    return [(layer, it[index]) for index, layer in layers.items() for it in entry.components]


class DevicePool:
    """A pool whose pages are one object each, copied in place. An object's bytes go by layer, so
    any run of layers is one range of it. Calls follow torch's current stream."""

    def __init__(self, entry: Any, keys: PoolKeys, *, saves: bool) -> None:
        self.keys, self.saves, self._entry = keys, saves, entry
        layers, self._buffers = zip(*_in_layer_order(entry), strict=True)
        self._layers = np.array(layers)
        meta = {it[0]: it for component in entry.buffer_meta for it in component}
        columns = np.array([meta[it.data_ptr()] for it in self._buffers], np.int64).T.copy()
        self._addresses, self._strides, self._lengths = columns
        for buffer, length in zip(self._buffers, self._lengths, strict=True):
            if not buffer[: length // buffer[0].nbytes].is_contiguous():
                raise InvalidError(f"the pages of the {entry.name} pool are not contiguous")

    def _pages_per_call(self, buffers: slice) -> int:
        return _PIECES_PER_CALL // len(self._buffers[buffers])

    def _calls(self, pages: Sequence[str], slots: Any, buffers: slice) -> Iterator[Any]:
        rows = np.array(self._entry.prepare_locations(slots), np.int64)
        if len(rows) != len(pages):
            raise InvalidError(f"{len(slots)} slots of {self.keys.pool} are not {len(pages)} pages")
        step = max(1, self._pages_per_call(buffers))
        return ((pages[at : at + step], rows[at : at + step]) for at in range(0, len(rows), step))

    def _pieces(self, rows: Any, buffers: slice) -> Pieces:
        addresses = self._addresses[buffers] + rows[:, None] * self._strides[buffers]
        return Pieces(addresses, np.tile(self._lengths[buffers], (len(rows), 1)))

    def _read(self, space: Space, pages: Sequence[str], targets: Pieces, buffers: slice) -> bool:
        keys = self.keys.of(pages)
        if buffers.stop - buffers.start == len(self._buffers):
            return all(space.load(keys, targets))
        offset = int(self._lengths[: buffers.start].sum()) // len(self.keys.parts)
        return all(space.load(keys, targets, offsets=[offset] * len(keys)))

    def _load(self, space: Space, pages: Sequence[str], rows: Any, buffers: slice) -> bool:
        return self._read(space, pages, self._pieces(rows, buffers), buffers)

    def _sources(self, rows: Any, buffers: slice) -> list[Pieces]:
        return [self._pieces(rows, buffers)]

    def load(self, space: Space, pages: Sequence[str], slots: Any, layers: range) -> bool:
        """Fill `layers` of the slots, and say whether all of it arrived."""
        buffers = slice(*np.searchsorted(self._layers, [layers.start, layers.stop]).tolist())
        return buffers.start == buffers.stop or all(
            self._load(space, some, rows, buffers)
            for some, rows in self._calls(pages, slots, buffers)
        )

    def save(self, space: Space, pages: Sequence[str], slots: Any, parent: str | None) -> bool:
        """Store the slots, up to the first call that fails."""
        buffers = slice(0, len(self._buffers))
        for some, rows in self._calls(pages, slots, buffers):
            if not all(self.keys.save(space, some, self._sources(rows, buffers), parent)):
                return False
            parent = some[-1]
        return True


class SplitDevicePool(DevicePool):
    """A pool of K and V whose pages are an object for each group of heads.

    In place, an object would be a piece for every token of every layer. So it passes through a
    buffer on the same device, where the bytes are reordered.
    """

    def _pages_per_call(self, buffers: slice) -> int:
        return _STAGING_BYTES // int(self._lengths[buffers].sum())

    def _staging(self, pages: int, buffers: slice) -> tuple[Any, list[tuple[Any, Any]]]:
        """Make a buffer with a row for each page and part. Pair each of the pool's buffers with
        its share of that, both shaped as pages, tokens, parts and the rest."""
        parts, tokens = len(self.keys.parts), self._entry.page_size
        widths = [it[0].numel() * tokens // parts for it in self._buffers[buffers]]
        staging = self._buffers[0].new_empty((pages, parts, sum(widths)))
        return staging, [
            (
                buffer[: len(buffer) // tokens * tokens].view(-1, tokens, parts, width // tokens),
                share.unflatten(2, (tokens, -1)).transpose(1, 2),
            )
            for buffer, width, share in zip(
                self._buffers[buffers], widths, staging.split(widths, dim=2), strict=True
            )
        ]

    def _page_numbers(self, rows: Any) -> Any:
        return torch.from_numpy(rows // self._entry.page_size).to(self._buffers[0].device)

    @staticmethod
    def _rows_of(matrix: Any) -> Pieces:
        stride = matrix.stride(0) * matrix.element_size()
        addresses = matrix.data_ptr() + np.arange(len(matrix), dtype=np.int64) * stride
        return Pieces(addresses, matrix[0].nbytes, matrix)

    def _load(self, space: Space, pages: Sequence[str], rows: Any, buffers: slice) -> bool:
        staging, pairs = self._staging(len(rows), buffers)
        if not self._read(space, pages, self._rows_of(staging.flatten(0, 1)), buffers):
            return False
        numbers = self._page_numbers(rows)
        for buffer, share in pairs:
            buffer[numbers] = share
        return True

    def _sources(self, rows: Any, buffers: slice) -> list[Pieces]:
        staging, pairs = self._staging(len(rows), buffers)
        numbers = self._page_numbers(rows)
        for buffer, share in pairs:
            share.copy_(buffer[numbers])
        return [self._rows_of(part) for part in staging.unbind(1)]
