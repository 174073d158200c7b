"""Which weights an engine computes with, and so whose blocks it may load and save."""

import math
import time
import uuid
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import vllm

from kvmesh.connectors import _identity, _weights
from kvmesh.connectors._cache import Cache
from kvmesh.connectors._logs import log
from kvmesh.connectors.vllm import _settings
from kvmesh.connectors.vllm._internals import Adapter, Engine
from kvmesh.connectors.vllm._messages import Job, Layout, Run, Weights

_CALLS_THAT_KEEP_WEIGHTS = {
    "has_incomplete_weight_update",
    "compute_weight_checksums",
    "init_weight_transfer_engine",
    "shutdown_weight_transfer_engine",
    "synchronize_device",
    "get_model_inspection",
    "release_late_interaction_query_cache",
}
_CALLS_THAT_MOVE_WEIGHTS = {
    "sleep",
    "wake_up",
    "discard",
    "checkpoint_prepare",
    "checkpoint_restore",
}
# After these, weights may be half written or unmapped until the engine next runs its model.
_CALLS_THAT_SUSPEND_WEIGHTS = {
    *_CALLS_THAT_MOVE_WEIGHTS,
    "start_weight_update",
    "start_draft_weight_update",
    "update_weights",
}
# How long the digest of an adapter that is not loaded stands for its files.
_UNLOADED_ADAPTER_SECONDS = 1.0


@dataclass(eq=False)
class Version:
    """The model's weights, perhaps with an adapter's. Once they change, it is never current."""

    namespace: str
    adapter_id: int | None = None
    adapter_digests: Sequence[str] = ()
    prefix: str = ""
    """What the names of its blocks start with."""
    is_current: bool = True
    check_at: float = math.inf

    def job(self, runs: list[Run]) -> Job:
        """A job on this version's blocks."""
        return Job(self.namespace, runs, self.adapter_id, self.adapter_digests)


def _local_name(adapter: Adapter | None) -> Hashable:
    """What vLLM's own prefix cache knows of the weights behind a block."""
    return None if adapter is None else (adapter.lora_name, adapter.lora_path)


