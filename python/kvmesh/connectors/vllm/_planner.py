"""The scheduler's half: lookups, and which blocks to load and save."""

import itertools
import math
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import vllm
from vllm.platforms import current_platform
from vllm.v1.core.kv_cache_utils import resolve_kv_cache_block_sizes

from kvmesh._native import Lookup
from kvmesh.connectors._cache import Cache
from kvmesh.connectors.vllm._jobs import Jobs, Run, SavesDone, block_key
from kvmesh.errors import InvalidError

# The block tables whose blocks hold the KV of their own tokens and nothing else.
_SUPPORTED = {"FullAttentionManager", "SlidingWindowManager", "ChunkedLocalAttentionManager"}
# vLLM asks about a waiting request at every step, and each lookup counts as a use.
_ANSWER_SECONDS = 1.0


@dataclass
class _Progress:
    request: Any
    hold: Lookup | None = None
    hit: range = range(0)
    """The tokens that the last lookup found."""
    answered_at: float = -math.inf
    loaded_in_run: int | None = None
    """The request's number of preemptions at its last load."""
    saved_tokens: int = 0


@dataclass
class _Save:
    blocks: list[Any]
    workers_left: int


def _namespace(cache: Cache, config: Any, kv_config: Any, block_tokens: list[int]) -> str:
    model, parallel = config.model_config, config.parallel_config
    architecture = model.hf_config.to_dict()
    architecture.pop("transformers_version", None)
    return cache.namespace(
        "vllm",
        model.model,
        revision=getattr(model.hf_config, "_commit_hash", None) or model.revision,
        architecture=architecture,
        dtypes=[model.dtype, model.quantization, config.cache_config.cache_dtype],
        layout=[kv_config.kv_cache_layout, block_tokens, config.attention_config.backend],
        build=[vllm.__version__, current_platform.device_type],
        draft=config.speculative_config and config.speculative_config.model,
        ranks=[
            parallel.tensor_parallel_size,
            parallel.pipeline_parallel_size,
            parallel.prefill_context_parallel_size,
            parallel.decode_context_parallel_size,
        ],
    )


