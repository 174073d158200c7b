"""A distributed KV-cache store for LLM serving.

>>> import kvmesh
>>> with kvmesh.embedded("64MiB") as client:
...     client.put("block-0", b"keys and values")
...     client.get("block-0")
True
b'keys and values'
"""

from kvmesh import transfer
from kvmesh._aio import AsyncClient
from kvmesh._client import Client
from kvmesh._cluster import LocalCluster, embedded
from kvmesh._native import HAS_RDMA, VERSION, Lookup, Pieces
from kvmesh._results import CallMetrics, Metrics, ObjectInfo, Replica, Results
from kvmesh._watch import Event, Watch
from kvmesh.errors import (
    BufferTooSmallError,
    BusyError,
    CancelledError,
    ClosedError,
    DeniedError,
    HeldError,
    InvalidError,
    KvmeshError,
    NoSpaceError,
    NotFoundError,
    OverlapError,
    RevokedError,
    TimedOutError,
    TransferError,
    UnavailableError,
)

__version__ = VERSION

__all__ = [
    "HAS_RDMA",
    "AsyncClient",
    "BufferTooSmallError",
    "BusyError",
    "CallMetrics",
    "CancelledError",
    "Client",
    "ClosedError",
    "DeniedError",
    "Event",
    "HeldError",
    "InvalidError",
    "KvmeshError",
    "LocalCluster",
    "Lookup",
    "Metrics",
    "NoSpaceError",
    "NotFoundError",
    "ObjectInfo",
    "OverlapError",
    "Pieces",
    "Replica",
    "Results",
    "RevokedError",
    "TimedOutError",
    "TransferError",
    "UnavailableError",
    "Watch",
    "embedded",
    "transfer",
]
