"""The scheduler's half: which blocks to load and save. No running request waits for the network."""

import concurrent.futures
import math
import time
from collections import Counter, deque
from collections.abc import Iterable, Mapping
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from kvmesh._workers import Workers
from kvmesh.connectors import _announcer
from kvmesh.connectors._cache import Cache
from kvmesh.connectors._logs import log
from kvmesh.connectors.vllm import _internals
from kvmesh.connectors.vllm._events import Events
from kvmesh.connectors.vllm._handoff import Handoff, Handoffs
from kvmesh.connectors.vllm._internals import Engine, Request
from kvmesh.connectors.vllm._lookups import Finder, Hit, Names, Tail
from kvmesh.connectors.vllm._messages import Job, Layout, Report, Run, Step
from kvmesh.connectors.vllm._metrics import Recorder
from kvmesh.connectors.vllm._versions import Version, Versions
from kvmesh.errors import InvalidError

_LOOKUP_THREADS = 4
_HANDOFF_THREADS = 32
_RENEWALS_PER_HOLD = 4
_MIN_RENEWAL_SECONDS = 0.25
# vLLM asks about a waiting request at every step, and each lookup counts as a use.
_ANSWER_SECONDS = 1.0
# How long a request that needs a block waits for saves, before vLLM preempts another.
_SAVE_GRACE_SECONDS = 0.1
# How long an engine that has nothing to run waits for a lookup, in each step.
_IDLE_SECONDS = 0.002


class _Search(NamedTuple):
    answer: Future[Hit]
    version: Version
    deadline: float


@dataclass
class _Progress:
    request: Request
    may_load: bool
    save_limit: float
    hashes: list[bytes] = field(default_factory=list)
    search: _Search | None = None
    hit: Hit | None = None
    version: Version | None = None
    """That of `hit`, and once the request runs, that of its blocks. None if they are in doubt."""
    local_tokens: int | None = None
    """What vLLM's own cache had, when it last asked."""
    loaded: range = range(0)
    sources: Counter[str] = field(default_factory=Counter)
    # A preemption starts a request over, so these hold its number of preemptions at the time.
    loaded_in_run: int | None = None
    started_in_run: int | None = None
    saved_tokens: int = 0
    deferred_blocks: int = 0


class _Saving(NamedTuple):
    serial: int
    blocks: list[int]
    since: float


