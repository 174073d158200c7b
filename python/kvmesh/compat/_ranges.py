"""The nested lists of `get_into_ranges`: by buffer, then by key, then by range."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from kvmesh.compat._codes import INVALID
from kvmesh.compat._keys import Keys, key_text

Nested: TypeAlias = Sequence[Sequence[Sequence[int]]]


@dataclass(slots=True)
class Read:
    """The ranges of one key, and the list that takes their results."""

    key: str
    addresses: list[int]
    offsets: Sequence[int]
    sizes: Sequence[int]
    results: list[int]
    # Where each range is in `results`.
    places: Sequence[int]

    def within(self, starts: Sequence[int], end: int) -> "Read":
        """Those ranges that, counted from their `starts`, stop by `end`."""
        kept = [at for at, size in enumerate(self.sizes) if int(starts[at]) + int(size) <= end]
        columns = (self.addresses, self.offsets, self.sizes, self.places)
        addresses, offsets, sizes, places = ([it[at] for at in kept] for it in columns)
        return Read(self.key, addresses, offsets, sizes, self.results, places)

    def finish(self, code: int) -> None:
        """Record what the read returned."""
        for place, size in zip(self.places, self.sizes, strict=True):
            self.results[place] = size if code >= 0 else code


def refused(buffers: int, all_keys: Sequence[Keys], targets: Nested) -> list[list[list[int]]]:
    """Results in Mooncake's shape, all failures. A part that is missing counts as one range."""

    def of_buffer(at: int) -> list[list[int]]:
        keys = len(all_keys[at]) if at < len(all_keys) else 1
        rows = targets[at] if at < len(targets) else ()
        return [[INVALID] * (len(rows[row]) if row < len(rows) else 1) for row in range(keys)]

    return list(map(of_buffer, range(buffers)))


def well_formed(
    bases: Sequence[int],
    parts: tuple[Sequence[Keys], Nested, Nested, Nested],
    results: list[list[list[int]]],
    registered: Mapping[int, int],
) -> Iterator[Read]:
    """The reads whose lists agree in length, less the ranges that leave a registered buffer."""
    if any(len(part) != len(bases) for part in parts):
        return
    for base, rows, *lists in zip(map(int, bases), results, *parts, strict=True):
        if any(len(it) != len(rows) for it in lists):
            continue
        end = max((at + size for at, size in registered.items() if at <= base), default=0)
        for row, key, targets, offsets, sizes in zip(rows, *lists, strict=True):
            if len(row) == len(offsets) == len(sizes) > 0:
                addresses = [base + int(target) for target in targets]
                read = Read(key_text(key), addresses, offsets, sizes, row, range(len(row)))
                leaves = base < end < max(addresses) + int(max(sizes))
                yield read.within(addresses, end) if leaves else read