class Versions:
    """Follows the weights by hashing them again whenever they may have changed."""

    def __init__(self, cache: Cache, engine: Engine, config: Any, layouts: list[Layout]) -> None:
        self._cache, self._engine, self._config = cache, engine, config
        self._layout = _settings.layout_facts(config)
        self._layout |= {"vllm": vllm.__version__, "hash_tokens": engine.hash_tokens}
        self._facts = dict(layouts[0].settings)
        for rank, layout in enumerate(layouts):
            self._layout |= layout.facts
            self._facts[f"rank{rank}"] = _identity.differences(layouts[0].settings, layout.settings)
        self._first_digest: str | None = None
        self._digest: str | None = None
        self._is_stale = self._may_have_written = False
        self._encoder_cache: Literal["empty", "current", "outdated"] = "empty"
        self._calls_since_step: set[str] = set()
        self._adapters: dict[int, tuple[Hashable, Version]] = {}
        # For each local name, the version that vLLM's prefix cache has, or None for several.
        self._in_prefix_cache: dict[Hashable, tuple[str, str] | None] = {}
        self._base = Version("")
        self._refresh()

    @property
    def namespace(self) -> str:
        """That of the weights as they were last hashed."""
        return self._base.namespace

    def _refresh(self) -> None:
        started, may_have_written = time.monotonic(), self._may_have_written
        self._is_stale = self._may_have_written = False
        ranks: list[Weights] = self._engine.call_workers("weights")
        digest = _weights.digest([rank.checksums for rank in ranks])
        hidden = _settings.weights_out_of_reach(self._config)
        hidden += [name for rank in ranks for name in rank.hidden]
        log.debug("kvmesh hashed the weights in %.3f s", time.monotonic() - started)
        if digest == self._digest and not (hidden and may_have_written):
            return
        self._digest, is_first = digest, self._first_digest is None
        self._first_digest = self._first_digest or digest
        facts: dict[str, Any] = {"layout": self._layout, **self._facts}
        is_named = (
            self._cache.identity and digest == self._first_digest and (is_first or not hidden)
        )
        if not is_named:
            facts["weights"] = digest
        if hidden and not is_named:
            facts["private"] = uuid.uuid4().hex
            log.warning(
                "kvmesh cannot read all weights (%s), so this engine shares no blocks with others; "
                "to share, start every engine with the same `identity` setting",
                hidden[0],
            )
        family = self._config.model_config.hf_config.model_type
        self._replace_base(Version(self._cache.namespace("vllm", family, **facts)))
        log.info("kvmesh identified the model in %.2f s", time.monotonic() - started)

    def _replace_base(self, version: Version) -> None:
        if self._base.namespace:
            changes = self._cache.differences(self._base.namespace, version.namespace)
            log.info("kvmesh moved to another namespace, as this changed: %s", ", ".join(changes))
        for old in (self._base, *(old for _, old in self._adapters.values())):
            old.is_current = False
        self._base, self._adapters = version, {}
        self._in_prefix_cache = dict.fromkeys(self._in_prefix_cache)
        self._outdate_encoder_cache()

    def _outdate_encoder_cache(self) -> None:
        if self._encoder_cache == "current":
            self._encoder_cache = "outdated"

    def after_encoder_reset(self) -> None:
        """Note that no embedding of earlier weights is left."""
        self._encoder_cache = "empty"

    def use_encoder(self) -> bool:
        """Note that a request has media, and say whether their embeddings will be current."""
        if self._encoder_cache == "empty":
            self._encoder_cache = "current"
        return self._encoder_cache == "current"

    def _check_now_or_later(self, call: str) -> None:
        """Hashing at once spares the next request the wait. But a trainer may send a model in
        hundreds of calls, so from the first call that repeats, it waits for the next step."""
        calls, self._is_stale = self._calls_since_step, True
        if call in calls or call in _CALLS_THAT_SUSPEND_WEIGHTS:
            calls |= _CALLS_THAT_SUSPEND_WEIGHTS
        calls.add(call)
        if calls.isdisjoint(_CALLS_THAT_SUSPEND_WEIGHTS) and not self._engine.is_asleep:
            self._refresh()

    def after_worker_call(self, method: str) -> None:
        """Note a call that may have changed the weights."""
        if method not in _CALLS_THAT_KEEP_WEIGHTS:
            self._may_have_written |= method not in _CALLS_THAT_MOVE_WEIGHTS
            self._check_now_or_later(method)

    def after_reset(self, emptied: bool) -> None:
        """Note a reset, which is the only sign of weights that were written directly."""
        if emptied:
            self._in_prefix_cache.clear()
        self._check_now_or_later("reset_prefix_cache")

    def after_resume(self) -> None:
        """Note the end of a pause. Weights may still be written before the next request."""
        self._is_stale = True

    def before_step(self) -> None:
        """Bring the model's version up to date, as it is about to be used."""
        if self._is_stale:
            self._refresh()
        self._calls_since_step.clear()

    def known(self, adapter: Adapter | None) -> Version | None:
        """A request's version, if that needs no question to the workers."""
        if self._is_stale or adapter is None:
            return None if self._is_stale else self._base
        name, version = self._adapters.get(adapter.lora_int_id, (None, None))
        is_fresh = version is not None and time.monotonic() < version.check_at
        return version if is_fresh and name == _local_name(adapter) else None

    def current(self, adapter: Adapter | None) -> Version | None:
        """A request's version. None means that its adapter cannot be read."""
        self.before_step()
        if (version := self.known(adapter)) is not None or adapter is None:
            return version
        answers: list[tuple[str | None, bool]] = self._engine.call_workers("adapter", adapter)
        digests = [digest for digest, _ in answers if digest is not None]
        if len(digests) < len(answers):
            return None
        name, version = self._adapters.get(adapter.lora_int_id, (None, None))
        if version is None or (name, version.adapter_digests) != (_local_name(adapter), digests):
            self._drop_adapter(adapter.lora_int_id)
            content = {"weights": list(dict.fromkeys(digests))}
            prefix = _identity.digest(content | _settings.adapter_facts(self._config))
            version = Version(self._base.namespace, adapter.lora_int_id, digests, f"{prefix}:")
            self._adapters[adapter.lora_int_id] = (_local_name(adapter), version)
        is_loaded = all(is_loaded for _, is_loaded in answers)
        version.check_at = math.inf if is_loaded else time.monotonic() + _UNLOADED_ADAPTER_SECONDS
        return version

    def check_adapter_again(self, adapter_id: int) -> None:
        """Ask the workers before the next request uses this adapter."""
        if adapter_id in self._adapters:
            self._adapters[adapter_id][1].check_at = -math.inf

    def adapters_changed(self, changes: Iterable[tuple[int, str | None]]) -> None:
        """Take in what the workers have read or dropped by themselves."""
        for adapter_id, digest in changes:
            self.check_adapter_again(adapter_id)
            _, version = self._adapters.get(adapter_id, (None, None))
            if version and digest is not None and digest not in version.adapter_digests:
                self._drop_adapter(adapter_id)

    def _drop_adapter(self, adapter_id: int) -> None:
        if adapter_id in self._adapters:
            name, version = self._adapters.pop(adapter_id)
            version.is_current = False
            if name in self._in_prefix_cache:
                self._in_prefix_cache[name] = None
                self._outdate_encoder_cache()

    def use(self, adapter: Adapter | None, version: Version) -> bool:
        """Note that a request will put blocks in vLLM's prefix cache. Say whether all that it can
        find there is of its own version; vLLM does not tell old weights' blocks from new."""
        name, content = _local_name(adapter), (version.namespace, version.prefix)
        if self._in_prefix_cache.setdefault(name, content) != content:
            self._in_prefix_cache[name] = None
        return self._in_prefix_cache[name] is not None
