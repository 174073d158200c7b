"""What the scheduler and the workers tell each other."""

from collections import Counter
from dataclasses import dataclass

from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorMetadata,
    KVConnectorWorkerMetadata,
)


def block_key(block_hash: str, table: int, shard: int) -> str:
    """The key of one worker's part of a block. All parts of a block form the group `block_hash`."""
    return f"{block_hash}/{table}/{shard}"


@dataclass
class Run:
    """Consecutive blocks of a request in one block table."""

    table: int
    hashes: list[str]
    blocks: list[int]
    parent: str | None

    def keys(self, shard: int) -> list[str]:
        """One worker's keys for them."""
        return [block_key(block_hash, self.table, shard) for block_hash in self.hashes]


@dataclass
class Jobs(KVConnectorMetadata):
    """One step's work: loads by request, and saves by serial number."""

    namespace: str
    ranks_per_shard: int
    loads: dict[str, list[Run]]
    saves: dict[int, list[Run]]


@dataclass
class SavesDone(KVConnectorWorkerMetadata):
    """How many workers have just finished each save."""

    workers: Counter[int]

    def aggregate(self, other: "SavesDone") -> "SavesDone":
        """Add another worker's report."""
        return SavesDone(self.workers + other.workers)
