"""Which of vLLM's settings decide the KV that it computes.

The lists name what is known not to matter. Everything else counts, so a setting that a later vLLM
adds keeps engines apart. Choices that change only rounding, such as batch sizes, do not count.
"""

from typing import Any

from kvmesh.connectors._identity import Facts, flatten
from kvmesh.connectors.vllm import _internals

_SECTIONS = """
    aux_output_config compilation_config device_config ec_events_config ec_manager_config
    ec_transfer_config instance_id kv_events_config kv_transfer_config load_config logging_config
    observability_config offload_config optimization_level performance_mode profiler_config
    reasoning_config scheduler_config shutdown_timeout structured_outputs_config watchdog_config
    watermark_config weight_transfer_config
"""
# These count in other ways: through the layout of the cache, and in each adapter's digest.
_COUNTED_ELSEWHERE = "parallel_config lora_config"
_MODEL = """
    model model_weights hf_config_path revision code_revision config_format hf_token hf_overrides
    served_model_name trust_remote_code seed tokenizer* skip_tokenizer_init allowed_* _model_info
    hf_text_config enforce_eager disable_cascade_attn allow_deprecated_quantization
    generation_config override_generation_config logits_processors max_logprobs logprobs_mode
    masked_token_ids return_sampling_mask use_fp64_gumbel enable_trace_replay enable_prompt_embeds
    enable_sleep_mode sleep_* enable_nccl_comm_suspend enable_cumem_allocator checkpoint_*
    io_processor_plugin renderer_num_workers spec_target_max_model_len config_updated
    _hf_config_revision _supports_multimodal_inputs_cache
    *._name_or_path *.name_or_path *._commit_hash *.transformers_version *.use_cache
"""
_MULTIMODAL = """
    mm_processor_cache_* mm_shm_cache_* mm_tensor_ipc mm_ipc_gpu_memory_gb skip_mm_profiling
    mm_encoder_tp_mode mm_encoder_fp8_scale_save_* limit_per_prompt
"""
_CACHE = """
    gpu_memory_utilization num_*_blocks* kv_cache_memory_bytes kv_cache_size_tokens
    kv_cache_max_concurrency enable_prefix_caching prefix_cache_retention_interval
    enable_mamba_shared_prefix_checkpoint *enable_extensible_kv_cache *_resolved kv_offloading_*
    user_specified_* *_page_size_padded cache_hit_alignment_tokens *block_size
"""
_KERNELS = "ir_op_priority enable_*_autotune enable_*_warmup"
# vLLM lists these in an order that differs in every process. The weights show the same.
_QUANTIZATION = "modules_in_block_to_quantize modules_to_not_convert"
_SPECULATION = """
    model revision code_revision subfolder enforce_eager target_* draft_parallel_config
    draft_load_config *tensor_parallel_size max_model_len num_speculative_tokens*
"""
_ADAPTERS = """
    max_loras max_cpu_loras max_*lora_rank fully_sharded_loras specialize_active_lora
    split_k_reduction
"""
_VARIABLES = """
    *_KEY *_KEY_ID *_PATH *_ROOT *_DIR *_FOLDER *_URL *_HOME *_HOST *_IP *_PORT *_TIMEOUT*
    *_CACHE *_CACHE_MB *_COLOR *_LOG *_LOG_* *LOGGING* *_DEBUG* *USAGE* *PRECOMPILED* *_RUST_*
    CUDA_VISIBLE_DEVICES LOCAL_RANK MAX_JOBS NVCC_THREADS CMAKE_BUILD_TYPE VERBOSE MOONCAKE_*
    VLLM_BUILD_* VLLM_IMAGE_TAG VLLM_DOCKER_* VLLM_DO_NOT_TRACK VLLM_TARGET_DEVICE VLLM_MAX_*
    VLLM_DP_* VLLM_RAY_* VLLM_HTTP_* VLLM_P2P_* VLLM_MOONCAKE_* VLLM_MEDIA_CACHE_* VLLM_*_COMPILE*
    VLLM_SERVER_DEV_MODE VLLM_ENABLE_V1_MULTIPROCESSING VLLM_WORKER_MULTIPROC_METHOD
    VLLM_CPU_KVCACHE_SPACE VLLM_CPU_OMP_THREADS_BIND VLLM_CPU_NUM_OF_* VLLM_USE_MODELSCOPE
    VLLM_ALLOW_INSECURE_SERIALIZATION VLLM_ALLOW_RUNTIME_LORA_UPDATING VLLM_ALLOW_LONG_MAX_MODEL_LEN
    VLLM_USE_FLASHINFER_SAMPLER VLLM_PROCESS_NAME_PREFIX VLLM_OBJECT_STORAGE_SHM_BUFFER_NAME
    VLLM_KV_CACHE_LAYOUT VLLM_KV_EVENTS_* VLLM_SKIP_P2P_CHECK VLLM_KEEP_ALIVE_ON_ENGINE_DEATH
    VLLM_USE_RAY_* VLLM_ELASTIC_EP_* VLLM_GPU_NIC_PCIE_MAPPING VLLM_NIC_SELECTION_VARS
"""
# The longest context changes the KV of LongRoPE models and of Llama 4, and so may that of others.
_LENGTHS = "max_model_len original_max_model_len"
_MODELS_THAT_IGNORE_LENGTH = """
    llama mistral mixtral qwen2 qwen2_moe qwen3 qwen3_moe qwen3_next qwen3_5 qwen3_5_text
    qwen3_5_moe qwen3_5_moe_text gemma2 gemma3_text gpt_oss deepseek_v2 deepseek_v3
"""
_ROPES_THAT_IGNORE_LENGTH = {"default", "linear", "llama3", "yarn", "deepseek_yarn"}


