"""A digest of weights as they lie in memory, which does not depend on how ranks divide them.

Every element is hashed with its position in the undivided tensor, and the hashes are added up, so
the shards of a tensor sum to the checksum of the whole. It guards against mix-ups, with about 60
bits for each tensor. It is no defence against weights that were crafted to collide.
"""

import hashlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

# Each step makes two int64 copies of this many elements. On a CPU they should stay in the cache.
_GPU_STEP_ELEMENTS = 1 << 22
_CPU_STEP_ELEMENTS = 1 << 17
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_ODD_MULTIPLIERS = (0x2545F4914F6CDD1D, 0x5851F42D4C957F2D, 0x27BB2EE687B0B0FD)


class Shard(NamedTuple):
    """One rank's part of a tensor. `origin` is the index of its first element in the whole."""

    name: str
    tensor: Any
    origin: tuple[int, ...] = ()


Checksums = dict[tuple[str, tuple[int, ...]], int]
"""One rank's checksums, by name and origin."""


def own_tensors(module: Any) -> Iterator[tuple[str, Any]]:
    """A module's parameters and persistent buffers, without those of its children."""
    scratch = module._non_persistent_buffers_set
    buffers = (it for it in module.named_buffers(recurse=False) if it[0] not in scratch)
    for name, tensor in (*module.named_parameters(recurse=False), *buffers):
        yield from _plain_tensors(name, tensor)


def _plain_tensors(name: str, tensor: Any) -> Iterator[tuple[str, Any]]:
    """Some quantized tensors keep their bytes in inner ones."""
    if not is_traceable_wrapper_subclass(tensor):
        yield name, tensor.data
        return
    for inner in tensor.__tensor_flatten__()[0]:
        yield from _plain_tensors(f"{name}.{inner}", getattr(tensor, inner))


def _scramble(numbers: Any) -> Any:
    for multiplier in _ODD_MULTIPLIERS:
        numbers = numbers * multiplier + 1
        numbers ^= numbers >> 29
    return numbers


def _checksum(tensor: Any, origin: Sequence[int]) -> Any:
    bits = torch.atleast_2d(tensor.view(_INTEGERS[tensor.element_size()]))
    firsts = [*[0] * (bits.dim() - len(origin)), *origin]
    indices = [
        torch.arange(first, first + extent, device=bits.device)
        for first, extent in zip(firsts, bits.shape, strict=True)
    ]
    columns, rows = _scramble(~indices[-1]), _scramble(indices[0])
    for index in indices[1:-1]:
        rows = _scramble(rows[:, None] + index).flatten()
    # An odd factor loses no bits.
    rows, bits = rows[:, None] | 1, bits.flatten(0, -2)
    elements = _CPU_STEP_ELEMENTS if bits.device.type == "cpu" else _GPU_STEP_ELEMENTS
    step = max(1, elements // len(columns))
    total = torch.zeros((), dtype=torch.int64, device=bits.device)
    for values, factors in zip(bits.split(step), rows.split(step), strict=True):
        hashes = (values + columns).mul_(factors)
        hashes ^= hashes >> 32
        # Squares, as a plain sum would hardly notice two values that changed places.
        total += hashes.mul_(hashes).sum()
    return total


def checksums(shards: Iterable[Shard]) -> Checksums:
    """Hash one rank's shards on the devices where they lie."""
    totals = {
        (f"{name}:{tensor.dtype}", origin): _checksum(tensor.detach(), origin)
        for name, tensor, origin in shards
        if tensor.numel() > 0
    }
    return {key: int(total) for key, total in totals.items()}


def digest(ranks: Sequence[Checksums]) -> str:
    """Join all ranks' checksums. Equal copies of a shard count once. Ranks that differ about one
    divide it in a way unknown to us, so then the digest holds for that number of ranks only."""
    copies: dict[tuple[str, tuple[int, ...]], list[int]] = defaultdict(list)
    for rank in ranks:
        for key, checksum in rank.items():
            copies[key].append(checksum)
    sums: dict[str, int] = defaultdict(int)
    disputed = []
    for (name, origin), values in copies.items():
        if len(set(values)) == 1:
            sums[name] = (sums[name] + values[0]) % 2**64
        else:
            disputed.append((name, origin, values))
    return hashlib.sha256(repr((sorted(sums.items()), sorted(disputed))).encode()).hexdigest()[:32]
