"""All that the connector needs of vLLM beyond its connector interface.

These parts change between releases without notice. Each is checked when the engine starts, so that
a version which lacks one is refused then, and does not fail on some later request.
"""

import copy
import dataclasses
import functools
import hashlib
import importlib
import inspect
import operator
import os
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal, NamedTuple, Protocol

import vllm

from kvmesh.errors import InvalidError

TESTED_VERSIONS = "0.32 and 0.35"

_KINDS: dict[str, Literal["full", "window", "state"]] = {
    "FullAttentionManager": "full",
    "SlidingWindowManager": "window",
    "ChunkedLocalAttentionManager": "window",
    "MambaManager": "state",
}
_PROCESSOR_FILES = ("processor_config.json", "video_preprocessor_config.json")


def _refusal(missing: str) -> InvalidError:
    return InvalidError(
        f"KvmeshConnector cannot run on vLLM {vllm.__version__}, which lacks {missing}; "
        f"it is tested with vLLM {TESTED_VERSIONS}, so install one of those or a newer kvmesh"
    )


def require(owner: Any, names: Iterable[str] | str) -> None:
    """Refuse to start unless `owner` has these dotted attributes. `a|b` needs only one."""
    fields = (
        {it.name for it in dataclasses.fields(owner)} if dataclasses.is_dataclass(owner) else ()
    )

    def has(name: str) -> bool:
        try:
            operator.attrgetter(name)(owner)
        except AttributeError:
            return name in fields
        return True

    for name in names.split() if isinstance(names, str) else names:
        if not any(map(has, name.split("|"))):
            raise _refusal(f"{getattr(owner, '__name__', type(owner).__name__)}.{name}")


def imported(module: str, name: str) -> Any:
    """Import from `vllm.{module}`, or refuse to start."""
    try:
        return getattr(importlib.import_module(f"vllm.{module}"), name)
    except (ImportError, AttributeError) as error:
        raise _refusal(f"vllm.{module}.{name}") from error


def _creator(kind: type) -> Any:
    """The object that is making the connector. vLLM passes neither its engine nor its worker."""
    frame = inspect.currentframe()
    while frame is not None:
        if isinstance(owner := frame.f_locals.get("self"), kind):
            return owner
        frame = frame.f_back
    raise _refusal(f"a {kind.__name__} that creates the connector")


def _intercept(owner: Any, name: str, handler: Callable[..., Any]) -> None:
    """Send one object's calls of a method to `handler`, with the original as first argument."""
    original = getattr(owner, name)
    setattr(owner, name, functools.wraps(original)(functools.partial(handler, original)))


class Adapter(Protocol):
    """What is used of a `LoRARequest`."""

    lora_int_id: int
    lora_name: str
    lora_path: str
    load_inplace: bool


class Request(Protocol):
    """What is used of a `Request`, outside this module."""

    request_id: str
    num_tokens: int
    num_prompt_tokens: int
    num_computed_tokens: int
    num_preemptions: int
    resumable: bool
    lora_request: Adapter | None
    mm_features: list[Any]
    kv_transfer_params: object


def may_load(request: Any) -> bool:
    """Whether a request can skip tokens. One that scores its prompt cannot."""
    skips = getattr(request, "skip_reading_external_kv", None)
    return not (request.skip_reading_prefix_cache if skips is None else skips)


def block_hashes(request: Any, known: list[bytes]) -> Sequence[bytes]:
    """A request's block hashes. vLLM's own include an adapter's name and path, so such a request
    is hashed again without them, and `known` keeps those hashes between calls."""
    if request.lora_request is not None:
        request = copy.copy(request)
        request.lora_request, request.block_hashes = None, known
        request.update_block_hashes()
    return request.block_hashes  # type: ignore[no-any-return]