def _under(section: str, patterns: str) -> list[str]:
    return [f"{section}.{pattern}" for pattern in patterns.split()]


def _model_facts(name: str, model: Any) -> Facts:
    ignored = _under(name, _MODEL) + _under(f"{name}.multimodal_config", _MULTIMODAL)
    facts = flatten({name: model}, ignored)
    ropes = {value for fact, value in facts.items() if fact.endswith(".rope_type")}
    known = model.hf_config.model_type in _MODELS_THAT_IGNORE_LENGTH.split()
    if known and ropes <= _ROPES_THAT_IGNORE_LENGTH:
        facts = flatten(facts, _under(name, _LENGTHS))
    if model.multimodal_config is not None:
        facts |= flatten({name: _internals.processor_settings(model)})
    return facts


def engine_facts(config: Any) -> Facts:
    """All settings and variables that may change the KV of a request without an adapter."""
    ignored = [
        *_SECTIONS.split(),
        *_COUNTED_ELSEWHERE.split(),
        *_under("cache_config", _CACHE),
        *_under("kernel_config", _KERNELS),
        *_under("quant_config", _QUANTIZATION),
        *_under("speculative_config", f"{_SPECULATION} draft_model_config"),
        *_under("environment", _VARIABLES),
        "attention_config.backend",
        "model_config",
    ]
    facts = flatten({**vars(config), "environment": _internals.environment()}, ignored)
    facts |= _model_facts("model_config", config.model_config)
    draft = getattr(config.speculative_config, "draft_model_config", None)
    return facts if draft is None else facts | _model_facts("draft_model_config", draft)


def adapter_facts(config: Any) -> Facts:
    """The settings that may change the KV of a request with an adapter."""
    return flatten({"lora_config": config.lora_config}, _under("lora_config", _ADAPTERS))


def layout_facts(config: Any) -> Facts:
    """The settings that decide which tokens' KV a rank has, and in what form."""
    parallel, cache = config.parallel_config, config.cache_config
    facts = {"dtype": config.model_config.dtype, "cache_dtype": cache.cache_dtype}
    if splits_context(config):
        facts["context_parallel"] = [
            parallel.tensor_parallel_size,
            parallel.prefill_context_parallel_size,
            parallel.decode_context_parallel_size,
            parallel.cp_kv_cache_interleave_size,
        ]
    return flatten(facts)


def splits_context(config: Any) -> bool:
    """Whether ranks divide a request's tokens among them, and not only its heads."""
    parallel = config.parallel_config
    return bool(parallel.prefill_context_parallel_size * parallel.decode_context_parallel_size > 1)


def weights_out_of_reach(config: Any) -> list[str]:
    """The weights that this engine uses, but that its workers do not keep as parameters."""
    parallel, reasons = config.parallel_config, []
    if parallel.data_parallel_size > 1 and config.model_config.is_moe:
        reasons.append("the experts on other data-parallel ranks")
    if config.offload_config.prefetch.offload_group_size > 0:
        reasons.append("the layers that --offload-group-size moves to the CPU")
    return reasons
