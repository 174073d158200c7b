"""What the connector adds to vLLM's `/metrics`, and to its periodic line of statistics."""

import contextlib
import threading
import time
from collections import Counter
from collections.abc import Iterator
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1.metrics import (
    KVConnectorPromMetrics,
    KVConnectorStats,
)

from kvmesh._client import Client

_SOURCES = ("host", "p2p", "disk")
# By name: the label, the values that are shown from the start, and the help text.
_COUNTERS = {
    "hit_tokens": ("source", _SOURCES, "Tokens that kvmesh was asked to load, by where they lay"),
    "failures": ("operation", ("lookup", "load", "save"), "kvmesh operations that failed"),
    "dropped_blocks": ("reason", ("backlog", "failed", "changed"), "Blocks that were not saved"),
    "handoffs": ("outcome", ("complete", "recomputed"), "Prompts that came from a prefiller"),
    "loaded_bytes": ("transport", (), "Bytes loaded from kvmesh"),
    "saved_bytes": ("transport", (), "Bytes saved to kvmesh"),
}
_TIMINGS = {
    "lookup": "Time to find a request's blocks in kvmesh",
    "handoff_wait": "Time that a decoder waited for a prefiller's blocks to reach kvmesh",
    "load": "Time for a rank to load a request's blocks from kvmesh",
    "save": "Time for a rank to save one step of a request to kvmesh",
}
_BUCKET_SECONDS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10)


class Stats(KVConnectorStats):
    """In `data`, "counter/label" has an increase, and the name of a timing has a list of times."""

    data: dict[str, Any]

    def reset(self) -> None:
        """Forget everything."""
        self.data = {}

    def is_empty(self) -> bool:
        """Whether nothing has happened."""
        return not self.data

    def aggregate(self, other: "Stats") -> "Stats":
        """Add another rank's, or a later step's."""
        for name, value in other.data.items():
            self.data[name] = self.data.get(name, type(value)()) + value
        return self

    def reduce(self) -> dict[str, int | float]:
        """Sum up for the log."""
        summary = {}
        for name, value in sorted(self.data.items()):
            if name in _TIMINGS:
                summary[f"kvmesh mean {name} ms"] = round(1e3 * sum(value) / len(value), 2)
            else:
                summary[f"kvmesh {name}"] = value
        return summary


class Recorder:
    """Collects from any thread until vLLM fetches."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._data: dict[str, Any] = {}
        self._bytes: Counter[tuple[str, str]] = Counter()

    def count(self, counter: str, label: str, amount: int) -> None:
        """Add to a counter."""
        if amount:
            with self._lock:
                name = f"{counter}/{label}"
                self._data[name] = self._data.get(name, 0) + amount

    def count_bytes(self, client: Client) -> None:
        """Add what a client has moved since the last call."""
        for transport, moved in client.metrics().transports.items():
            for counter, total in zip(("loaded_bytes", "saved_bytes"), moved, strict=True):
                self.count(counter, transport, total - self._bytes[counter, transport])
                self._bytes[counter, transport] = total

    @contextlib.contextmanager
    def timing(self, name: str) -> Iterator[None]:
        """Time a `with` block."""
        started = time.perf_counter()
        yield
        with self._lock:
            self._data.setdefault(name, []).append(time.perf_counter() - started)

    def take(self) -> Stats | None:
        """Return what has happened since the last call."""
        with self._lock:
            data, self._data = self._data, {}
        return Stats(data) if data else None


class Prometheus(KVConnectorPromMetrics):
    """Turns `Stats` into series, in vLLM's API server."""

    def __init__(self, config: Any, types: Any, labels: list[str], engines: Any) -> None:
        super().__init__(config, types, labels, engines)
        self._series = {
            name: self._histogram_cls(
                name=f"vllm:kvmesh_{name}_seconds",
                documentation=text,
                labelnames=labels,
                buckets=_BUCKET_SECONDS,
            )
            for name, text in _TIMINGS.items()
        }
        for name, (label, values, text) in _COUNTERS.items():
            self._series[name] = self._counter_cls(
                name=f"vllm:kvmesh_{name}", documentation=text, labelnames=[*labels, label]
            )
            # An alert on a rate misses the first failure of a series that did not exist before.
            for engine in engines.values():
                for value in values:
                    self._series[name].labels(*engine, value)

    def observe(self, transfer_stats_data: dict[str, Any], engine_idx: int = 0) -> None:
        """Add one step's `Stats.data`."""
        engine = self.per_engine_labelvalues[engine_idx]
        for key, value in transfer_stats_data.items():
            name, _, label = key.partition("/")
            if label:
                self._series[name].labels(*engine, label).inc(value)
            else:
                for seconds in value:
                    self._series[name].labels(*engine).observe(seconds)
