"""The CPU operators that vLLM 0.35 calls and the kernels of 0.32 lack.

They keep a batch's books, and compute nothing of the model. Sampling is greedy only.
"""

from typing import Any

import torch


def _token_places(slots: Any, row_starts: Any) -> tuple[Any, Any]:
    """For each token of a batch: its request's slot, and its place among that request's tokens."""
    counts = row_starts[: len(slots) + 1].diff().long()
    firsts = row_starts[: len(slots)].repeat_interleave(counts)
    return slots.long().repeat_interleave(counts), torch.arange(len(firsts)) - firsts


def prepare_prefill_inputs_cpu(*arguments: Any) -> None:
    """Copy each prompt's scheduled tokens into the batch, and note the one that comes next."""
    batch, next_tokens, slots, row_starts, tokens, prompt_ends, computed = arguments
    owners, places = _token_places(slots, row_starts)
    in_prompt = computed[owners] < prompt_ends[owners]
    owners, places = owners[in_prompt], places[in_prompt]
    batch[in_prompt.nonzero()[:, 0]] = tokens[owners, computed[owners] + places].to(batch.dtype)
    for slot, count in zip(slots.tolist(), row_starts.diff().tolist(), strict=False):
        if (end := computed[slot] + count) < prompt_ends[slot]:
            next_tokens[..., slot] = tokens[slot, end]


def prepare_pos_seq_lens_cpu(*arguments: Any) -> None:
    """Fill in each token's position and each request's length."""
    slots, row_starts, computed, positions, lengths = arguments
    owners, places = _token_places(slots, row_starts)
    positions[: len(owners)] = computed[owners] + places
    lengths.zero_()[: len(slots)] = computed[slots.long()] + row_starts[: len(slots) + 1].diff()


def combine_sampled_and_draft_tokens_cpu(*arguments: Any) -> Any:
    """Feed decoding requests their last sample, and return the rows whose logits are wanted."""
    batch, slots, samples, row_starts, lengths, prompt_ends = arguments[:6]
    last_rows, slots = row_starts[1 : len(slots) + 1].long() - 1, slots.long()
    decoding = lengths[: len(slots)] > prompt_ends[slots]
    batch[last_rows[decoding]] = samples[slots[decoding]].flatten().to(batch.dtype)
    return last_rows


def post_update_cpu(*arguments: Any) -> None:
    """Append a step's samples to their requests."""
    slots, computed, last, _, samples, accepted, rejected, row_starts, tokens, ends = arguments
    scheduled = [0] * len(slots) if row_starts is None else row_starts.diff().tolist()
    for row in (slots >= 0).nonzero()[:, 0].tolist():
        slot, new = int(slots[row]), samples[row, : accepted[row]]
        computed[slot] += scheduled[row] - rejected[row]
        if len(new) > 0:
            tokens[slot, ends[slot] : ends[slot] + len(new)] = new
            last[slot] = new[-1]
            ends[slot] += len(new)


def gather_block_table_cpu(table: Any, gathered: Any, slots: Any, used: Any, _: int) -> None:
    """Put the requests' block tables in the batch's order."""
    is_used = torch.arange(table.shape[1]) < used[slots.long(), None]
    gathered[: len(slots)] = table[slots.long()] * is_used


def compute_slot_mapping_cpu(*arguments: Any) -> None:
    """Say where in the cache each token's KV goes."""
    table, mapping, slots, row_starts, positions, block_tokens, is_enabled, nowhere = arguments
    mapping[:] = nowhere
    if is_enabled:
        owners, _ = _token_places(slots, row_starts)
        positions = positions[: len(owners)]
        blocks = table[owners, positions // block_tokens].long()
        mapping[: len(owners)] = blocks * block_tokens + positions % block_tokens


def gumbel_sample_cpu(logits: Any, *_: Any) -> Any:
    """Pick the likeliest tokens, whatever the temperature."""
    return torch.argmax(logits, dim=-1)


def apply_logit_bias_cpu(*_: Any) -> None:
    """Leave the logits alone. Only vLLM's warm-up asks for a bias."""
