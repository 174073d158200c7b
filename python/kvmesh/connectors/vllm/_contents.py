"""A worker's account of what it computes with: its weights and its adapters."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch

from kvmesh.connectors import _identity, _weights
from kvmesh.connectors._logs import log
from kvmesh.connectors.vllm import _sharding
from kvmesh.connectors.vllm._internals import Adapter, Worker
from kvmesh.connectors.vllm._messages import Job, Weights


def _leaves(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, torch.Tensor) or not (
        isinstance(value, Mapping) or hasattr(value, "__dict__")
    ):
        yield name, value
        return
    for field, inner in (value if isinstance(value, Mapping) else vars(value)).items():
        yield from _leaves(f"{name}.{field}", inner)


def _adapter_digest(adapter: Any) -> str:
    """Hash all of a `LoRAModel` but its id: its tensors, their scaling, and whatever else."""
    leaves = dict(_leaves("", adapter))
    del leaves[".id"]
    tensors = [_weights.Shard(*it) for it in leaves.items() if isinstance(it[1], torch.Tensor)]
    others = {name: it for name, it in leaves.items() if not isinstance(it, torch.Tensor)}
    facts = _identity.flatten(others) | {"weights": _weights.digest([_weights.checksums(tensors)])}
    return _identity.digest(facts)


class Contents:
    """Hashes what is in memory, as files may have changed since they were read."""

    def __init__(self, worker: Worker, tp_size: int) -> None:
        self._worker, self._tp_rank = worker, worker.rank % tp_size
        self._adapters: dict[int, str] = {}
        self._changes: list[tuple[int, str | None]] = []
        self._read_adapter = worker.observe_adapters(self._adapter_loaded)

    def weights(self) -> Weights:
        """Hash this rank's weights."""
        hidden: list[str] = []
        shards = (
            shard
            for name, model in self._worker.models().items()
            for shard in _sharding.weight_shards(name, model, self._tp_rank, hidden)
        )
        try:
            with torch.inference_mode():
                return Weights(_weights.checksums(shards), hidden)
        except Exception as error:
            # An engine that is short of memory, or half way through an update, must go on.
            log.debug("kvmesh could not hash the weights", exc_info=True)
            return Weights({}, [repr(error)])

    def _adapter_loaded(self, adapter_id: int, adapter: Any) -> None:
        self._adapters[adapter_id] = _adapter_digest(adapter)
        self._changes.append((adapter_id, self._adapters[adapter_id]))

    def adapter(self, request: Adapter) -> tuple[str | None, bool]:
        """The digest of the adapter that a request would get, and whether that is loaded."""
        self._forget_dropped()
        if request.lora_int_id in self._adapters and not request.load_inplace:
            return self._adapters[request.lora_int_id], True
        try:
            return _adapter_digest(self._read_adapter(request)), False
        except Exception:
            # vLLM reports the cause when it tries for itself.
            return None, False

    def allows(self, job: Job) -> bool:
        """Whether the job's adapter is the one that this worker has, if it has any."""
        digest = None if job.adapter_id is None else self._adapters.get(job.adapter_id)
        return digest is None or digest in job.adapter_digests

    def _forget_dropped(self) -> None:
        for adapter_id in self._adapters.keys() - self._worker.loaded_adapters():
            del self._adapters[adapter_id]
            self._changes.append((adapter_id, None))

    def take_changes(self) -> list[tuple[int, str | None]]:
        """The adapters read or dropped since the last call."""
        self._forget_dropped()
        changes, self._changes = self._changes, []
        return changes
