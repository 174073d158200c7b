"""What the scheduler and the workers tell each other."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorMetadata,
    KVConnectorWorkerMetadata,
)

from kvmesh.connectors._weights import Checksums


@dataclass(frozen=True)
class Part:
    """One pipeline stage's layers in one block table. Its ranks each store a shard of a block."""

    table: int
    stage: int
    most_shards: int
    can_reshard: bool

    def shards(self, ranks: int) -> int:
        """How many objects a block becomes in an engine with this many ranks to a stage."""
        return min(ranks, self.most_shards)

    def suffix(self, shard: int, ranks: int) -> str:
        """What follows a block's name in the key of one of those objects."""
        return f"/{self.table}/{self.stage}/{shard}of{self.shards(ranks)}"


@dataclass
class Layout:
    """A worker's parts, the facts that decide what their bytes mean, and its settings. Those are
    the worker's, because building a model changes some."""

    parts: list[Part]
    facts: dict[str, Any]
    settings: dict[str, Any]


@dataclass
class Weights:
    """A worker's weights, and what it could not read of them."""

    checksums: Checksums
    hidden: list[str]


@dataclass
class Run:
    """Blocks of a request in one block table, in order, as an engine with `ranks` stores them."""

    table: int
    ranks: int
    names: list[str]
    blocks: list[int]
    parent: str | None = None


@dataclass
class Job:
    """One request's load or save. It is void unless the worker's copy of the adapter, if it has
    one, is among `adapter_digests`."""

    namespace: str
    runs: list[Run]
    adapter_id: int | None = None
    adapter_digests: Sequence[str] = ()
    is_handoff: bool = False
    """Whether a decoder will want what it saves, which is therefore held."""

    @property
    def blocks(self) -> list[int]:
        """All its blocks."""
        return [block for run in self.runs for block in run.blocks]


@dataclass
class Step(KVConnectorMetadata):
    """One step's work. Steps that have saves are numbered, and their saves end in that order."""

    loads: dict[str, Job]
    saves: list[Job]
    serial: int
    is_idle: bool


@dataclass
class Report(KVConnectorWorkerMetadata):
    """By rank, the last step whose saves have ended, and whether any of those failed; and each
    adapter that a worker has read, with its digest, or has dropped, with None."""

    saved_through: dict[int, int] = field(default_factory=dict)
    adapters: list[tuple[int, str | None]] = field(default_factory=list)
    saves_failed: dict[int, bool] = field(default_factory=dict)

    def aggregate(self, other: "Report") -> "Report":
        """Add another worker's report, or a later one."""
        return Report(
            self.saved_through | other.saved_through,
            self.adapters + other.adapters,
            self.saves_failed | other.saves_failed,
        )
