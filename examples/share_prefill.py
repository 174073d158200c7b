"""One process prefills a prompt and stores its KV; another loads it and decodes the same tokens.

pip install . torch transformers
python examples/share_prefill.py
"""

import argparse
import hashlib
import multiprocessing
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache

import kvmesh

BLOCK_TOKENS = 64
NEW_TOKENS = 16
STORY = "The lighthouse keeper climbed the stairs, lit the lamp and wrote in the log. "


class Answer(NamedTuple):
    """What one process generated, and how."""

    loaded_tokens: int
    first_token_seconds: float
    tokens: list[int]
    text: str


def block_keys(prompt: list[int]) -> list[str]:
    """Name each whole block by all tokens up to its end. The last token is left out, because
    running it is what yields the first new one."""
    keys, digest = [], hashlib.sha256()
    for end in range(BLOCK_TOKENS, len(prompt), BLOCK_TOKENS):
        digest.update(str(prompt[end - BLOCK_TOKENS : end]).encode())
        keys.append(digest.hexdigest())
    return keys


def load(client: kvmesh.Client, keys: list[str], model: Any) -> Any:
    """Return a cache with as much of the prompt as the store has."""
    config = model.config
    block = (config.num_hidden_layers, 2, config.num_key_value_heads, BLOCK_TOKENS, config.head_dim)
    with client.lookup(keys) as found:
        blocks = torch.empty(found.prefix, *block, dtype=model.dtype, device=model.device)
        arrived = client.get_many_into(keys[: found.prefix], list(blocks)).prefix
    cache = DynamicCache(config=config)
    if arrived > 0:
        for layer, (k, v) in enumerate(blocks[:arrived].permute(1, 2, 3, 0, 4, 5).flatten(3, 4)):
            cache.update(k[None], v[None], layer)
    return cache


def store(client: kvmesh.Client, keys: list[str], cache: Any) -> None:
    """Store each block straight from the model's tensors, as one piece for each head."""
    heads = [head for layer in cache.layers for head in (*layer.keys[0], *layer.values[0])]
    firsts = range(0, len(keys) * BLOCK_TOKENS, BLOCK_TOKENS)
    client.put_many(keys, [[it[at : at + BLOCK_TOKENS] for it in heads] for at in firsts]).check()


def serve(master: str, name: str, prompt_tokens: int) -> Answer:
    """Answer the prompt as a serving engine would: load, compute the rest, store."""
    tokenizer = AutoTokenizer.from_pretrained(name)
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    model.to("cuda" if torch.cuda.is_available() else "cpu")
    prompt = tokenizer(STORY * (prompt_tokens // 8 + 1)).input_ids[: prompt_tokens + 1]
    keys = block_keys(prompt)

    def next_token(tokens: list[int], cache: Any) -> int:
        inputs = torch.tensor([tokens], device=model.device)
        return int(model(inputs, past_key_values=cache, logits_to_keep=1).logits[0, -1].argmax())

    with kvmesh.Client(master, namespace=f"{name}/float32") as client, torch.inference_mode():
        # The first run of a model is slow in either process.
        next_token(prompt[:8], None)
        started = time.perf_counter()
        cache = load(client, keys, model)
        loaded = cache.get_seq_length()
        tokens = [next_token(prompt[loaded:], cache)]
        seconds = time.perf_counter() - started
        while len(tokens) < NEW_TOKENS:
            tokens.append(next_token(tokens[-1:], cache))
        store(client, keys, cache)
    return Answer(loaded, seconds, tokens, tokenizer.decode(tokens))


def main() -> int:
    """Serve the same prompt from two processes, one after the other."""
    parser = argparse.ArgumentParser(description="Share a prompt's KV between two processes.")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, default=2048, help="the length of the prompt")
    options = parser.parse_args()
    if options.tokens < BLOCK_TOKENS:
        parser.error(f"--tokens must be at least one block of {BLOCK_TOKENS}")

    answers = []
    with kvmesh.LocalCluster("1GiB") as cluster:
        for role in ("prefill", "decode"):
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                job = process.submit(serve, cluster.address, options.model, options.tokens)
                answers.append(answer := job.result())
            print(
                f"{role:7} process: loaded {answer.loaded_tokens:5} tokens, "
                f"first token after {answer.first_token_seconds * 1000:6.0f} ms: {answer.text!r}"
            )
    if answers[1].loaded_tokens == 0 or answers[0].tokens != answers[1].tokens:
        print("the second process missed, or decoded other tokens", file=sys.stderr)
        return 1
    print(f"Both decoded the same {NEW_TOKENS} tokens.")
    return 0


if __name__ == "__main__":
    sys.exit(main())
