"""Follows the weights and adapters of the SGLang scheduler that we run in.

SGLang tells a connector neither, nor when they change. So this module, and no other, reaches into
the scheduler. It checks at start-up that all it needs is there.
"""

import inspect
import operator
import weakref
from collections.abc import Callable, Iterator
from functools import partial
from types import FrameType
from typing import Any, Protocol

import sglang
import torch
from sglang.srt.disaggregation.kv_events import AllBlocksCleared, is_kv_publisher_rank
from sglang.srt.runtime_context import get_parallel, is_control_broadcast_local

from kvmesh.connectors import _weights
from kvmesh.connectors._logs import log
from kvmesh.errors import InvalidError

UNKNOWN_WEIGHTS = "unknown"
"""Stands for the first weights if they have no digest. Only an operator can name them then."""

_SCHEDULER_NEEDS = (
    "server_args",
    "model_config.hf_config",
    "draft_worker",
    "tp_worker.weight_update_runners",
    "tp_worker.model_runner.kv_cache_dtype",
    "init_request_dispatcher",
    "_maybe_namespace_elastic_radix_cache",
)
_STARTED_SCHEDULER_NEEDS = (
    "forward_ct",
    "tree_cache.reset",
    "weight_updater._session",
    "weight_updater.offload_tags",
    "_request_dispatcher._mapping",
    "_request_dispatcher._mro_cache",
)
_EVENTS_NEED = (
    "kv_events_publisher.kv_event_publisher.publish",
    "tree_cache.insert",
    "tree_cache.tree_core.storage_event_metadata",
    "tree_cache.tree_core.get_parent_node_id",
    "tree_cache.tree_core.get_last_hash_value",
    "tree_cache.tree_core.is_root",
)
# Any other request that the weight updater handles may change the weights.
_LEAVE_WEIGHTS_ALONE = (
    "get_weights_by_name",
    "init_weights_update_group",
    "destroy_weights_update_group",
)
# With these, some weights lie outside the model's tensors.
_OUTSIDE_WEIGHTS = (
    "kt_weight_path",
    "enable_paged_experts",
    "ple_offload_embedding",
    "engram_config",
)


def _callers(module: str) -> Iterator[FrameType]:
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_globals.get("__name__") == f"sglang.srt.{module}":
            yield frame
        frame = frame.f_back


def is_switching_roles() -> bool:
    """Whether the caller is a server that changes between prefill and decode."""
    return any(_callers("disaggregation.role_switch"))


def parent_of_offloaded_node() -> str | None:
    """The page before those that the linker is being asked to save, which it is not told."""
    frame = next(_callers("mem_cache.unified_cache.unified_cache_linker"), None)
    if frame is None or not {"cache", "node_id"} <= (names := frame.f_locals).keys():
        return None
    return next(reversed(names["cache"].get_prefix_hash_values(names["node_id"])), None)


def _require(scheduler: Any, names: tuple[str, ...]) -> None:
    for name in names:
        try:
            operator.attrgetter(name)(scheduler)
        except AttributeError:
            raise InvalidError(
                f"the scheduler of SGLang {sglang.__version__} has no {name}, without which "
                "kvmesh cannot tell whose KV it has; use SGLang 1.0.1"
            ) from None


