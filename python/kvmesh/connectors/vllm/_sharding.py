"""How tensor parallelism divides a model's weights and its KV.

The rules go by the attributes of vLLM's layers, and none is required. A layer that fits no rule
counts as this rank's own, which only keeps engines of different sizes from sharing blocks.
"""

import sys
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from kvmesh.connectors._paged import Layer
from kvmesh.connectors._weights import Shard, own_tensors
from kvmesh.connectors.vllm._internals import CacheLayer

UNLIMITED = sys.maxsize

_ONE_ROW_FOR_EACH_HEAD = {"A_log", "dt_bias", "sinks", "W_UV", "W_UK_T"}
_HEAD_AXIS_FROM_END = 3
_PROBE_ROWS = 512


def _is_gated_delta_net(module: Any) -> bool:
    return all(hasattr(module, name) for name in ("conv1d", "key_dim", "value_dim", "A_log"))


def _conv_sections(module: Any) -> list[int]:
    """A rank's channels of the convolution: those of its queries, its keys and its values."""
    return [size // module.tp_size for size in (module.key_dim, module.key_dim, module.value_dim)]


def most_shards(layer: CacheLayer) -> int:
    """How many different shards the layer's cache can have. Further ranks hold copies.

    Copies that go unnoticed make a block look larger, which changes the namespace.
    """
    if getattr(layer.spec, "tp_replicated", False):
        return 1
    for sibling in layer.siblings:
        if getattr(sibling, "num_kv_head_replicas", 1) > 1 and layer.spec.num_heads == 1:
            return int(sibling.total_num_kv_heads)
    return getattr(layer.spec, "max_tp_shards", None) or UNLIMITED


def cache_views(layer: CacheLayer) -> Iterator[Layer]:
    """The memory of a layer's cache, each part with the axis that ranks divide."""
    spec, module = layer.spec, layer.module
    parts: list[tuple[Any, int | None]] = [(layer.cache, None)]
    if _is_gated_delta_net(module) and len(module.kv_cache) == 2:
        (conv, state), sections = module.kv_cache, _conv_sections(module)
        if sum(sections) in conv.shape[1:]:
            axis = conv.shape.index(sum(sections), 1)
            parts = [*((it, axis) for it in conv.split(sections, axis)), (state, 1)]
    elif _has_plain_heads(spec):
        parts = [(layer.cache, layer.cache.dim() - _HEAD_AXIS_FROM_END)]
    for view, split_axis in parts:
        strides = [stride * view.element_size() for stride in view.stride()]
        yield Layer(view.data_ptr(), view.shape, strides, view.element_size(), split_axis)


def _has_plain_heads(spec: Any) -> bool:
    """Some quantized formats keep a head's keys and values, or its scales, apart."""
    packing = (getattr(spec, name, 0) for name in ("num_head_slots", "state_content_bytes"))
    return all(it is None for it in packing)


def _readable_tensors(module: Any) -> dict[str, Any]:
    tensors = dict(own_tensors(module))
    # vLLM's CPU backend repacks weights, and drops the originals of linear layers.
    if (unpacked := getattr(module, "_cpu_unpacked_conv_weight", None)) is not None:
        tensors["weight"] = unpacked
    elif getattr(module, "cpu_linear", None) and module.weight.numel() == 0:
        size = getattr(module, "input_size_per_partition", module.input_size)
        tensors["weight"] = _multiply_by_identity(module, size, module.weight.dtype)
    return tensors


def _multiply_by_identity(module: Any, size: int, dtype: Any) -> Any:
    """Recover a linear layer's weights from its output."""
    parts = []
    for first in range(0, size, _PROBE_ROWS):
        rows = torch.zeros(min(_PROBE_ROWS, size - first), size, dtype=dtype)
        rows.diagonal(first).fill_(1)
        parts.append(module.cpu_linear(rows, module.weight, None))
    return torch.cat(parts).t().contiguous()


def _hides_weights(module: Any, tensors: dict[str, Any]) -> bool:
    """Whether a layer that must have a matrix shows none, as some kernels keep theirs elsewhere."""
    if vars(module).get("quant_method") is None or hasattr(module, "kv_cache"):
        return False
    dimensions = 3 if hasattr(module, "moe_config") else 2
    candidates = (*tensors.values(), *module.parameters())
    return not any(it.dim() >= dimensions and it.numel() > 0 for it in candidates)


def _sections(
    name: str, tensor: Any, axis: int, sizes: Sequence[int], shards: Sequence[int]
) -> list[Shard]:
    """Cut a tensor that joins several, of which this rank has the given shards. Packed weights
    and scales are shorter than `sizes`, in proportion."""
    extent, total = tensor.shape[axis] if tensor.dim() > axis else 1, sum(sizes)
    if extent == 1 or any(extent * size % total for size in sizes):
        return [Shard(name, tensor)]
    parts = tensor.split([extent * size // total for size in sizes], axis)
    origins = (
        tuple(shard * part.shape[axis] * (dim == axis) for dim in range(part.dim()))
        for part, shard in zip(parts, shards, strict=True)
    )
    return [Shard(f"{name}/{at}", *it) for at, it in enumerate(zip(parts, origins, strict=True))]


def _shards(name: str, tensor: Any, module: Any, parent: Any, tp_rank: int) -> list[Shard]:
    rank, field = getattr(module, "tp_rank", tp_rank), name.rpartition(".")[2]
    kinds = {kind.__name__ for kind in type(module).__mro__}
    if tensor.dim() == 2 and not tensor.is_contiguous():
        # FP8 kernels take a transposed view.
        tensor = tensor.t()
    if "ColumnParallelLinear" in kinds:
        sizes = module.output_partition_sizes
        if _is_gated_delta_net(parent) and module is parent.conv1d:
            sizes = _conv_sections(parent)
        # Ranks that outnumber the KV heads hold copies of the keys' and values' projections.
        copies = getattr(module, "num_kv_head_replicas", 1)
        return _sections(name, tensor, 0, sizes, [rank, *[rank // copies] * (len(sizes) - 1)])
    if "RowParallelLinear" in kinds:
        return _sections(name, tensor, 1, [1], [rank])
    if "VocabParallelEmbedding" in kinds and len(tensor.shape) > 0:
        rows = module.shard_indices
        if len(tensor) == module.num_embeddings_per_partition:
            origin = (rows.org_vocab_start_index, *[0] * (tensor.dim() - 1))
            return [Shard(name, tensor[: rows.num_org_elements], origin)]
    if hasattr(module, "moe_config") and tensor.dim() == 3:
        rank = module.moe_config.tp_rank
        if field.startswith("w13"):
            return _sections(name, tensor, 1, [1, 1], [rank, rank])
        return _sections(name, tensor, 2, [1], [rank])
    if field in _ONE_ROW_FOR_EACH_HEAD:
        return _sections(name, tensor, 0, [1], [rank])
    return [Shard(name, tensor)]


def weight_shards(name: str, model: Any, tp_rank: int, hidden: list[str]) -> Iterator[Shard]:
    """This rank's weights. Layers whose weights cannot be read are added to `hidden`."""
    modules = dict(model.named_modules(prefix=name))
    for path, module in modules.items():
        tensors = _readable_tensors(module)
        if _hides_weights(module, tensors):
            hidden.append(path)
        # With LoRA switched on, a layer moves into a wrapper.
        plain_path = path.replace(".base_layer", "")
        parent = modules.get(plain_path.rpartition(".")[0])
        for field, tensor in tensors.items():
            try:
                yield from _shards(f"{plain_path}.{field}", tensor, module, parent, tp_rank)
            except AttributeError:
                yield Shard(f"{plain_path}.{field}", tensor)