def hash_from(request: Any, start: int, hash_tokens: int) -> str:
    """Hash a whole prompt, by going on from the block that ends after `start` tokens. As in
    `block_hashes`, its media and its salt count, and its adapter does not."""
    parent = block_hashes(request, [])[start // hash_tokens - 1] if start else None
    plain, stop = copy.copy(request), request.num_prompt_tokens
    plain.lora_request = None
    extra_keys = imported("v1.core.kv_cache_utils", "generate_block_hash_extra_keys")
    contents = parent, list(request.all_token_ids[start:stop]), extra_keys(plain, start, stop, 0)[0]
    return hashlib.sha256(repr(contents).encode()).hexdigest()


def step_contents(step: Any) -> tuple[dict[str, int], dict[str, list[tuple[int, int, int]]]]:
    """By request, the tokens that a step computes, and the recurrent states that it leaves for
    good: each with its table, its block and the number of tokens before it."""
    return step.num_scheduled_tokens, step.kv_connector_block_state.boundary_state_offloads


def hit_sources(tokens: dict[str, int]) -> dict[Any, int]:
    """Key counts by vLLM's `CacheHitSource`."""
    source = imported("v1.metrics.cache_hit_source", "CacheHitSource")
    return {source(name): count for name, count in tokens.items()}


def check_interface(base: type) -> None:
    """Refuse a vLLM that would silently never call a hook on which correctness rests."""
    require(base, "bind_kv_cache_manager on_new_request bind_connector_metadata")
    require(base, "get_transfer_results get_block_ids_with_load_errors has_pending_push_work")
    require(base, "build_connector_worker_meta update_connector_output")
    hit_sources(dict.fromkeys(("host", "p2p", "disk", "external_unspecified"), 0))


class Table(NamedTuple):
    """A block table. A `state` block holds the recurrent state after its last token."""

    kind: Literal["full", "window", "state"]
    block_tokens: int


class Observer(Protocol):
    """Hears of what an engine does between steps."""

    def after_worker_call(self, method: str) -> None:
        """The user has run something on the workers, which may have changed the weights."""

    def after_adapter_call(self, adapter_id: int) -> None:
        """The user has added or removed an adapter."""

    def before_reset(self) -> None:
        """The prefix cache is about to be emptied, which fails while any block is in use."""

    def after_reset(self, emptied: bool) -> None:
        """The user has tried to empty the prefix cache, as one does after changing weights."""

    def after_encoder_reset(self) -> None:
        """The cached outputs of the model's image, audio or video encoder are gone."""

    def after_resume(self) -> None:
        """A pause or a sleep has ended."""


class Engine:
    """The engine core, as the scheduler's half of the connector sees it."""

    def __init__(self, config: Any, kv_config: Any, manager: Any, channel: str) -> None:
        self._core = core = _creator(imported("v1.engine.core", "EngineCore"))
        self._scheduler = _creator(imported("v1.core.sched.interface", "SchedulerInterface"))
        self._manager, self._channel = manager, channel
        self._check(kv_config)
        sizes = imported("v1.core.kv_cache_utils", "resolve_kv_cache_block_sizes")
        self.step_tokens, self.hash_tokens = sizes(kv_config, config)
        self.total_blocks: int = kv_config.num_blocks
        self.tables = [_table(it) for it in manager.coordinator.single_type_managers]
        if not self.tables or len(kv_config.prefix_cacheable_group_ids) != len(self.tables):
            raise InvalidError("KvmeshConnector needs a model whose whole KV cache can be reused")
        # A draft model's KV depends on the next token, which only newer versions put in the hash.
        self.lookahead_tokens: int = getattr(config, "num_hash_lookahead_tokens", 0)
        has_draft = config.speculative_config is not None
        self.last_block_is_unsafe = has_draft and not self.lookahead_tokens
        self.has_events = bool(getattr(config.kv_events_config, "enable_kv_cache_events", False))
        outermost = core.vllm_config.kv_transfer_config.kv_connector
        self.has_one_connector: bool = outermost == config.kv_transfer_config.kv_connector
        # With both of its caches off, vLLM numbers a request's media and does not hash them.
        model, media = config.model_config, config.model_config.multimodal_config
        has_cache = config.cache_config.enable_prefix_caching
        self.hashes_media = bool(media is None or has_cache or media.mm_processor_cache_gb > 0)
        if model.pooler_config is not None and not model.is_prefix_caching_supported:
            raise InvalidError("this model's pooling needs every token, so remove KvmeshConnector")
        self._executor = core.model_executor

    def _check(self, kv_config: Any) -> None:
        require(self._core, "collective_rpc add_lora remove_lora reset_prefix_cache")
        require(self._core, "reset_encoder_cache resume_scheduler model_executor.collective_rpc")
        require(self._core, "model_executor.is_sleeping vllm_config")
        require(kv_config, "num_blocks prefix_cacheable_group_ids")
        require(self._manager, "coordinator.single_type_managers get_blocks")
        require(self._manager.block_pool, "blocks touch free_blocks")
        require(self._manager.block_pool.blocks[0], "block_id is_null")
        require(imported("v1.core.sched.interface", "SchedulerInterface"), "get_request_counts")
        output = functools.partial(imported, "v1.core.sched.output")
        require(output("SchedulerOutput"), "num_scheduled_tokens kv_connector_block_state")
        require(output("KVConnectorBlockState"), "boundary_state_offloads")
        reply = imported("v1.outputs", "KVConnectorOutput")
        require(reply, "finished_recving failed_recving kv_connector_worker_meta")
        require(imported("lora.request", "LoRARequest"), Adapter.__annotations__)
        request = imported("v1.request", "Request")("probe", [0], vllm.SamplingParams(), None)
        require(request, [*Request.__annotations__, "block_hashes", "update_block_hashes"])
        require(request, "skip_reading_external_kv|skip_reading_prefix_cache")
        require(request, "prompt_token_ids prompt_embeds all_token_ids _all_token_ids max_tokens")
        hash_from(request, 0, 1)

    @property
    def is_asleep(self) -> bool:
        """Whether any of the workers' GPU memory is unmapped."""
        return bool(self._executor.is_sleeping)

    @property
    def is_idle(self) -> bool:
        """Whether no request is running."""
        return bool(self._scheduler.get_request_counts()[0] == 0)

    def whole_blocks(self, tokens: float) -> int:
        """As many of the first `tokens` as fill blocks in every table."""
        return int(tokens - tokens % self.step_tokens)

    def needed_positions(self, table: int, tokens: range) -> range:
        """The blocks of `tokens` in a table that a request needs, to go on after them."""
        manager = self._manager.coordinator.single_type_managers[table]
        first = max(tokens.start, manager.get_num_skipped_tokens(tokens.stop))
        return range(first // manager.block_size, -(-tokens.stop // manager.block_size))

    def shorten(self, request: Any, tokens: int) -> bool:
        """Cut a new request's prompt to its first `tokens`, if they can stand alone."""
        media_ends = (it.mm_position.offset + it.mm_position.length for it in request.mm_features)
        if request.prompt_embeds is not None or max(media_ends, default=0) > tokens:
            return False
        # The list may be the caller's own.
        request.prompt_token_ids = type(ids := request.prompt_token_ids)(ids[:tokens])
        del request._all_token_ids[tokens:]
        del request.block_hashes[max(0, tokens - self.lookahead_tokens) // self.hash_tokens :]
        request.num_prompt_tokens, request.max_tokens = tokens, 1
        return True

    def call_workers(self, method: str, *arguments: object) -> list[Any]:
        """Call a method of every worker's half, after the steps that they have been sent."""
        return list(self._executor.collective_rpc(self._channel, args=(method, *arguments)))

    def block_ids(self, request_id: str, table: int, positions: range) -> list[int | None]:
        """A request's blocks. None stands for one that has slid out of the attention window."""
        blocks = self._manager.get_blocks(request_id).blocks[table]
        return [None if blocks[at].is_null else blocks[at].block_id for at in positions]

    def retain(self, block_ids: Sequence[int]) -> None:
        """Keep blocks from being reused."""
        pool = self._manager.block_pool
        pool.touch([pool.blocks[block] for block in block_ids])

    def release(self, block_ids: Sequence[int]) -> None:
        """Undo `retain`. vLLM will evict them from the last to the first."""
        pool = self._manager.block_pool
        pool.free_blocks([pool.blocks[block] for block in reversed(block_ids)])

    def observe_events(self, observer: Callable[[list[Any]], None]) -> Callable[[Any], None]:
        """Report vLLM's KV events once they are sent, and return how any thread can send more."""
        require(self._scheduler, "kv_event_publisher.publish")
        require(self._manager, "kv_cache_event_metadata block_pool.kv_event_queue")
        require(self._manager, "block_pool.emit_cached_block_events")
        publisher = self._scheduler.kv_event_publisher
        send: Callable[[Any], None] = publisher.publish

        def publish(call: Any, batch: Any) -> None:
            call(batch)
            observer(batch.events)

        _intercept(publisher, "publish", publish)
        return send

    def stored_event(self, request: Request, table: int, blocks: int) -> Any:
        """vLLM's own event for a request's first blocks. Any thread may ask, once it has ended."""
        pool = copy.copy(self._manager.block_pool)
        pool.kv_event_queue = []
        pool.emit_cached_block_events(request, blocks, self.tables[table].block_tokens, table)
        [event] = pool.kv_event_queue
        kind, window = self._manager.kv_cache_event_metadata[table]
        event.kv_cache_spec_kind, event.kv_cache_spec_sliding_window = kind, window
        return event

    def observe(self, observer: Observer) -> None:
        """Report the calls that vLLM does not pass on to connectors."""
        core = self._core

        def worker_call(call: Any, method: Any, *arguments: Any, **options: Any) -> Any:
            try:
                return call(method, *arguments, **options)
            finally:
                observer.after_worker_call(method if isinstance(method, str) else "")

        def adapter_call(call: Any, adapter: Any) -> Any:
            observer.after_adapter_call(getattr(adapter, "lora_int_id", adapter))
            return call(adapter)

        def reset(call: Any, reset_running_requests: bool = False, *rest: Any, **named: Any) -> Any:
            if reset_running_requests or self.is_idle:
                observer.before_reset()
            emptied = call(reset_running_requests, *rest, **named)
            observer.after_reset(emptied)
            return emptied

        def then(report: Callable[[], None]) -> Callable[[Any], None]:
            def handler(call: Any) -> None:
                call()
                report()

            return handler

        _intercept(core, "collective_rpc", worker_call)
        _intercept(core, "add_lora", adapter_call)
        _intercept(core, "remove_lora", adapter_call)
        _intercept(core, "reset_prefix_cache", reset)
        _intercept(core, "reset_encoder_cache", then(observer.after_encoder_reset))
        _intercept(core, "resume_scheduler", then(observer.after_resume))


def _table(manager: Any) -> Table:
    require(manager, "block_size get_num_skipped_tokens")
    if (kind := _KINDS.get(type(manager).__name__)) is None:
        raise InvalidError(
            f"KvmeshConnector cannot store the blocks of {type(manager).__name__}; for this model, "
            "use vLLM's MooncakeStoreConnector on kvmesh's drop-in"
        )
    if kind == "state":
        require(manager, "prefix_caching|mamba_cache_mode")
        mode = getattr(manager, "mamba_cache_mode", None)
        if not getattr(manager, "prefix_caching", mode == "align"):
            raise InvalidError(
                "KvmeshConnector needs vLLM to keep recurrent states: pass "
                "--enable-prefix-caching, and on vLLM 0.32 leave --mamba-cache-mode at align"
            )
    return Table(kind, manager.block_size)


def environment() -> dict[str, str]:
    """Those of vLLM's variables that are set."""
    known = imported("envs", "environment_variables")
    return {name: value for name, value in os.environ.items() if name in known}


def processor_settings(model_config: Any) -> dict[str, Any]:
    """The files that turn media into a model's input, and that vLLM's settings do not include."""
    read = imported("transformers_utils.repo_utils", "get_hf_file_to_dict")
    return {
        name: read(name, model_config.model, model_config.revision) for name in _PROCESSOR_FILES
    }


class CacheLayer(NamedTuple):
    """A layer's module and the modules beside it, its `KVCacheSpec`, and its cache with blocks as
    the first dimension."""

    name: str
    module: Any
    siblings: list[Any]
    backend: str
    spec: Any
    cache: Any


class Worker:
    """A worker, as its half of the connector sees it."""

    def __init__(self, config: Any, kv_config: Any) -> None:
        self._worker = worker = _creator(imported("v1.worker.worker_base", "WorkerBase"))
        self._config, self._kv_config = config, kv_config
        require(worker, "get_model get_draft_model model_runner")
        require(config, "compilation_config.static_forward_context")
        require(config.parallel_config, "rank world_size pipeline_parallel_size")
        require(kv_config, "num_blocks kv_cache_groups")
        for group in kv_config.kv_cache_groups:
            require(group, "layer_names kv_cache_specs|kv_cache_spec")
        self._group_blocks = imported("v1.kv_cache_interface", "group_kernel_blocks")
        self.platform: str = type(imported("platforms", "current_platform")).__name__
        parallel = config.parallel_config
        self.rank: int = parallel.rank % parallel.world_size
        self.ranks_per_stage: int = parallel.world_size // parallel.pipeline_parallel_size
        self._adapters = None
        if config.lora_config is not None:
            require(worker.model_runner, "lora_manager._load_adapter lora_manager.list_adapters")
            self._adapters = worker.model_runner.lora_manager

    def serve(self, channel: str, half: object) -> None:
        """Let `Engine.call_workers` reach the methods of `half`."""
        setattr(self._worker, channel, lambda method, *rest: getattr(half, method)(*rest))

    def models(self) -> dict[str, Any]:
        """The model, and any draft model."""
        models = {"model": self._worker.get_model(), "draft": self._worker.get_draft_model()}
        return {name: model for name, model in models.items() if model is not None}

    def tables(self, caches: dict[str, Any]) -> list[list[CacheLayer]]:
        """This worker's layers in each block table."""
        modules = self._config.compilation_config.static_forward_context
        parents = (parent for model in self.models().values() for parent in model.modules())
        parent_of = {child: parent for parent in parents for child in parent.children()}

        def layer(group: Any, name: str) -> CacheLayer:
            holder = getattr(group, "kv_cache_spec", group)
            spec = getattr(holder, "kv_cache_specs", {}).get(name, holder)
            cache = self._group_blocks(caches[name], self._kv_config.num_blocks)
            require(module := modules[name], "get_attn_backend")
            require(spec, "block_size num_heads")
            if getattr(spec, "non_causal", False) or "PrefixLM" in type(module).__name__:
                raise InvalidError(
                    "this model's KV depends on the tokens that follow, so remove KvmeshConnector"
                )
            # With LoRA switched on, a layer moves into a wrapper.
            beside = parent_of[module].children() if module in parent_of else ()
            siblings = [getattr(it, "base_layer", it) for it in beside]
            backend = module.get_attn_backend().get_name()
            return CacheLayer(name, module, siblings, backend, spec, cache)

        groups = self._kv_config.kv_cache_groups
        return [[layer(group, name) for name in sorted(group.layer_names)] for group in groups]

    def loaded_adapters(self) -> set[int]:
        """The ids of the adapters in this worker's memory."""
        return set() if self._adapters is None else set(self._adapters.list_adapters())

    def observe_adapters(self, loaded: Callable[[int, Any], None]) -> Callable[[Adapter], Any]:
        """Report each adapter that vLLM reads. The result reads one without installing it."""
        if self._adapters is None:
            return lambda _: None
        read: Callable[[Adapter], Any] = self._adapters._load_adapter

        def load(call: Any, request: Adapter) -> Any:
            loaded(request.lora_int_id, adapter := call(request))
            return adapter

        _intercept(self._adapters, "_load_adapter", load)
        return read
