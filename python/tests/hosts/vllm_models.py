"""Tiny models with random weights, large enough that wrong KV changes the greedy tokens."""

import json
import re
from pathlib import Path

SHAPE = {
    "vocab_size": 512,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "max_position_embeddings": 8192,
    "initializer_range": 0.15,
    "tie_word_embeddings": False,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
}
IMAGE_TOKEN = 511
RECURRENT = {
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "layer_types": ["linear_attention"] * 3 + ["full_attention"],
}
LONG_ROPE = {
    "rope_type": "longrope",
    "rope_theta": 10000.0,
    "original_max_position_embeddings": 2048,
    "short_factor": [1.0] * 16,
    "long_factor": [4.0] * 16,
}
# By name: the class of the configuration, the dtype, and what differs from SHAPE.
FAMILIES = {
    "llama": ("LlamaConfig", "float32", {}),
    "llama-bf16": ("LlamaConfig", "bfloat16", {}),
    "one-kv-head": ("LlamaConfig", "float32", {"num_key_value_heads": 1}),
    "sliding": ("MistralConfig", "float32", {"sliding_window": 256}),
    "full-and-sliding": (
        "Gemma3TextConfig",
        "float32",
        {"sliding_window": 256, "layer_types": ["sliding_attention", "full_attention"] * 2},
    ),
    "chunked": (
        "Llama4TextConfig",
        "float32",
        {"attention_chunk_size": 384, "moe_layers": [], "interleave_moe_layer_step": 100}
        | {"intermediate_size_mlp": 256, "num_local_experts": 2},
    ),
    "mla": (
        "DeepseekV3Config",
        "bfloat16",
        {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "q_lora_rank": 64}
        | {"num_key_value_heads": 4, "first_k_dense_replace": 4},
    ),
    "qwen3.5": ("Qwen3_5TextConfig", "bfloat16", RECURRENT),
    "qwen3-next": (
        "Qwen3NextConfig",
        "bfloat16",
        RECURRENT
        | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
        | {"shared_expert_intermediate_size": 64},
    ),
    "longrope": (
        "Phi3Config",
        "float32",
        {"head_dim": 32, "original_max_position_embeddings": 2048, "rope_parameters": LONG_ROPE},
    ),
}


def write_model(folder, family, seed):
    import torch
    import transformers

    name, dtype, changes = FAMILIES[family]
    torch.manual_seed(seed)
    config = getattr(transformers, name)(**SHAPE | changes)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=getattr(torch, dtype))
    model.save_pretrained(folder)


def write_adapter(folder, seed):
    """A LoRA on the keys and values of the Llama models."""
    import torch
    from safetensors.torch import save_file

    torch.manual_seed(seed)
    rank, targets = 8, ["k_proj", "v_proj"]
    outputs = SHAPE["num_key_value_heads"] * SHAPE["head_dim"]
    shapes = {"lora_A": (rank, SHAPE["hidden_size"]), "lora_B": (outputs, rank)}
    tensors = {
        f"base_model.model.model.layers.{layer}.self_attn.{target}.{matrix}.weight": torch.randn(
            shape
        )
        / 5
        for layer in range(SHAPE["num_hidden_layers"])
        for target in targets
        for matrix, shape in shapes.items()
    }
    Path(folder).mkdir(exist_ok=True)
    save_file(tensors, f"{folder}/adapter_model.safetensors")
    settings = {"peft_type": "LORA", "r": rank, "lora_alpha": rank, "target_modules": targets}
    Path(folder, "adapter_config.json").write_text(json.dumps(settings))


def change_one_weight(folder, name):
    """Flip the lowest bit of one number in a checkpoint."""
    import torch
    from safetensors.torch import load_file, save_file

    tensors = {key: it.clone() for key, it in load_file(f"{folder}/model.safetensors").items()}
    tensors[name].view(torch.uint8).view(-1)[400] ^= 1
    save_file(tensors, f"{folder}/model.safetensors", {"format": "pt"})


def write_vision_model(folder):
    import tokenizers
    import torch
    import transformers
    from safetensors.torch import load_file, save_file

    torch.manual_seed(0)
    words = {f"w{number}": number for number in range(IMAGE_TOKEN)} | {"<image>": IMAGE_TOKEN}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "w0"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    side = {"height": 56, "width": 56}
    transformers.LlavaProcessor(
        transformers.CLIPImageProcessor(size={"shortest_edge": 56}, crop_size=side),
        transformers.PreTrainedTokenizerFast(
            tokenizer_object=tokenizer, additional_special_tokens=["<image>"]
        ),
        patch_size=4,
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
    ).save_pretrained(folder)
    tower = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2}
    config = transformers.LlavaConfig(
        vision_config=transformers.CLIPVisionConfig(
            **tower, num_attention_heads=2, image_size=56, patch_size=4
        ),
        text_config=transformers.LlamaConfig(**SHAPE),
        image_token_index=IMAGE_TOKEN,
        image_seq_length=196,
    )
    transformers.LlavaForConditionalGeneration(config).save_pretrained(folder)
    # vLLM expects the names that published checkpoints have.
    tensors = load_file(f"{folder}/model.safetensors")
    tower = re.compile(r"vision_tower\.(vision_model\.)?")
    renamed = {
        tower.sub("vision_tower.vision_model.", key): it.clone() for key, it in tensors.items()
    }
    save_file(renamed, f"{folder}/model.safetensors", {"format": "pt"})
