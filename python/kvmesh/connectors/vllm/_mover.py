"""A worker's half: copies between its KV cache and the store, on background threads."""

import atexit
import concurrent.futures
import itertools
from collections import Counter
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from functools import partial
from typing import Any, TypeVar

import torch
from vllm.v1.kv_cache_interface import group_kernel_blocks

from kvmesh._native import Pieces
from kvmesh._workers import Workers
from kvmesh.connectors._cache import Cache, Space, log
from kvmesh.connectors._paged import Layer, PagedCache
from kvmesh.connectors.vllm._jobs import Jobs, Run, SavesDone, block_key
from kvmesh.errors import InvalidError

T = TypeVar("T")

_LOAD_THREADS = 4
# With one, a block's parent is stored before it.
_SAVE_THREADS = 1
_DRAIN_SECONDS = 10


def _layer(cache: Any, blocks: int) -> Layer:
    view = group_kernel_blocks(cache, blocks)
    strides = [stride * view.element_size() for stride in view.stride()]
    return Layer(view.data_ptr(), view.shape, strides, view.element_size())


class Mover:
    """Every job ends and is reported, whatever happens to the store."""

    def __init__(self, cache: Cache, config: Any, kv_config: Any) -> None:
        self._cache, self._kv_config = cache, kv_config
        self._rank: int = config.parallel_config.rank % config.parallel_config.world_size
        self._tables: list[PagedCache] = []
        self._device: Any = None
        self._stream: Any = None
        self._loaders = Workers("kvmesh-load", _LOAD_THREADS)
        self._savers = Workers("kvmesh-save", _SAVE_THREADS)
        self._loads: dict[str, tuple[Future[list[int]], list[Run]]] = {}
        self._saves: dict[int, Future[None]] = {}
        self._bad_blocks: set[int] = set()
        # vLLM's `LLM` class exits without a shutdown, right after its last step.
        atexit.register(self.close)

    def register(self, caches: Mapping[str, Any]) -> None:
        """Learn the layers' tensors."""
        blocks = self._kv_config.num_blocks
        self._tables = [
            PagedCache(_layer(caches[name], blocks) for name in group.layer_names)
            for group in self._kv_config.kv_cache_groups
        ]
        storages = {it.untyped_storage().data_ptr(): it.untyped_storage() for it in caches.values()}
        for address, storage in storages.items():
            if storage.device.type not in ("cpu", "cuda"):
                raise InvalidError(f"kvmesh cannot reach a KV cache on {storage.device}")
            self._cache.register(Pieces([address], storage.nbytes(), storage))
            if storage.device.type == "cuda":
                # An idle stream, so that a copy waits for its own step and not for later ones.
                self._device, self._stream = storage.device, torch.cuda.Stream(storage.device)

    def _submit(self, workers: Workers, jobs: Jobs, work: Callable[[Space], T]) -> Future[T]:
        """Run `work` once the GPU has finished all that vLLM has queued so far."""
        if self._stream is None:
            return workers.submit(partial(work, self._cache.space(jobs.namespace)))
        space = self._cache.space(jobs.namespace, self._stream.cuda_stream)
        queued = torch.cuda.Event(blocking=True)
        queued.record(torch.cuda.current_stream(self._device))

        def after_the_step() -> T:
            queued.synchronize()
            return work(space)

        return workers.submit(after_the_step)

    def start_loads(self, jobs: Jobs) -> None:
        """Start a step's loads."""
        shard = self._rank // jobs.ranks_per_shard
        for request_id, runs in jobs.loads.items():
            future = self._submit(self._loaders, jobs, partial(self._load, runs, shard))
            self._loads[request_id] = (future, runs)

    def _load(self, runs: list[Run], shard: int, space: Space) -> list[int]:
        failed = (self._tables[run.table].load(space, run.keys(shard), run.blocks) for run in runs)
        return next(filter(None, failed), [])

    def start_saves(self, jobs: Jobs) -> None:
        """Start a step's saves. Of the ranks that have the same KV, one stores it."""
        shard, position = divmod(self._rank, jobs.ranks_per_shard)
        for serial, runs in jobs.saves.items():
            own = runs if position == 0 else []
            self._saves[serial] = self._submit(self._savers, jobs, partial(self._save, own, shard))

    def _save(self, runs: list[Run], shard: int, space: Space) -> None:
        for run in runs:
            parent = run.parent and block_key(run.parent, run.table, shard)
            self._tables[run.table].save(space, run.keys(shard), run.blocks, parent, run.hashes)

    def take_loads(self) -> tuple[set[str], set[str]]:
        """Return the requests whose loads have ended, and those of them that must start over."""
        ended = {request_id for request_id, (load, _) in self._loads.items() if load.done()}
        start_over = set()
        for request_id in ended:
            load, runs = self._loads.pop(request_id)
            if (error := load.exception()) is not None:
                log.error("a kvmesh load failed", exc_info=error)
            every_block = itertools.chain.from_iterable(run.blocks for run in runs)
            bad_blocks = load.result() if error is None else list(every_block)
            # vLLM takes the names of blocks only if there is one block table.
            if len(self._tables) == 1:
                self._bad_blocks.update(bad_blocks)
            elif bad_blocks:
                start_over.add(request_id)
        return ended, start_over

    def take_bad_blocks(self) -> set[int]:
        """Return the blocks that the loads taken so far did not fill."""
        bad_blocks, self._bad_blocks = self._bad_blocks, set()
        return bad_blocks

    def take_saves(self) -> SavesDone | None:
        """Return the saves that have ended."""
        ended = [serial for serial, save in self._saves.items() if save.done()]
        for serial in ended:
            if (error := self._saves.pop(serial).exception()) is not None:
                log.error("a kvmesh save failed", exc_info=error)
        return SavesDone(Counter(ended)) if ended else None

    def close(self) -> None:
        """Give the saves under way some time, and disconnect."""
        atexit.unregister(self.close)
        concurrent.futures.wait(list(self._saves.values()), _DRAIN_SECONDS)
        self._cache.close()
        # Closing ends the loads, which must not outlive vLLM's tensors.
        concurrent.futures.wait([load for load, _ in self._loads.values()], _DRAIN_SECONDS)