def _after(owner: Any, method: str, hook: Callable[..., None]) -> None:
    original = getattr(owner, method)

    def hooked(*args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        hook(*args, **kwargs)
        return result

    setattr(owner, method, hooked)


def _gather(group: Any, own: list[Any]) -> list[Any]:
    if group.world_size == 1:
        return own
    ranks: list[Any] = [None] * group.world_size
    torch.distributed.all_gather_object(ranks, own, group=group.cpu_group)
    return [it for rank in ranks for it in rank]


class TreeObserver(Protocol):
    """Hears of what routers should know."""

    def after_insert(self, tree: Any, node: Any) -> None:
        """A request's pages have entered the tree, and end at this node."""

    def after_clear(self) -> None:
        """SGLang has published that all its pages are gone."""


class Engine:
    """One scheduler. It outlives connectors, which SGLang can detach and attach again."""

    def __init__(self, scheduler: Any) -> None:
        # These take long to import, and the storage layer runs without them.
        from kvmesh.connectors.sglang._settings import settings

        _require(scheduler, _SCHEDULER_NEEDS)
        self._scheduler = scheduler
        self._started = hasattr(scheduler, "_request_dispatcher")
        self.family: str = scheduler.model_config.hf_config.model_type
        self.kv_dtype = str(scheduler.tp_worker.model_runner.kv_cache_dtype)
        self.settings = settings(scheduler.server_args, scheduler.model_config)
        if outside := [it for it in _OUTSIDE_WEIGHTS if getattr(scheduler.server_args, it, None)]:
            log.warning(
                "kvmesh knows the weights of %s only by the model's path; set `identity`, and "
                "change it whenever they change",
                outside[0],
            )
            self.settings["model_path"] = scheduler.model_config.model_path
        self.first_weights = self._digest() or UNKNOWN_WEIGHTS
        self.weights: str | None = self.first_weights
        """The digest of the weights that computed all the KV in SGLang's cache. None while that
        may have KV of other weights, or while we cannot know."""
        self._before_update = self.first_weights
        self._updated: str | None = self.first_weights
        self._steps_before_update: int | None = None
        self._steps_before_flush: int | None = None
        self._adapters: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()
        self.has_events: bool = is_kv_publisher_rank(scheduler.server_args.kv_events_config)
        self.observer: TreeObserver | None = None
        self.publish: Callable[[Any], None]
        """Sends a batch of KV events, from any thread, once the scheduler has started."""
        _after(scheduler, "_maybe_namespace_elastic_radix_cache", self._name_adapter)
        if self._started:
            self._follow_updates()
        else:
            _after(scheduler, "init_request_dispatcher", self._follow_updates)

    @staticmethod
    def current() -> "Engine | None":
        """The scheduler that is making a connector, unless its storage layer runs alone."""
        frames = (it.f_locals for it in _callers("managers.scheduler"))
        if (scheduler := next((it["self"] for it in frames if "self" in it), None)) is None:
            return None
        if not hasattr(scheduler, "_kvmesh_engine"):
            scheduler._kvmesh_engine = Engine(scheduler)
        engine: Engine = scheduler._kvmesh_engine
        return engine

    def _digest(self) -> str | None:
        """Hash the weights of all ranks, as each rank's KV depends on them all."""
        from kvmesh.connectors.sglang._weights import model_shards

        scheduler, parallel = self._scheduler, get_parallel()
        if self._started and (parallel.pp_size > 1 or is_control_broadcast_local()):
            # These ranks take a request one after another, so waiting for them would deadlock.
            log.warning(
                "kvmesh has no digest of the weights: these ranks can make one only at start"
            )
            return None
        workers = filter(None, (scheduler.tp_worker, scheduler.draft_worker))
        runners = enumerate(it for worker in workers for it in worker.weight_update_runners())
        shards = (it for at, (_, runner) in runners for it in model_shards(str(at), runner.model))
        try:
            own = _weights.checksums(shards)
        except RuntimeError:
            log.exception("kvmesh has no digest of the weights, as it cannot read them")
            own = None
        ranks = _gather(parallel.pp_group, _gather(parallel.tp_group, [own]))
        return None if None in ranks else _weights.digest(ranks)

    def _follow_updates(self) -> None:
        scheduler, self._started = self._scheduler, True
        _require(scheduler, _STARTED_SCHEDULER_NEEDS)
        _after(scheduler.tree_cache, "reset", self._flushed)
        dispatcher = scheduler._request_dispatcher
        dispatcher._mro_cache.clear()
        for kind, handler in dispatcher._mapping.items():
            is_updater = getattr(handler, "__self__", None) is scheduler.weight_updater
            if is_updater and handler.__name__ not in _LEAVE_WEIGHTS_ALONE:
                dispatcher._mapping[kind] = partial(self._update, handler)
        if self.has_events:
            self._follow_tree()

    def _follow_tree(self) -> None:
        _require(self._scheduler, _EVENTS_NEED)
        cache = self._scheduler.tree_cache
        publisher = self._scheduler.kv_events_publisher.kv_event_publisher
        insert, self.publish = cache.insert, publisher.publish

        def observed_insert(*args: Any, **kwargs: Any) -> Any:
            result = insert(*args, **kwargs)
            if self.observer is not None and result.last_device_node is not None:
                self.observer.after_insert(cache.tree_core, result.last_device_node)
            return result

        def published(batch: Any) -> None:
            if self.observer and any(isinstance(it, AllBlocksCleared) for it in batch.events):
                self.observer.after_clear()

        cache.insert = observed_insert
        _after(publisher, "publish", published)

    def _update(self, handler: Callable[[Any], Any], request: Any) -> Any:
        scheduler, updater = self._scheduler, self._scheduler.weight_updater
        if self.weights is not None:
            self._before_update, self._steps_before_update = self.weights, scheduler.forward_ct
            self._steps_before_flush = None
        self.weights = self._updated = None
        reply = handler(request)
        if updater._session is not None or "weights" in updater.offload_tags:
            return reply
        self._updated = self._digest()
        unchanged = self._updated == self._before_update
        # Nothing is loaded meanwhile, so only a forward pass can have added KV.
        if scheduler.forward_ct == self._steps_before_flush or (
            unchanged and scheduler.forward_ct == self._steps_before_update
        ):
            self.weights = self._updated
        if self.weights is None:
            until = "/flush_cache drops the KV of other weights" if self._updated else "a restart"
            log.warning("kvmesh is off until %s", until)
        return reply

    def _flushed(self) -> None:
        self._steps_before_flush = self._scheduler.forward_ct
        self.weights = self._updated

    def _name_adapter(self, request: Any) -> None:
        """Put the digest of a request's LoRA adapter into the hashes of its pages. SGLang's own id
        is random, or made of the adapter's name and path."""
        if request.lora_id is None:
            return
        from kvmesh.connectors.sglang._weights import adapter_digest

        # An adapter that is gone fails the request later.
        adapter = self._scheduler.tp_worker.model_runner.lora_manager.loras.get(request.lora_id)
        if adapter is not None:
            if adapter not in self._adapters:
                self._adapters[adapter] = adapter_digest(adapter).ljust(len(request.lora_id), "0")
            request.extra_key = request.extra_key.replace(request.lora_id, self._adapters[adapter])
