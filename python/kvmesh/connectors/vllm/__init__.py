"""A vLLM KV connector that loads and saves paged blocks in the background.

kv_connector="KvmeshConnector", kv_connector_module_path="kvmesh.connectors.vllm"
"""

from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorRole,
    KVConnectorTransferResults,
    SupportsHMA,
)

from kvmesh.connectors._cache import Cache, log
from kvmesh.connectors.vllm._jobs import Jobs, SavesDone
from kvmesh.connectors.vllm._mover import Mover
from kvmesh.connectors.vllm._planner import Planner

__all__ = ["KvmeshConnector"]


class KvmeshConnector(KVConnectorBase_V1, SupportsHMA):
    """vLLM makes one in its scheduler, which plans, and one in each worker, which moves bytes."""

    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        transfer = vllm_config.kv_transfer_config
        settings = dict(transfer.kv_connector_extra_config or {})
        if role == KVConnectorRole.WORKER:
            self._mover = Mover(Cache(settings), vllm_config, kv_cache_config)
            return
        if transfer.kv_load_failure_policy != "recompute":
            log.warning(
                "vLLM will fail a request whose KV cannot be loaded; set kv_load_failure_policy "
                'to "recompute" to make that a cache miss'
            )
        self._planner = Planner(Cache(settings | {"memory": 0}), vllm_config, kv_cache_config)

    @property
    def requires_kv_delivery(self) -> bool:
        """A lost save is only a later miss."""
        return False

    def shutdown(self) -> None:
        """Finish the saves under way, and disconnect."""
        (self._mover if self.role == KVConnectorRole.WORKER else self._planner).close()

    def bind_kv_cache_manager(self, kv_cache_manager: Any) -> None:
        """Learn the scheduler's block tables."""
        super().bind_kv_cache_manager(kv_cache_manager)
        self._planner.bind(kv_cache_manager)

    def get_num_new_matched_tokens(
        self, request: Any, num_computed_tokens: int
    ) -> tuple[int, bool]:
        """Find and hold the blocks that follow vLLM's own hit."""
        tokens = self._planner.look_up(request, num_computed_tokens)
        return tokens, tokens > 0

    def update_state_after_alloc(self, request: Any, blocks: Any, num_external_tokens: int) -> None:
        """Plan the load into the request's new blocks."""
        self._planner.admit(request, blocks.blocks, num_external_tokens)

    def build_connector_meta(self, scheduler_output: Any) -> Jobs:
        """Hand out the planned loads, and saves for the blocks that this step completes."""
        return self._planner.jobs(scheduler_output.num_scheduled_tokens)

    def update_connector_output(self, connector_output: Any) -> None:
        """Release the holds of finished loads and the blocks of finished saves."""
        self._planner.loads_ended(connector_output.finished_recving or ())
        if isinstance(done := connector_output.kv_connector_worker_meta, SavesDone):
            self._planner.saves_ended(done)

    def request_finished(self, request: Any, block_ids: Any) -> tuple[bool, None]:
        """Forget a request. Saves keep their own references to its blocks."""
        self._planner.forget(request.request_id)
        return False, None

    request_finished_all_groups = request_finished

    def has_pending_push_work(self) -> bool:
        """Keep an idle engine stepping until its saves are reported."""
        return self._planner.is_saving

    has_pending_block_frees = has_pending_push_work

    def reset_cache(self) -> bool | None:
        """Clear this model's namespace, unless saves are under way that would refill it."""
        return self._planner.clear() if self.role == KVConnectorRole.SCHEDULER else None

    def register_kv_caches(self, kv_caches: dict[str, Any]) -> None:
        """Learn where the blocks are."""
        self._mover.register(kv_caches)

    def start_load_kv(self, forward_context: Any, **kwargs: Any) -> None:
        """Start this step's loads."""
        self._mover.start_loads(self._get_connector_metadata())

    def wait_for_layer_load(self, layer_name: str) -> None:
        """A request runs only after its load has ended, so no layer ever waits."""

    def save_kv_layer(self, layer_name: str, kv_layer: Any, attn_metadata: Any, **_: Any) -> None:
        """Blocks are saved whole, after the last layer."""

    def wait_for_save(self) -> None:
        """Start this step's saves, behind its forward pass."""
        self._mover.start_saves(self._get_connector_metadata())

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

    def build_connector_worker_meta(self) -> SavesDone | None:
        """Name the saves that no longer need their blocks."""
        return self._mover.take_saves()