class Planner:
    """Keeps loads' objects held, and saves' blocks referenced, until the workers report."""

    def __init__(self, cache: Cache, config: Any, kv_config: Any) -> None:
        self._cache, self._config, self._kv_config = cache, config, kv_config
        self._step_tokens, self._hash_tokens = resolve_kv_cache_block_sizes(kv_config, config)
        self._workers: int = config.parallel_config.world_size
        self._ranks_per_shard: int = kv_config.kv_tp_replicas
        self._requests: dict[str, _Progress] = {}
        self._loads: dict[str, list[Run]] = {}
        self._saves: dict[int, _Save] = {}
        self._serials = itertools.count()
        self._blocks_in_saves = 0

    def bind(self, manager: Any) -> None:
        """Learn the block tables, and refuse those whose blocks cannot be copied as they are."""
        tables = manager.coordinator.single_type_managers
        kinds = [type(table).__name__ for table in tables]
        cacheable = len(self._kv_config.prefix_cacheable_group_ids) == len(tables)
        if not cacheable or not _SUPPORTED.issuperset(kinds):
            raise InvalidError(
                f"KvmeshConnector handles full, sliding-window and chunked attention, and this "
                f"model has {kinds}; use vLLM's MooncakeStoreConnector on kvmesh's drop-in"
            )
        self._manager = manager
        self._block_tokens: list[int] = [table.block_size for table in tables]
        self._namespace = _namespace(self._cache, self._config, self._kv_config, self._block_tokens)
        self._space = self._cache.space(self._namespace)

    def _hash(self, request: Any, tokens: int) -> str:
        """The hash of the request's first `tokens`."""
        return bytes(request.block_hashes[tokens // self._hash_tokens - 1]).hex()

    def _whole_blocks(self, request: Any, tokens: int) -> int:
        """As many of the first `tokens` as fill hashed blocks in every table."""
        tokens = min(tokens, len(request.block_hashes) * self._hash_tokens)
        return int(tokens - tokens % self._step_tokens)

    def _progress(self, request: Any) -> _Progress:
        if request.request_id not in self._requests:
            self._requests[request.request_id] = _Progress(request)
        return self._requests[request.request_id]

    def look_up(self, request: Any, computed: int) -> int:
        """Return how many tokens after the first `computed` can be loaded."""
        progress = self._progress(request)
        # A request that is back after a load lost it, and would find the same blocks again.
        if progress.loaded_in_run == request.num_preemptions or request.skip_reading_prefix_cache:
            return 0
        fresh = time.monotonic() - progress.answered_at < _ANSWER_SECONDS
        if not fresh or progress.hit.start != computed:
            progress.hold, tokens = self._find(request, computed)
            progress.hit, progress.answered_at = (
                range(computed, computed + tokens),
                time.monotonic(),
            )
        return len(progress.hit)

    def _find(self, request: Any, computed: int) -> tuple[Lookup | None, int]:
        step = self._step_tokens
        # The last token must be computed, for its logits.
        firsts = range(computed, self._whole_blocks(request, request.num_tokens - 1), step)
        shards = range(self._workers // self._ranks_per_shard)
        keys = [
            block_key(block_hash, table, shard)
            for first in firsts
            for table, tokens in enumerate(self._block_tokens)
            for end in range(first + tokens, first + step + 1, tokens)
            for block_hash in [self._hash(request, end)]
            for shard in shards
        ]
        if not keys or (hold := self._space.lookup(keys)) is None:
            return None, 0
        steps = hold.prefix // (len(keys) // len(firsts))
        if self._config.speculative_config is not None:
            # A draft model's KV in the last block depends on the token after it.
            steps = max(0, steps - 1)
        return hold, steps * step

    def admit(self, request: Any, tables: Sequence[Sequence[Any]], external_tokens: int) -> None:
        """Note that a request got its blocks, and plan the load that vLLM has agreed to."""
        progress = self._progress(request)
        if external_tokens == 0:
            progress.hold = None
            return
        tokens = range(progress.hit.start, progress.hit.start + external_tokens)
        self._loads[request.request_id] = self._runs(request, tables, tokens)
        progress.loaded_in_run, progress.saved_tokens = request.num_preemptions, tokens.stop
        progress.answered_at = -math.inf

    def _runs(self, request: Any, tables: Sequence[Sequence[Any]], tokens: range) -> list[Run]:
        runs = []
        for table, (blocks, size) in enumerate(zip(tables, self._block_tokens, strict=True)):
            # Blocks that have slid out of a window are null.
            kept = [
                at
                for at in range(tokens.start // size, tokens.stop // size)
                if not blocks[at].is_null
            ]
            if kept:
                hashes = [self._hash(request, (at + 1) * size) for at in kept]
                parent = self._hash(request, kept[0] * size) if kept[0] > 0 else None
                runs.append(Run(table, hashes, [blocks[at].block_id for at in kept], parent))
        return runs

    def jobs(self, scheduled: Mapping[str, int]) -> Jobs:
        """Return this step's jobs, given the tokens that it computes for each request."""
        loads, self._loads = self._loads, {}
        saves = {}
        if self._config.kv_transfer_config.is_kv_producer:
            for request_id, tokens in scheduled.items():
                if runs := self._next_to_save(self._requests[request_id], tokens):
                    saves[self._keep_blocks(runs)] = runs
        return Jobs(self._namespace, self._ranks_per_shard, loads, saves)

    def _next_to_save(self, progress: _Progress, scheduled: int) -> list[Run]:
        request = progress.request
        # After a failed load or a preemption, what is computed again is saved again.
        start = min(progress.saved_tokens, self._whole_blocks(request, request.num_computed_tokens))
        stop = self._whole_blocks(request, request.num_computed_tokens + scheduled)
        # A slow store must not keep more than half of vLLM's blocks from it.
        if start == stop or self._blocks_in_saves > self._kv_config.num_blocks // 2:
            progress.saved_tokens = start
            return []
        progress.saved_tokens = stop
        tables = self._manager.get_blocks(request.request_id).blocks
        return self._runs(request, tables, range(start, stop))

    def _keep_blocks(self, runs: list[Run]) -> int:
        pool, serial = self._manager.block_pool, next(self._serials)
        blocks = [pool.blocks[block] for run in runs for block in run.blocks]
        pool.touch(blocks)
        self._saves[serial] = _Save(blocks, self._workers)
        self._blocks_in_saves += len(blocks)
        return serial

    def saves_ended(self, done: SavesDone) -> None:
        """Give back the blocks of the saves that every worker has finished."""
        for serial, workers in done.workers.items():
            save = self._saves[serial]
            save.workers_left -= workers
            if save.workers_left == 0:
                del self._saves[serial]
                self._blocks_in_saves -= len(save.blocks)
                # vLLM evicts in this order, and a prompt's end is worth least.
                self._manager.block_pool.free_blocks(reversed(save.blocks))

    def loads_ended(self, request_ids: Iterable[str]) -> None:
        """Release their holds."""
        for request_id in self._requests.keys() & request_ids:
            self._requests[request_id].hold = None

    def forget(self, request_id: str) -> None:
        """Drop a finished request, and its hold."""
        self._requests.pop(request_id, None)

    @property
    def is_saving(self) -> bool:
        """Whether any save is unreported."""
        return bool(self._saves)

    def clear(self) -> bool:
        """Remove this model's blocks from the store, and say whether they are gone."""
        return not self.is_saving and self._space.clear()

    def close(self) -> None:
        """Disconnect."""
        self._cache.close()
