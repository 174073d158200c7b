"""One engine of first_token.py, which passes its job as JSON."""

import json
import random
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
from vllm import LLM, SamplingParams
from vllm.config import KVTransferConfig

LLAMA_8B = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "dtype": "bfloat16",
    "num_hidden_layers": 32,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128_256,
    "max_position_embeddings": 131_072,
}
TINY = LLAMA_8B | {
    "num_hidden_layers": 2,
    "hidden_size": 256,
    "intermediate_size": 256,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": 2000,
}
KV_BYTES_PER_TOKEN = 128 << 10
CHUNK_TOKENS = 8192
WARM_REQUESTS_PER_ROUND = 2
RESET_ATTEMPTS = 500


def randomize_weights(model: Any) -> None:
    """With vLLM's dummy weights, which are tiny, wrong KV would give the same answer."""
    torch.manual_seed(1)
    for tensor in model.parameters():
        mean, deviation = (1, 0.01) if tensor.dim() == 1 else (0, 0.02)
        tensor.data.normal_(mean, deviation)


def overwrite_cache(model: Any) -> None:
    """Make sure that the right KV can come only from outside the GPU."""
    for layer in model.model.layers:
        layer.self_attn.attn.kv_cache.fill_(1)
    if torch.cuda.is_available():
        torch.cuda.synchronize()


class Engine:
    """An `LLM` that times its requests."""

    def __init__(
        self, options: dict[str, Any], longest: int, folder: str, tiny: bool = False
    ) -> None:
        shape: dict[str, Any] = TINY if tiny else LLAMA_8B
        Path(folder, "config.json").write_text(json.dumps(shape))
        self._vocabulary = range(1000, min(100_000, shape["vocab_size"]))
        transfer = options.pop("kv_transfer_config")
        defaults = {
            "load_format": "dummy",
            "skip_tokenizer_init": True,
            "disable_log_stats": False,
            "max_model_len": longest + 256,
            "max_num_seqs": 16,
            "gpu_memory_utilization": 0.5,
            "max_num_batched_tokens": CHUNK_TOKENS,
            "kv_cache_memory_bytes": 4 * longest * KV_BYTES_PER_TOKEN,
            "kv_transfer_config": transfer and KVTransferConfig(**transfer),
        }
        self.has_pool = transfer is not None
        self._llm = LLM(folder, **defaults | options)
        self._llm.apply_model(randomize_weights)
        self._random = random.Random(0)

    def prompt(self, tokens: int) -> list[int]:
        """A prompt that shares no block with any other."""
        return self._random.choices(self._vocabulary, k=tokens)

    def answer(self, prompt: list[int], params: object = None) -> tuple[int, dict[int, float], Any]:
        """Return the cached tokens, the likeliest next ones, and any `kv_transfer_params`."""
        sampling = SamplingParams(temperature=0, max_tokens=1, logprobs=5, detokenize=False)
        if params is not None:
            sampling.extra_args = {"kv_transfer_params": params}
        [output] = self._llm.generate({"prompt_token_ids": prompt}, sampling, use_tqdm=False)
        likeliest = {token: it.logprob for token, it in output.outputs[0].logprobs[0].items()}
        return output.num_cached_tokens, likeliest, output.kv_transfer_params

    def first_token(self, prompt: list[int]) -> tuple[float, object]:
        """Return the milliseconds, and what must be equal among hits."""
        started = time.perf_counter()
        answer = self.answer(prompt)
        return 1e3 * (time.perf_counter() - started), answer

    def forget(self) -> None:
        """Wait for the saves, and empty the GPU's cache."""
        for _ in range(RESET_ATTEMPTS):
            # Some connectors see that a save has ended only while the engine has a request.
            self.first_token(self.prompt(1))
            time.sleep(0.05)
            if self._llm.reset_prefix_cache():
                self._llm.apply_model(overwrite_cache)
                return
        raise SystemExit("the connector never gave its blocks back")

    def run_round(self, tokens: int, times: dict[str, list[float]]) -> None:
        """Time a new prompt cold, in GPU memory, and from the pool."""
        prompt = self.prompt(tokens)
        times.setdefault("cold", []).append(self.first_token(prompt)[0])
        elapsed, expected = self.first_token(prompt)
        times.setdefault("resident", []).append(elapsed)
        for _ in range(WARM_REQUESTS_PER_ROUND * self.has_pool):
            self.forget()
            elapsed, answer = self.first_token(prompt)
            if answer != expected:
                raise SystemExit(f"a warm request gave {answer}, and not {expected}")
            times.setdefault("warm", []).append(elapsed)
        self.forget()


def main(options: dict[str, Any], tokens: list[int], rounds: int, result: str) -> None:
    """Warm up, measure, and write the samples."""
    figures: dict[int, dict[str, list[float]]] = {length: {} for length in tokens}
    with tempfile.TemporaryDirectory() as folder:
        engine = Engine(options, max(*tokens, CHUNK_TOKENS), folder)
        engine.run_round(CHUNK_TOKENS + 100, {})
        for length in tokens * rounds:
            engine.run_round(length, figures[length])
    (partial := Path(f"{result}.part")).write_text(json.dumps(figures))
    partial.rename(result)


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
