"""Says where each of a rank's tensors lies in the undivided model, for a digest of the weights."""

from collections.abc import Iterator
from typing import Any

from sglang.srt.layers.linear import ColumnParallelLinear, QKVParallelLinear, RowParallelLinear
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.layers.vocab_parallel_embedding import VocabParallelEmbedding

from kvmesh.connectors import _identity, _weights
from kvmesh.connectors._weights import Shard


def _rank(group: Any) -> int:
    return 0 if group is None else int(group.rank_in_group)


def _shards(module: Any, name: str, tensor: Any) -> list[Shard]:
    """A tensor of a shape that we do not expect, as most quantized ones are, is taken as whole.
    Ranks then disagree about it, so the digest holds for that number of ranks only."""
    kind = name.rpartition(".")[2]
    if isinstance(module, ColumnParallelLinear) and kind in ("weight", "bias"):
        sizes = module.output_partition_sizes
        ranks = [_rank(module.tp_group)] * len(sizes)
        if isinstance(module, QKVParallelLinear):
            ranks[1:] = [_rank(module.kv_tp_group) // module.num_kv_head_replicas] * 2
        if len(tensor) == sum(sizes):
            parts = enumerate(zip(tensor.split(sizes), ranks, strict=True))
            rest = (0,) * (tensor.dim() - 1)
            return [Shard(f"{name}.{at}", it, (rank * len(it), *rest)) for at, (it, rank) in parts]
    if isinstance(module, RowParallelLinear) and kind == "weight":
        if tensor.shape[1:] == (module.input_size_per_partition,):
            return [Shard(name, tensor, (0, _rank(module.tp_group) * tensor.shape[1]))]
    elif isinstance(module, VocabParallelEmbedding) and kind == "weight":
        own = module.shard_indices
        if tensor.dim() == 2 and len(tensor) == own.num_org_elements_padded:
            return [Shard(name, tensor[: own.num_org_elements], (own.org_vocab_start_index, 0))]
    elif isinstance(module, FusedMoE) and module.moe_ep_size == 1:
        size = module.intermediate_size_per_partition
        first = module.moe_tp_rank * size
        if kind == "w13_weight" and tensor.shape[1:] == (2 * size, module.hidden_size):
            parts = enumerate(tensor.split(size, dim=1))
            return [Shard(f"{name}.{at}", it, (0, first, 0)) for at, it in parts]
        if kind == "w2_weight" and tensor.shape[1:] == (module.hidden_size, size):
            return [Shard(name, tensor, (0, 0, first))]
    return [Shard(name, tensor)]


def model_shards(role: str, model: Any) -> Iterator[Shard]:
    """This rank's part of a model's weights, named as if the server had no LoRA."""
    for path, module in model.named_modules():
        wrapped = getattr(module, "base_layer", None)
        for name, tensor in _weights.own_tensors(module):
            if not hasattr(wrapped, name):
                own_path = path.removesuffix(".base_layer")
                yield from _shards(module, f"{role}.{own_path}.{name}", tensor)


def adapter_digest(adapter: Any) -> str:
    """Name a LoRA adapter by its weights, which every rank has whole, and its configuration."""
    groups = {
        "embeddings": adapter.embedding_layers,
        "added_tokens": adapter.added_tokens_embeddings,
        **{str(at): layer.weights for at, layer in enumerate(adapter.layers)},
    }
    shards = (Shard(f"{at}.{name}", it) for at, own in groups.items() for name, it in own.items())
    facts = {**adapter.config.hf_config, "weights": _weights.digest([_weights.checksums(shards)])}
    # PEFT writes the target modules in any order, and the weights' names tell them anyway.
    ignored = ["base_model_name_or_path", "revision", "peft_version", "target_modules"]
    return _identity.digest(_identity.flatten(facts, ignored))
