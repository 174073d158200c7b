"""SGLang's external linker, which copies between GPU memory and the store with no host tier."""

import concurrent.futures
import contextlib
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any

import torch
from sglang.srt.mem_cache.hicache_storage import PoolName
from sglang.srt.mem_cache.unified_cache.unified_cache_linker import (
    LayerWiseLoadCounter,
    UnifiedCacheLinker,
)
from sglang.srt.runtime_context import get_exec, get_memory, get_parallel

from kvmesh._workers import Workers
from kvmesh.connectors._cache import Space
from kvmesh.connectors._cuda import CopyOrder
from kvmesh.connectors._logs import log
from kvmesh.connectors.sglang._connection import Connection
from kvmesh.connectors.sglang._engine import parent_of_offloaded_node
from kvmesh.connectors.sglang._pools import device_pools, pool_group
from kvmesh.errors import InvalidError, TransferError

_LOOKUP_THREADS = 4
_LOAD_THREADS = 4
# With one, saves end in the order in which SGLang takes their results.
_SAVE_THREADS = 1
# SGLang cannot evict what waits to be saved, so a slow store must not be able to claim it all.
_MOST_OF_CACHE_SAVING = 0.25
# Each read of a layer-wise load asks the master again, so layers come in this many groups.
_LAYER_GROUPS = 8


def _head_partition(value: object) -> int | None:
    if value is not None and (not str(value).isdecimal() or int(str(value)) == 0):
        raise InvalidError(f"head_partition: {value!r} is not a number of KV heads")
    return None if value is None else int(str(value))


def _check_server() -> None:
    parallel = get_parallel()
    for flag, is_set in {
        "--attn-cp-size": parallel.attn_cp_size > 1,
        "--dcp-size": parallel.attn_dcp_size > 1,
        "--enable-kv-cache-sharding": parallel.enable_kv_cache_sharding,
        "--enable-unified-memory": get_memory().enable_unified_memory,
    }.items():
        if is_set:
            raise InvalidError(f"KvmeshLinker does not work with {flag}; leave that out")


def _succeeded(job: Future[bool]) -> bool:
    if (error := job.exception()) is not None:
        log.error("a kvmesh copy failed", exc_info=error)
    return error is None and job.result()


