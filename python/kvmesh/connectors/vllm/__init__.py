"""A vLLM KV connector that looks up, loads and saves paged blocks in the background.

kv_connector="KvmeshConnector", kv_connector_module_path="kvmesh.connectors.vllm"
"""

from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorRole,
    KVConnectorTransferResults,
    SupportsHMA,
)

from kvmesh._native import HAS_RDMA
from kvmesh.connectors import _announcer, _identity
from kvmesh.connectors._cache import Cache
from kvmesh.connectors._logs import log, log_through
from kvmesh.connectors.vllm import _handoff, _internals
from kvmesh.connectors.vllm._messages import Report, Step
from kvmesh.connectors.vllm._metrics import Prometheus, Recorder, Stats
from kvmesh.connectors.vllm._mover import Mover
from kvmesh.connectors.vllm._planner import Planner

__all__ = ["KvmeshConnector"]

_OWN_SETTINGS = _handoff.SETTINGS | {_announcer.SETTING}


class KvmeshConnector(KVConnectorBase_V1, SupportsHMA):
    """vLLM makes one in its scheduler, which plans, and one in each worker, which moves bytes."""

    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        log_through("vllm")
        _internals.check_interface(KVConnectorBase_V1)
        transfer = vllm_config.kv_transfer_config
        self._settings = dict(transfer.kv_connector_extra_config or {})
        # A MultiConnector may have several of ours, and each must reach its own workers' half.
        self._channel = f"kvmesh_{_identity.digest(_identity.flatten(self._settings))}"
        self._recorder = Recorder()
        if role == KVConnectorRole.WORKER:
            worker = _internals.Worker(vllm_config, kv_cache_config)
            cache = Cache(self._settings, _OWN_SETTINGS)
            self._mover = Mover(cache, worker, vllm_config, self._recorder)
            worker.serve(self._channel, self._mover)
        elif transfer.kv_load_failure_policy != "recompute":
            log.warning(
                "vLLM will fail a request whose KV cannot be loaded; set kv_load_failure_policy "
                'to "recompute" to make that a cache miss'
            )

    @property
    def requires_kv_delivery(self) -> bool:
        """Saves keep their own references to blocks, so a preemption loses none."""
        return False

    @property
    def supports_transfer_polling(self) -> bool:
        """Asking for finished loads is cheap, so vLLM may do it between steps."""
        return True

    @classmethod
    def kv_cache_access(cls, kv_transfer_config: Any) -> Any:
        """A NIC can register an extensible cache only if each segment is one allocation."""
        access = _internals.imported("config.kv_transfer", "KVCacheAccess")
        return access.REGISTERS if HAS_RDMA else access.IN_PROCESS

    def shutdown(self) -> None:
        """Finish the saves under way, and disconnect."""
        (self._mover if self.role == KVConnectorRole.WORKER else self._planner).close()

    def get_kv_connector_stats(self) -> Stats | None:
        """Hand over what has happened since the last step."""
        return self._recorder.take()

    @classmethod
    def build_kv_connector_stats(cls, data: dict[str, Any] | None = None) -> Stats:
        """Rebuild statistics that came from another process."""
        return Stats(dict(data or {}))

    @classmethod
    def build_prom_metrics(
        cls, vllm_config: Any, metric_types: Any, labelnames: list[str], per_engine_labelvalues: Any
    ) -> Prometheus:
        """Add our series to `/metrics`."""
        return Prometheus(vllm_config, metric_types, labelnames, per_engine_labelvalues)

    def bind_kv_cache_manager(self, kv_cache_manager: Any) -> None:
        """Learn the scheduler's block tables, and identify the model."""
        super().bind_kv_cache_manager(kv_cache_manager)
        config = self._vllm_config
        engine = _internals.Engine(config, self._kv_cache_config, kv_cache_manager, self._channel)
        cache = Cache(self._settings | {"memory": 0}, _OWN_SETTINGS)
        self._planner = Planner(cache, engine, config, self._recorder)
        engine.observe(self._planner)

    def on_new_request(self, request: Any) -> None:
        """Start looking for its blocks."""
        self._planner.add(request)

    def get_num_new_matched_tokens(
        self, request: Any, num_computed_tokens: int
    ) -> tuple[int | None, bool]:
        """Say how many tokens after vLLM's own hit are held for it, or None while we look."""
        tokens = self._planner.look_up(request, num_computed_tokens)
        return tokens, bool(tokens)

    def update_state_after_alloc(self, request: Any, blocks: Any, num_external_tokens: int) -> None:
        """Plan the load into the request's new blocks."""
        self._planner.admit(request, num_external_tokens)

    def get_external_cache_hit_sources(self, request: Any, num_external_tokens: int) -> Any:
        """Split a load's tokens among this host's memory, other hosts' and disks."""
        return _internals.hit_sources(self._planner.sources(request))

    def build_connector_meta(self, scheduler_output: Any) -> Step:
        """Hand out the planned loads, and saves for the blocks that this step completes."""
        return self._planner.step(*_internals.step_contents(scheduler_output))

    def update_connector_output(self, connector_output: Any) -> None:
        """Release the holds of finished loads and the blocks of finished saves."""
        self._planner.loads_ended(connector_output.finished_recving or ())
        if isinstance(report := connector_output.kv_connector_worker_meta, Report):
            self._planner.take_report(report)

    def request_finished(self, request: Any, block_ids: Any) -> tuple[bool, dict[str, Any] | None]:
        """Forget a request, and answer a proxy. Saves keep their own references to its blocks."""
        return False, self._planner.finish(request.request_id)

    request_finished_all_groups = request_finished

    def has_pending_push_work(self) -> bool:
        """Keep an idle engine stepping until its saves are reported."""
        return self._planner.is_saving

    def has_pending_block_frees(self) -> bool:
        """Spare a request its preemption if a save is about to end."""
        return self._planner.frees_blocks_soon

    def reset_cache(self) -> bool | None:
        """Remove nothing: other engines use the blocks, and new weights get new ones anyway."""
        return True

    def register_kv_caches(self, kv_caches: dict[str, Any]) -> None:
        """Learn where the blocks are."""
        self._mover.set_caches(kv_caches)
        # vLLM 0.32 does not say when it sleeps, and a NIC would keep the old pages.
        can_unregister = hasattr(KVConnectorBase_V1, "unregister_kv_caches")
        if can_unregister or not self._vllm_config.model_config.enable_sleep_mode:
            self._mover.register()

    def unregister_kv_caches(self) -> None:
        """Let go of the cache before a sleep or a weight update unmaps it."""
        self._mover.unregister()

    def restore_kv_caches(self) -> None:
        """Take up the cache again."""
        self._mover.register()

    def bind_connector_metadata(self, connector_metadata: Step) -> None:
        """Start this step's loads. vLLM calls `start_load_kv` only after the forward pass."""
        super().bind_connector_metadata(connector_metadata)
        self._mover.start_loads(connector_metadata)

    def start_load_kv(self, forward_context: Any, **kwargs: Any) -> None:
        """The loads have started already."""

    def wait_for_layer_load(self, layer_name: str) -> None:
        """A request runs only after its load has ended, so no layer ever waits."""

    def save_kv_layer(self, layer_name: str, kv_layer: Any, attn_metadata: Any, **_: Any) -> None:
        """Blocks are saved whole, after the last layer."""

    def wait_for_save(self) -> None:
        """Start this step's saves, behind its forward pass."""
        self._mover.start_saves()

    def get_finished(self, finished_req_ids: set[str]) -> tuple[None, set[str]]:
        """Name the requests whose loads have ended."""
        return None, self._mover.take_loads()[0]

    def get_transfer_results(self, finished_req_ids: set[str]) -> Any:
        """Name the requests whose loads have ended, and those that must start over."""
        ended, failed = self._mover.take_loads()
        return KVConnectorTransferResults(finished_recving=ended, failed_recving=failed)

    def get_block_ids_with_load_errors(self) -> set[int]:
        """Name the blocks that those loads did not fill."""
        return self._mover.take_bad_blocks()

    def build_connector_worker_meta(self) -> Report | None:
        """Report finished saves, and adapters that have come or gone."""
        return self._mover.take_report()
