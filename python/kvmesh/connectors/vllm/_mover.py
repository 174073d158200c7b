"""A worker's half: copies between its KV cache and the store, on background threads."""

import atexit
import concurrent.futures
import time
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Any

from kvmesh._native import Cancel, Pieces
from kvmesh._workers import Workers
from kvmesh.connectors import _identity
from kvmesh.connectors._cache import Cache
from kvmesh.connectors._cuda import CopyOrder
from kvmesh.connectors._logs import log
from kvmesh.connectors._paged import PagedCache
from kvmesh.connectors.vllm import _settings, _sharding
from kvmesh.connectors.vllm._contents import Contents
from kvmesh.connectors.vllm._internals import CacheLayer, Worker
from kvmesh.connectors.vllm._messages import Job, Layout, Part, Report, Step
from kvmesh.connectors.vllm._metrics import Recorder
from kvmesh.errors import InvalidError

_LOAD_THREADS = 4
# With one, saves end in order, and a block's parent is stored before it.
_SAVE_THREADS = 1
_EXIT_SECONDS = 10
_RESET_SECONDS = 2
# A save that has not started by then is dropped, as the store is stuck or far too slow.
_QUEUE_SECONDS = 10
_IDLE_SECONDS = 0.001


class Mover:
    """Every job ends and is reported, whatever happens to the store."""

    def __init__(self, cache: Cache, worker: Worker, config: Any, recorder: Recorder) -> None:
        self._cache, self._worker, self._config, self._recorder = cache, worker, config, recorder
        self._contents = Contents(worker, config.parallel_config.tensor_parallel_size)
        self.weights, self.adapter = self._contents.weights, self._contents.adapter
        self._ranks = worker.ranks_per_stage
        self._stage, self._position = divmod(worker.rank, self._ranks)
        self._tables: dict[int, tuple[Part, PagedCache]] = {}
        self._facts: dict[str, Any] = {"platform": worker.platform}
        self._reports_blocks = False
        self._buffers: list[Pieces] = []
        self._registered: list[Pieces] = []
        self._order: CopyOrder | None = None
        self._loaders = Workers("kvmesh-load", _LOAD_THREADS)
        self._savers = Workers("kvmesh-save", _SAVE_THREADS)
        self._cancel_saves = Cancel()
        self._loads: dict[str, Future[list[int]]] = {}
        self._bad_blocks: set[int] = set()
        self._step: Step | None = None
        self._last_save: Future[None] | None = None
        self._saved_through = self._reported_through = 0
        self._saves_failed = False
        # vLLM's `LLM` class exits without a shutdown, right after its last step.
        atexit.register(self.close)

    def set_caches(self, caches: dict[str, Any]) -> None:
        """Learn the layers' tensors."""
        for table, layers in enumerate(self._worker.tables(caches)):
            if layers:
                self._add_table(table, layers)
        storages = {it.untyped_storage().data_ptr(): it.untyped_storage() for it in caches.values()}
        self._buffers = [Pieces([address], it.nbytes(), it) for address, it in storages.items()]
        for device in {storage.device for storage in storages.values()}:
            if device.type not in ("cpu", "cuda"):
                raise InvalidError(f"kvmesh cannot reach a KV cache on {device}")
            if device.type == "cuda":
                if self._order is None:
                    self._cache.start_warming()
                self._order = CopyOrder(device)
                if any(str(it.dtype) == "torch.bfloat16" for it in caches.values()):
                    self._cache.prefer_packing()

    def _add_table(self, table: int, layers: list[CacheLayer]) -> None:
        paged = PagedCache(view for layer in layers for view in _sharding.cache_views(layer))
        limits = {_sharding.most_shards(layer) for layer in layers}
        if splits_context := _settings.splits_context(self._config):
            limits = {_sharding.UNLIMITED}
        can_reshard = paged.can_reshard and len(limits) == 1 and not splits_context
        part = Part(table, self._stage, max(limits), can_reshard)
        self._tables[table] = (part, paged)
        self._facts[f"stage{self._stage}.table{table}"] = {
            "layers": _identity.digest({"names": [layer.name for layer in layers]}),
            "backends": sorted({layer.backend for layer in layers}),
            "dtypes": sorted({str(layer.cache.dtype) for layer in layers}),
            "block_tokens": layers[0].spec.block_size,
            "run_bytes": paged.run_lengths(part.shards(self._ranks)),
            "order": self._config.cache_config.kv_cache_layout,
        }

    def layout(self, reports_blocks: bool) -> Layout:
        """Describe this worker's cache. With `reports_blocks`, a load that fails names its bad
        blocks, and vLLM keeps those before them. Otherwise the request starts over."""
        self._reports_blocks = reports_blocks
        settings = {} if self._cache.identity else _settings.engine_facts(self._config)
        return Layout([part for part, _ in self._tables.values()], self._facts, settings)

    def register(self) -> None:
        """Make the cache fast to use over RDMA."""
        self._registered = self._registered or list(filter(self._cache.register, self._buffers))

    def unregister(self) -> None:
        """Let go of the cache's pages, which vLLM is about to unmap."""
        self.finish_saves()
        concurrent.futures.wait(self._loads.values())
        while self._registered:
            self._cache.client.unregister(self._registered.pop())

    def _after_queued_work(self) -> tuple[Callable[[], None], int | None]:
        """A wait for all that the GPU has been given so far, and the stream for a copy after it."""
        if self._order is None:
            return lambda: None, None
        return self._order.mark(), self._order.idle_stream

    def start_loads(self, step: Step) -> None:
        """Start a step's loads. They overlap its forward pass, which uses other blocks."""
        # Some pipeline stages never call `wait_for_save`.
        self.start_saves()
        self._step = step
        for request_id, job in step.loads.items():
            load = partial(self._load, job, self._contents.allows(job), *self._after_queued_work())
            self._loads[request_id] = self._loaders.submit(load)
        if step.is_idle:
            # With nothing to run, vLLM may loop at once, and our threads need the GIL.
            busy: list[Future[Any]] = [*self._loads.values()]
            busy = busy or [*filter(None, [self._last_save])]
            concurrent.futures.wait(busy, _IDLE_SECONDS, concurrent.futures.FIRST_COMPLETED)

    def _load(
        self, job: Job, is_allowed: bool, wait: Callable[[], None], stream: int | None
    ) -> list[int]:
        """Return the blocks that must not be used."""
        bad_blocks = job.blocks
        try:
            if is_allowed and self._cache.is_up:
                wait()
                with self._recorder.timing("load"):
                    bad_blocks = self._fill(job, stream)
        except Exception:
            log.exception("a kvmesh load failed")
        self._recorder.count("failures", "load", bool(bad_blocks))
        return bad_blocks

    def _fill(self, job: Job, stream: int | None) -> list[int]:
        space = self._cache.space(job.namespace, stream)
        for at, run in enumerate(job.runs):
            if run.table not in self._tables:
                continue
            part, paged = self._tables[run.table]
            shards, bad_blocks = part.shards(self._ranks), []
            shard = self._position * shards // self._ranks
            for overlap in paged.overlaps(shard, shards, part.shards(run.ranks)):
                suffix = part.suffix(overlap.shard, run.ranks)
                keys = [name + suffix for name in run.names]
                bad_blocks += paged.load(space, keys, run.blocks, overlap)
            if bad_blocks:
                return bad_blocks + [block for it in job.runs[at + 1 :] for block in it.blocks]
        return []

    def start_saves(self) -> None:
        """Start the saves of the current step, behind its forward pass."""
        step, self._step = self._step, None
        if step is None or not step.saves:
            return
        jobs = [job for job in step.saves if self._contents.allows(job)]
        void = sum(len(job.blocks) for job in step.saves if not self._contents.allows(job))
        self._recorder.count("dropped_blocks", "changed", void * (self._position == 0))
        wait, stream = self._after_queued_work()
        deadline, cancel = time.monotonic() + _QUEUE_SECONDS, self._cancel_saves

        def save() -> None:
            lost = 0
            try:
                is_late = time.monotonic() > deadline
                wait()
                lost = sum(self._save(job, stream, cancel, is_late) for job in jobs)
            except Exception:
                log.exception("a kvmesh save failed")
                lost = 1
                self._recorder.count("failures", "save", 1)
            finally:
                self._saves_failed, self._saved_through = lost > 0, step.serial

        self._last_save = self._savers.submit(save)

    def _save(self, job: Job, stream: int | None, cancel: Cancel, is_late: bool) -> int:
        """Return how many objects were not stored."""
        space, lost = self._cache.space(job.namespace, stream, cancel), 0
        with self._recorder.timing("save"):
            for run in (run for run in job.runs if run.table in self._tables):
                part, paged = self._tables[run.table]
                shard, copy = divmod(self._position, self._ranks // part.shards(self._ranks))
                # Of the ranks that have the same shard, the first stores it.
                if copy > 0:
                    continue
                suffix = part.suffix(shard, self._ranks)
                keys, parent = [name + suffix for name in run.names], run.parent
                lost += len(keys)
                if not is_late:
                    lost -= paged.save(
                        space, keys, run.blocks, parent and parent + suffix, run.names
                    )
                    if job.is_handoff:
                        space.hold(keys)
        self._recorder.count("dropped_blocks", "backlog" if is_late else "failed", lost)
        self._recorder.count("failures", "save", bool(lost) and not is_late)
        return lost

    def take_loads(self) -> tuple[set[str], set[str]]:
        """Return the requests whose loads have ended, and those of them that must start over."""
        ended = {request_id for request_id, load in self._loads.items() if load.done()}
        start_over = set()
        for request_id in ended:
            bad_blocks = self._loads.pop(request_id).result()
            if self._reports_blocks:
                self._bad_blocks.update(bad_blocks)
            elif bad_blocks:
                start_over.add(request_id)
        if ended:
            self._recorder.count_bytes(self._cache.client)
        return ended, start_over

    def take_bad_blocks(self) -> set[int]:
        """Return the blocks that the loads taken so far did not fill."""
        bad_blocks, self._bad_blocks = self._bad_blocks, set()
        return bad_blocks

    def take_report(self) -> Report | None:
        """Return what the scheduler has not been told yet."""
        report = Report(adapters=self._contents.take_changes())
        if (serial := self._saved_through) > self._reported_through:
            self._reported_through = report.saved_through[self._worker.rank] = serial
            report.saves_failed[self._worker.rank] = self._saves_failed
            self._recorder.count_bytes(self._cache.client)
        return report if report.adapters or report.saved_through else None

    def finish_saves(self, seconds: float = _RESET_SECONDS) -> Report:
        """Give the saves under way some time, and cancel the rest."""
        self.start_saves()
        saves = [*filter(None, [self._last_save])]
        if concurrent.futures.wait(saves, seconds).not_done:
            self._cancel_saves.cancel()
            self._cancel_saves = Cancel()
            concurrent.futures.wait(saves)
        return Report({self._worker.rank: self._saved_through})

    def close(self) -> None:
        """End the saves under way, and disconnect."""
        atexit.unregister(self.close)
        self.finish_saves(_EXIT_SECONDS)
        self._cache.close()
        # Closing ends the loads, which must not outlive vLLM's tensors.
        concurrent.futures.wait(self._loads.values(), _EXIT_SECONDS)