class Planner:
    """Keeps loads' objects held, and saves' blocks referenced, until the workers report."""

    def __init__(self, cache: Cache, engine: Engine, config: Any, recorder: Recorder) -> None:
        self._cache, self._engine, self._recorder = cache, engine, recorder
        self._saves_blocks: bool = config.kv_transfer_config.is_kv_producer
        parallel = config.parallel_config
        # Only with plain attention are the blocks before a failed one of any use by themselves.
        is_plain = [table.kind for table in engine.tables] == ["full"]
        layouts: list[Layout] = engine.call_workers("layout", is_plain)
        if len(layouts) != parallel.world_size:
            raise InvalidError(
                "KvmeshConnector needs one scheduler for all ranks; "
                "choose a --distributed-executor-backend other than external_launcher"
            )
        self._ranks: int = parallel.world_size // parallel.pipeline_parallel_size
        parts = list(dict.fromkeys(part for layout in layouts for part in layout.parts))
        heads = getattr(config.model_config.hf_text_config, "num_attention_heads", 1)
        self._finder = Finder(engine, parts, self._ranks, heads, cache.host)
        self._versions = Versions(cache, engine, config, layouts)
        self._searchers = Workers("kvmesh-lookup", _LOOKUP_THREADS)
        settings = config.kv_transfer_config.kv_connector_extra_config or {}
        self._contract = Handoffs(cache, engine, self._finder, settings)
        announces = _announcer.is_wanted(settings) and engine.has_events
        self._events = Events(cache, engine, self._versions) if announces else None
        self._waiters = Workers("kvmesh-handoff", _HANDOFF_THREADS)
        self._handoffs: dict[str, Handoff] = {}
        """By request: on a prefiller until it ends, and on a decoder until it first runs."""
        self._saves_failed: dict[int, bool] = {}
        self._requests: dict[str, _Progress] = {}
        self._loads: dict[str, Job] = {}
        self._saving: deque[_Saving] = deque()
        self._saved_through = dict.fromkeys(range(len(layouts)), 0)
        self._serial = self._blocks_in_saves = 0
        self._is_awaited = self._has_warned = False
        self.after_worker_call = self._versions.after_worker_call
        self.after_adapter_call = self._versions.check_adapter_again
        self.after_reset = self._versions.after_reset
        self.after_encoder_reset = self._versions.after_encoder_reset
        self.after_resume = self._versions.after_resume

    def _names(self, progress: _Progress, version: Version) -> Names:
        hashes = _internals.block_hashes(progress.request, progress.hashes)
        return Names(version.prefix, hashes, self._engine.hash_tokens)

    def add(self, request: Request) -> None:
        """Start a new request's lookup, so that the answer may be there when vLLM asks."""
        # A streaming request may later drop tokens whose hashes it keeps.
        limit = request.num_prompt_tokens if request.resumable else math.inf
        progress = _Progress(request, _internals.may_load(request), limit)
        if request.mm_features and not self._engine.hashes_media:
            progress.may_load, progress.save_limit = False, 0
        self._requests[request.request_id] = progress
        if progress.may_load and (handoff := self._contract.begin(request, self._saves_blocks)):
            self._handoffs[request.request_id] = handoff
        if (adapter := request.lora_request) is not None and adapter.load_inplace:
            self._versions.check_adapter_again(adapter.lora_int_id)
        if progress.may_load and (version := self._versions.known(adapter)):
            self._start_search(progress, version, 0)

    def _incoming(self, request: Request) -> Handoff | None:
        handoff = self._handoffs.get(request.request_id)
        return handoff if handoff and handoff.is_incoming else None

    def _wanted(self, progress: _Progress, version: Version, first: int) -> tuple[Names, range]:
        """A request's names, copied for another thread, and its tokens in whole blocks."""
        names = self._names(progress, version)
        # The last token must be computed, for its logits.
        stop = self._engine.whole_blocks(min(progress.request.num_tokens - 1, names.tokens))
        return names._replace(hashes=list(names.hashes)), range(first, stop)

    def _start_search(self, progress: _Progress, version: Version, first: int) -> None:
        names, tokens = self._wanted(progress, version, first)
        handoff = self._incoming(progress.request)
        if not (tokens or handoff) or not self._cache.is_up:
            progress.hit, progress.version = Hit(first, first, first), version
            return
        tail, now = handoff.tail if handoff else None, time.monotonic()
        search = partial(self._search, version.namespace, names, tokens, tail)
        if handoff and progress.hit is None and self._contract.is_expected(handoff, version):

            def wait_and_search() -> Hit:
                with self._recorder.timing("handoff_wait"):
                    self._contract.wait(handoff, version)
                return search()

            answer = self._waiters.submit(wait_and_search)
            starts_by = max(now, handoff.since + self._contract.timeout_seconds)
        else:
            answer, starts_by = self._searchers.submit(search), now
        progress.search = _Search(answer, version, starts_by + self._cache.lookup_seconds)

    def _search(self, namespace: str, names: Names, tokens: range, tail: Tail | None) -> Hit:
        with self._recorder.timing("lookup"):
            try:
                hit = self._finder.find(self._cache.space(namespace), names, tokens, tail)
            except Exception:
                log.exception("a kvmesh lookup failed")
                hit = Hit(tokens.start, tokens.start, tokens.start, failed=True)
        self._recorder.count("failures", "lookup", hit.failed)
        return hit

    def look_up(self, request: Request, computed: int) -> int | None:
        """Return how many tokens after the first `computed` can be loaded, or None for not yet."""
        progress = self._requests[request.request_id]
        is_first_question, progress.local_tokens = progress.local_tokens is None, computed
        progress.loaded = range(0)
        # A request that is back after a load lost it, and would find the same blocks again.
        if progress.loaded_in_run == request.num_preemptions or not progress.may_load:
            return 0
        stop = self._engine.whole_blocks(request.num_tokens - 1)
        if handoff := self._incoming(request):
            stop = handoff.tail.tokens.stop
        if computed >= stop or (version := self._versions.current(request.lora_request)) is None:
            return 0
        if progress.search and not (progress.hit or self._is_awaited) and self._engine.is_idle:
            # An empty step takes longer than most lookups do, and keeps the GIL from them.
            concurrent.futures.wait([progress.search.answer], _IDLE_SECONDS)
        if (search := progress.search) is not None and search.answer.done():
            progress.search, progress.version = None, search.version
            progress.hit = search.answer.result()
        hit = progress.hit
        is_old = hit is None or time.monotonic() - hit.found_at > _ANSWER_SECONDS
        fits = hit and progress.version is version and hit.start <= computed <= hit.reach
        # An old answer serves while it is renewed, or other requests would overtake this one.
        if not fits or (is_old and is_first_question):
            progress.hit = None
        if progress.search is None and (progress.hit is None or is_old):
            self._start_search(progress, version, computed)
        if progress.hit is not None:
            return max(0, progress.hit.stop - computed)
        if progress.search is None or time.monotonic() > progress.search.deadline:
            return 0
        self._is_awaited = True
        return None

    def admit(self, request: Request, external_tokens: int) -> None:
        """Note that a request got its blocks, and plan the load that vLLM has agreed to."""
        progress = self._requests[request.request_id]
        hit, version, progress.search = progress.hit, progress.version, None
        if external_tokens == 0 or hit is None or version is None:
            progress.hit = None
            return
        first = progress.local_tokens or 0
        tokens = progress.loaded = range(first, first + external_tokens)
        progress.loaded_in_run = request.num_preemptions
        names, runs = self._names(progress, version), []
        stop = tokens.stop if hit.tail is None else hit.tail.tokens.start
        for stored, ranks in hit.segments:
            wanted = range(max(tokens.start, stored.start), min(stop, stored.stop))
            runs += self._runs(request, names, wanted, ranks, states=False)
        if hit.tail is None:
            last_block = range(stop - self._engine.step_tokens, stop)
            runs += self._runs(request, names, last_block, hit.state_ranks, states=True)
        else:
            runs += self._tail_runs(request, names, hit.tail, first)
        if (handoff := self._handoffs.get(request.request_id)) and not handoff.is_incoming:
            hit.detach()
        self._versions.use(request.lora_request, version)
        job = self._loads[request.request_id] = version.job(runs)
        if request.lora_request is not None and request.lora_request.load_inplace:
            # The workers will replace their copy before they run this request.
            job.adapter_id = None
        progress.sources = hit.tokens_by_source(tokens)
        for source, count in progress.sources.items():
            self._recorder.count("hit_tokens", source, count)

    def sources(self, request: Request) -> Counter[str]:
        """Where the tokens of a request's load come from."""
        return self._requests[request.request_id].sources

    def _runs(
        self, request: Request, names: Names, tokens: range, ranks: int, *, states: bool
    ) -> list[Run]:
        runs = []
        for table, (kind, size) in enumerate(self._engine.tables):
            if (kind == "state") != states:
                continue
            positions = range(tokens.start // size, tokens.stop // size)
            blocks = self._engine.block_ids(request.request_id, table, positions)
            kept = {at: it for at, it in zip(positions, blocks, strict=True) if it is not None}
            if kept:
                parent = names.at(min(kept) * size) if min(kept) > 0 else None
                block_names = [names.at((at + 1) * size) for at in kept]
                runs.append(Run(table, ranks, block_names, list(kept.values()), parent))
        return runs

    def _tail_runs(self, request: Request, names: Names, tail: Tail, first: int = 0) -> list[Run]:
        runs, tokens = [], range(max(first, tail.tokens.start), tail.tokens.stop)
        parent = names.at(tail.tokens.start) if tail.tokens.start else None
        for table in range(len(self._engine.tables)):
            positions = self._engine.needed_positions(table, tokens)
            blocks = self._engine.block_ids(request.request_id, table, positions)
            named = zip(tail.names(names.prefix, positions), blocks, strict=True)
            if kept := {name: block for name, block in named if block is not None}:
                runs.append(Run(table, tail.ranks, list(kept), list(kept.values()), parent))
        return runs

    def _follow_handoffs(self, scheduled: Mapping[str, int]) -> None:
        """End those whose decoder starts, and renew the holds of the others when that is due."""
        for request_id in self._handoffs.keys() & scheduled.keys():
            request = self._requests[request_id].request
            if handoff := self._incoming(request):
                self._handoffs.pop(request_id).ended.set()
                is_complete = request.num_computed_tokens >= handoff.tail.tokens.stop
                self._recorder.count("handoffs", "complete" if is_complete else "recomputed", 1)
        now = time.monotonic()
        seconds = max(self._cache.hold_seconds / _RENEWALS_PER_HOLD, _MIN_RENEWAL_SECONDS)
        for request_id, handoff in self._handoffs.items():
            if now - handoff.held_at < seconds:
                continue
            handoff.held_at, progress = now, self._requests[request_id]
            if version := self._versions.known(progress.request.lora_request):
                names, tokens = self._wanted(progress, version, 0)
                self._searchers.submit(partial(self._renew, version, names, tokens, handoff.tail))

    def _renew(self, version: Version, names: Names, tokens: range, tail: Tail) -> None:
        self._finder.find(self._cache.space(version.namespace), names, tokens, tail).detach()

    def step(
        self, scheduled: Mapping[str, int], states: Mapping[str, list[tuple[int, int, int]]]
    ) -> Step:
        """Return a step's jobs, given the tokens that it computes and the states that it leaves."""
        loads, self._loads = self._loads, {}
        saves = []
        if scheduled:
            self._versions.before_step()
        if self._handoffs:
            self._follow_handoffs(scheduled)
        self._is_awaited = False
        for request_id, tokens in scheduled.items() if self._saves_blocks else ():
            if job := self._next_save(self._requests[request_id], tokens, states.get(request_id)):
                saves.append(job)
        if saves:
            self._serial += 1
            blocks = [block for job in saves for block in job.blocks]
            self._engine.retain(blocks)
            self._saving.append(_Saving(self._serial, blocks, time.monotonic()))
        return Step(loads, saves, self._serial, is_idle=not scheduled)

    def _start_run(self, progress: _Progress) -> None:
        """Decide whether the blocks that a request now computes are fit for the pool."""
        request, loaded = progress.request, progress.loaded
        progress.started_in_run = request.num_preemptions
        version = progress.version if loaded else self._versions.current(request.lora_request)
        is_own = version is not None and self._versions.use(request.lora_request, version)
        reuses_local = request.num_computed_tokens not in (0, loaded.stop) or loaded.start > 0
        is_fit = is_own or not reuses_local
        if request.mm_features and not self._versions.use_encoder():
            is_fit = False
        progress.version = version if is_fit else None
        kept = min(loaded.stop, request.num_computed_tokens)
        progress.saved_tokens = self._engine.whole_blocks(kept)
        if version is not None and progress.version is None and not self._has_warned:
            self._has_warned = True
            log.warning(
                "vLLM's own caches have results of earlier weights, so kvmesh saves nothing that "
                "builds on them; call reset_prefix_cache and reset_encoder_cache after a change"
            )

    def _next_save(
        self, progress: _Progress, scheduled: int, states: list[tuple[int, int, int]] | None
    ) -> Job | None:
        request = progress.request
        if progress.started_in_run != request.num_preemptions:
            self._start_run(progress)
        start, version = progress.saved_tokens, progress.version
        computed = request.num_computed_tokens + scheduled
        stop = self._engine.whole_blocks(min(computed, progress.save_limit))
        handoff = self._handoffs.get(request.request_id)
        # In any later step, a window or a recurrent state would have moved on.
        ends_prefill = (
            handoff and request.num_computed_tokens <= handoff.tail.tokens.stop <= computed
        )
        has_tail = handoff and ends_prefill and handoff.name is None
        if stop <= start and not states and not has_tail:
            return None
        if version is None or not version.is_current:
            progress.saved_tokens = stop
            self._recorder.count("dropped_blocks", "changed", self._blocks(stop - start))
            return None
        # A slow store must not keep more than half of vLLM's blocks from it. But a prefill
        # that is not saved is wasted, so there a store that works sets the pace.
        is_backlog = self._blocks_in_saves > self._engine.total_blocks // 2
        if is_backlog and not (handoff and self._saves_work):
            progress.deferred_blocks = self._blocks(stop - start)
            self._recorder.count("dropped_blocks", "backlog", len(states or ()))
            return None
        names = self._names(progress, version)
        stop = self._engine.whole_blocks(min(stop, names.tokens))
        runs = self._runs(request, names, range(start, stop), self._ranks, states=False)
        runs += [
            Run(table, self._ranks, [names.at(tokens)], [block])
            for table, block, tokens in states or ()
            if tokens % self._engine.step_tokens == 0 and tokens <= stop
            if tokens != progress.loaded.stop
        ]
        if handoff and has_tail:
            runs += self._tail_runs(request, names, handoff.tail)
            handoff.note_saving(version)
        progress.saved_tokens, progress.deferred_blocks = max(start, stop), 0
        job = version.job(runs)
        job.is_handoff = handoff is not None
        self._blocks_in_saves += len(job.blocks)
        return job if runs else None

    def _blocks(self, tokens: int) -> int:
        return sum(max(0, tokens) // size for kind, size in self._engine.tables if kind != "state")

    def take_report(self, report: Report) -> None:
        """Give back the blocks of the saves that every worker has finished."""
        self._versions.adapters_changed(report.adapters)
        self._saves_failed |= report.saves_failed
        for rank, serial in report.saved_through.items():
            self._saved_through[rank] = max(serial, self._saved_through[rank])
        while self._saving and self._saving[0].serial <= min(self._saved_through.values()):
            blocks = self._saving.popleft().blocks
            self._blocks_in_saves -= len(blocks)
            self._engine.release(blocks)

    def before_reset(self) -> None:
        """End the saves under way, as their blocks would make a reset, pause or sleep fail."""
        if self._saving:
            for report in self._engine.call_workers("finish_saves"):
                self.take_report(report)

    def loads_ended(self, request_ids: Iterable[str]) -> None:
        """Release their holds."""
        for request_id in self._requests.keys() & request_ids:
            self._requests[request_id].hit = None

    def finish(self, request_id: str) -> dict[str, Any] | None:
        """Drop a finished request and its holds. Return what its decoder needs, if it has one."""
        if (progress := self._requests.pop(request_id, None)) is not None:
            self._recorder.count("dropped_blocks", "backlog", progress.deferred_blocks)
            if self._events is not None:
                self._events.describe(progress.request)
        if (handoff := self._handoffs.pop(request_id, None)) is None:
            return None
        handoff.ended.set()
        return None if handoff.is_incoming else handoff.answer(self._saves_work)

    @property
    def _saves_work(self) -> bool:
        """Whether the next save is likely to land, going by the last."""
        return self._cache.is_up and not any(self._saves_failed.values())

    @property
    def is_saving(self) -> bool:
        """Whether any save is unreported."""
        return bool(self._saving)

    @property
    def frees_blocks_soon(self) -> bool:
        """Whether a save is under way that is not late."""
        return self.is_saving and time.monotonic() - self._saving[0].since < _SAVE_GRACE_SECONDS

    def close(self) -> None:
        """Disconnect."""
        self._cache.close()