class KvmeshLinker(UnifiedCacheLinker):
    """Looks up, loads and saves on background threads, while the scheduler runs other requests.

    Prefetching is the default because SGLang recomputes a failed prefetch. In layer-wise mode it
    waits for each lookup, and fails the requests of a failed load.
    """

    load_mode = "prefetch"
    prefetch_async_lookup = True

    def __init__(
        self,
        server_args: Any,
        params: Any,
        *,
        components: set[Any],
        extra_config: Mapping[str, Any] | None = None,
        forward_stream: Any = None,
    ) -> None:
        _check_server()
        settings, parallel = dict(extra_config or {}), get_parallel()
        head_partition = _head_partition(settings.pop("head_partition", None))
        self._group = group = pool_group(params, components)
        self._pools, facts = device_pools(
            group, parallel.attn_tp_rank, parallel.attn_tp_size, head_partition
        )
        self.pools, self.forward_stream = group.entry_map, forward_stream
        self.layer_done_counter = LayerWiseLoadCounter(group.num_layers)

        buffers = [buffer for entry in group.entries for buffer in entry.kv_buffer]
        if (device := buffers[0].device).type not in ("cpu", "cuda"):
            raise InvalidError(f"kvmesh cannot reach a KV cache on {device}")
        self._order = CopyOrder(device) if device.type == "cuda" else None
        self._stream: Any = self._order and torch.cuda.ExternalStream(
            self._order.idle_stream, device
        )
        self._connection = Connection(settings)
        self._connection.open(facts)
        self._connection.announce(next(iter(self._pools.values())).keys)
        # The memory saver puts other memory at these addresses, which a registration would miss.
        if not get_exec().features.enable_memory_saver:
            self._connection.register(buffers)

        self._lookups = Workers("kvmesh-lookup", _LOOKUP_THREADS)
        self._loaders = Workers("kvmesh-load", _LOAD_THREADS)
        self._savers = Workers("kvmesh-save", _SAVE_THREADS)
        self._running: set[Future[Any]] = set()
        self._lock = threading.Lock()
        self._queued_loads: dict[str, list[Any]] = {}
        self._saves: deque[tuple[Future[bool], int]] = deque()
        self._saving_tokens, self._has_dropped = 0, False
        self._most_saving_tokens = params.token_to_kv_pool_allocator.size * _MOST_OF_CACHE_SAVING

    def _submit(self, workers: Workers, work: Callable[[], Any]) -> Future[Any]:
        job = workers.submit(work)
        self._running.add(job)
        job.add_done_callback(self._running.discard)
        return job

    def _copy(self, workers: Workers, work: Callable[[Space], bool]) -> Future[bool]:
        """Run `work` once the GPU has finished all that SGLang has queued so far. The namespace is
        chosen now, as the weights may change before then."""
        space = self._connection.space()
        # The scheduler's stream makes the slots' numbers, and the forward stream uses the slots.
        waits = []
        if self._order is not None:
            waits.append(self._order.mark())
            with torch.cuda.stream(self.forward_stream):
                waits.append(self._order.mark())

        def after_the_step() -> bool:
            if space is None:
                return False
            for wait in waits:
                wait()
            stream = torch.cuda.stream(self._stream) if self._order else contextlib.nullcontext()
            with stream, torch.inference_mode():
                try:
                    return work(space)
                finally:
                    self._wait_for_stream()

        return self._submit(workers, after_the_step)

    def _wait_for_stream(self) -> None:
        if self._stream is not None:
            self._stream.synchronize()

    def _resolve(self, transfers: Sequence[Any]) -> list[Any]:
        """A transfer for each pool, with its slots in `host_indices`."""
        return list(
            self._group.resolve_transfers(transfers, allow_partial=True, allow_missing_kv=True)
        )

    def _tokens(self, transfers: Sequence[Any]) -> int:
        pages = sum(len(it.keys) for it in transfers if it.name == PoolName.KV)
        return pages * int(self._group.page_size)

    def lookup(self, rid: str, transfers: list[Any]) -> list[int]:
        """Return the lengths of the prefixes that all pools can restore, and hold their pages."""
        pages = next(it.keys for it in transfers if it.name == PoolName.KV)
        space, lengths = self._connection.space(), set(range(1, len(pages) + 1))
        for transfer in self._resolve(transfers):
            keys = self._pools[transfer.name].keys
            lengths &= keys.restorable(space, pages[: max(lengths, default=0)], transfer)
        return sorted(lengths)

    def submit_lookup(
        self, rid: str, transfers: list[Any], peer_hint: str | None = None
    ) -> Future[list[int]]:
        """Start a lookup."""
        return self._submit(self._lookups, partial(self.lookup, rid, transfers))

    def select_prefetch_path(
        self, result: list[int], num_pages: int, prefetch_size: Any, reduce: Any
    ) -> tuple[int, Any]:
        """Agree on the longest prefix that every rank has. Left to SGLang, a rank that has more
        would look up again on the scheduler's thread, though it holds the shorter prefix too."""
        restorable = torch.zeros(num_pages + 1, dtype=torch.int)
        restorable[[0, *result]] = 1
        reduce(restorable, torch.distributed.ReduceOp.MIN)
        return int(restorable.nonzero()[-1]), self.prefetch

    def _load(self, space: Space, transfers: Sequence[Any], layers: range) -> bool:
        return all(
            self._pools[it.name].load(space, it.keys, it.host_indices, layers) for it in transfers
        )

    def prefetch(self, transfers: list[Any]) -> Future[bool]:
        """Start loading all layers."""
        resolved, tokens = self._resolve(transfers), self._tokens(transfers)

        def load(space: Space) -> bool:
            start = time.perf_counter()
            if not self._load(space, resolved, range(self._group.num_layers)):
                return False
            with self._lock:
                self.total_prefetch_reqs += 1
                self.total_prefetch_tokens += tokens
                self.total_prefetch_busy_us += round((time.perf_counter() - start) * 1e6)
            return True

        return self._copy(self._loaders, load)

    def load(self, rid: str, transfers: list[Any]) -> bool:
        """Queue a layer-wise load, unless the weights have changed since its lookup."""
        if self._connection.space() is None:
            return False
        self._queued_loads[rid] = self._resolve(transfers)
        return True

    def cancel_queued_load(self, rid: str) -> bool:
        """Forget a load that has not started."""
        return self._queued_loads.pop(rid, None) is not None

    def start_layer_wise_loading(self) -> int:
        """Start the queued loads, and return the number by which the forward pass awaits them."""
        if not self._queued_loads:
            return -1
        transfers = [it for queued in self._queued_loads.values() for it in queued]
        self._queued_loads.clear()
        counter, layer_count = self.layer_done_counter, self._group.num_layers
        batch: int = counter.update_producer()
        step = -(-layer_count // _LAYER_GROUPS)

        def load(space: Space) -> bool:
            for first in range(0, layer_count, step):
                layers = range(first, min(first + step, layer_count))
                if not self._load(space, transfers, layers):
                    return False
                self._wait_for_stream()
                for layer in layers:
                    counter.complete(batch, layer)
            return True

        def fail_the_rest(job: Future[bool]) -> None:
            if not _succeeded(job):
                counter.fail(batch, TransferError("kvmesh could not load the pages"))

        self._copy(self._loaders, load).add_done_callback(fail_the_rest)
        return batch

    def finish_layer_wise_loading(self, counter_index: int) -> bool:
        """Wait until a batch's load has ended, and say whether all of it arrived."""
        return bool(self.layer_done_counter.finish(counter_index))

    def offload(self, transfers: list[Any], session_id: str | None = None) -> bool:
        """Start saving a node of the tree, unless too much waits already. All ranks must decide
        alike, and do, as SGLang takes their results in step."""
        if self._saving_tokens >= self._most_saving_tokens:
            if not self._has_dropped:
                log.warning("kvmesh is slower than prefill, so some pages are not saved")
            self._has_dropped = True
            return False
        own = [it for it in self._resolve(transfers) if self._pools[it.name].saves]
        first = next((it.keys[0] for it in transfers if it.name == PoolName.KV), None)
        parent = parent_of_offloaded_node()

        def save(space: Space) -> bool:
            return all(
                self._pools[it.name].save(
                    space, it.keys, it.host_indices, parent if it.keys[0] == first else None
                )
                for it in own
            )

        tokens = self._tokens(transfers)
        self._saves.append((self._copy(self._savers, save), tokens))
        self._saving_tokens += tokens
        return True

    def num_completed_offloads(self) -> int:
        """Count the saves, from the oldest, that have ended."""
        running = (at for at, (job, _) in enumerate(self._saves) if not job.done())
        return next(running, len(self._saves))

    def pop_completed_offload(self) -> bool:
        """Take the oldest save's result."""
        job, tokens = self._saves.popleft()
        self._saving_tokens -= tokens
        self._has_dropped &= bool(self._saves)
        return _succeeded(job)

    def reset(self) -> None:
        """Wait until nothing touches the pools. What is in the store stays there."""
        self._queued_loads.clear()
        concurrent.futures.wait(self._running.copy())
        self._saves.clear()
        self._saving_tokens = 0
        self.layer_done_counter.reset()

    def close(self) -> None:
        """Fail the copies under way, wait for them, and disconnect."""
        self._connection.close()
        self.reset()
