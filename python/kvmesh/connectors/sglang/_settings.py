"""The settings of an SGLang server that may decide its KV: all but those listed here."""

import hashlib
from pathlib import Path
from typing import Any

import sglang
from sglang.srt.arg_groups.arg_utils import namespace_of
from sglang.srt.environ import EnvField, envs

from kvmesh.connectors._identity import Facts, flatten

# For each of SGLang's groups of arguments, patterns of those that do not change the KV of given
# tokens and weights. Those that change how it is laid out in the store are facts of the format.
_IGNORED_ARGUMENTS = {
    "device": "base_gpu_id gpu_id_step random_seed *watchdog_timeout sleep_on_idle use_ray "
    "custom_sigquit_handler numa_node gc_*",
    "disagg": "disaggregation_* decoupled_spec_* encoder_* num_reserved_decode_tokens "
    "enable_pd_role_switch optimistic_prefill_attempts enable_adaptive_dispatch_to_encoder",
    "exec.comm": "*nvtx* *nccl* *symm_mem *all_reduce *allreduce* enable_mscclpp",
    "exec.features": "*watermark* enable_memory_saver *cpu_backup enable_custom_logit_processor "
    "*return_* sampling_mask_max_tokens enable_fp32_lm_head enable_prefill_weight_versions",
    "exec.graph": "*cuda_graph* enable_cudagraph_gc",
    "exec.kernel": "sampling_backend grammar_backend *autotune*",
    "exec.mamba": "mamba_max_states_per_path mamba_track_interval",
    "exec.moe": "*eplb* expert_distribution_* expert_balancedness_* mooncake_ib_device",
    "exec.offload": "cpu_offload_gb offload_* ple_offload_dir",
    "lora": "enable_lora* max_* lora_paths *eviction_policy lora_backend lora_drain_* "
    "lora_target_modules lora_strict_loading",
    "memory": "*radix* *hicache* enable_hierarchical_cache *external_linker*",
    "mm": "*_worker_num allow* media_url_* *cache* limit_mm_* mm_feature_transport",
    "model": "model_path revision load_format model_loader_extra_config trust_remote_code "
    "download_dir model_checksum delete_ckpt_after_loading *weight_loader* weight_cache_* "
    "startup_weight_load_mode engine_info_bootstrap_port modelexpress_config decrypted_* "
    "checkpoint_engine_* modelopt_*_path json_model_override_args quantization_param_path",
    "observability": "log_* uvicorn_* crash_dump_folder *metric* *bucket* *trace* otlp_* gc_* "
    "load_* decode_log_interval *_logging kv_events_config stat_loggers kv_canary* *_dump_*",
    "parallel": "*_port dist_* nnodes node_rank tp_size pp_* dp_size attn_dp_size ep_size "
    "load_balance_method *lm_head* enable_p2p_check enable_dp_attention_local_control_broadcast",
    "schedule": "mem_fraction_static *max_* chunked_prefill_size prefill_de* *priority* schedule* "
    "*uniboost* *_policy shortest_* *_ratio* swa_prefix_tails disable_overlap_schedule "
    "num_continuous_decode_steps enable_mixed_chunk enable_dynamic_chunking "
    "enable_prefill_delayer min_free_slots_delay",
    # These act on text and requests, and so before there are tokens to hash.
    "serving": "*",
    "spec": "*_path *_revision *_load_format spec_trace_dir speculative_ngram_* "
    "speculative_accept_* speculative_num_* speculative_eagle_topk speculative_adaptive*",
}
_IGNORED_VARIABLES = (
    "*_DIR *_PORT *_PORT_* *_IP *_ID *_URL *_API_KEY *_MB *TIMEOUT* *_LOG_* *PROFIL* *TRACE* "
    "*METRIC* *HEALTH* *HICACHE* *DISAGG* *MOONCAKE* *TREE_CORE* *WORKSPACE* *VERSION_CHECK HF_* "
    "SGLANG_PLUGINS SGLANG_DISABLED_MODEL_ARCHS"
)
_IGNORED = [
    *(f"args.{group}.{it}" for group, names in _IGNORED_ARGUMENTS.items() for it in names.split()),
    *(f"env.{it}" for it in _IGNORED_VARIABLES.split()),
    "args.*_explicitly_set",
    "config*._name_or_path",
    "config*.transformers_version",
]


def settings(server_args: Any, model_config: Any) -> Facts:
    """The model's configuration, and the arguments and variables that count. Arguments at their
    defaults are left out, as SGLang's version stands for them."""
    groups, resolved = namespace_of(type(server_args)), server_args.resolved_dict()
    defaults = type(server_args)(model_path="")
    variables = (it for it in vars(type(envs)).values() if isinstance(it, EnvField))
    scales = resolved["quantization_param_path"]
    return flatten(
        {
            "version": sglang.__version__,
            "config": model_config.hf_config.to_dict(),
            "args": {
                f"{groups.get(name)}.{name}": value
                for name, value in resolved.items()
                if value != getattr(defaults, name, value)
            },
            "env": {it.name: it.get() for it in variables if it.is_set() and not it.secret},
            "kv_scales": scales and hashlib.sha256(Path(scales).read_bytes()).hexdigest(),
        },
        _IGNORED,
    )
