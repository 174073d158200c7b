"""Imports once, before the forks, what each server on the CPU would import for itself."""

import gc
import importlib

for module in (
    "sglang_stand_ins",
    "sglang_server",
    "sglang.srt.entrypoints.http_server",
    "sglang.srt.model_executor.model_runner",
    "sglang.srt.managers.tp_worker",
    "sglang.srt.mem_cache.hybrid_cache.hybrid_pool_assembler",
    "sglang.srt.mem_cache.unified_radix_cache",
    "sglang.srt.models.llama",
    "sglang.srt.models.registry",
    "sglang.srt.layers.attention.torch_native_backend",
    "kvmesh.connectors.sglang",
):
    importlib.import_module(module)
# SGLang collects garbage many times as it starts, and at each flush.
gc.freeze()
