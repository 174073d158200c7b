"""How soon after a prefill its decoder has the first token, beside an ordinary warm hit.

    pip install . vllm
    python benches/handoff.py

A prefiller and a decoder share one GPU, and are set up as in first_token.py. This program is their
proxy. It times the decoder from the prefiller's answer, when the last blocks have yet to be saved.
The decoder's cache is overwritten before each request. It must compute one token of the prompt,
and have the prefiller's likeliest next token among its five. A process page-locks each part of
the pool when it first uses that, so the pool is small, and is filled once before the timing starts.
"""

import argparse
import contextlib
import json
import multiprocessing
import os
import signal
import statistics
import sys
import tempfile
import time
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from first_token import VARIABLES, kvmesh_transfer
from processes import Processes, isolate

TO_PREFILLER = {"do_remote_decode": True, "do_remote_prefill": False}
KV_BYTES_PER_TOKEN = {"8B": 128 << 10, "tiny": 2 << 10}
POOL_PROMPTS = 4
WARM_UP_ROUNDS = 2


def serve(pipe: "Connection[Any, Any]") -> None:
    """Be an engine, and run the calls that come."""
    from first_token_engine import Engine

    options, longest, tiny = pipe.recv()
    with tempfile.TemporaryDirectory() as folder:
        engine = Engine(options, longest, folder, tiny)
        while True:
            method, *arguments = pipe.recv()
            pipe.send(getattr(engine, method)(*arguments))


class Remote:
    """An engine in another process."""

    def __init__(self, processes: Processes, *job: object) -> None:
        self._pipe, far = multiprocessing.Pipe()
        with far:
            command = [sys.executable, __file__, "--engine", far.fileno()]
            processes.spawn(command, VARIABLES, [far.fileno()])
        self._pipe.send(job)

    def call(self, method: str, *arguments: object) -> Any:
        """Call a method of its `Engine`."""
        self._pipe.send((method, *arguments))
        return self._pipe.recv()


def run_round(prefiller: Remote, decoder: Remote, tokens: int) -> dict[str, float]:
    """Return the milliseconds of a prefill, its handoff, and a warm hit on the same prompt."""
    prompt = prefiller.call("prompt", tokens)
    for engine in (prefiller, decoder):
        engine.call("forget")
    started = time.perf_counter()
    _, expected, params = prefiller.call("answer", prompt, TO_PREFILLER)
    prefilled = time.perf_counter()
    # With this, vLLM would report the prefiller's hit in place of the decoder's.
    params.pop("remote_prefill_cached_tokens", None)
    cached, likeliest, _ = decoder.call("answer", prompt, params)
    times = {"prefill": prefilled - started, "handoff": time.perf_counter() - prefilled}
    if cached != tokens - 1 or max(expected, key=expected.get) not in likeliest:
        raise SystemExit(f"the decoder got {cached} tokens and gave {likeliest}, not {expected}")
    decoder.call("forget")
    started = time.perf_counter()
    cached = decoder.call("answer", prompt)[0]
    times["warm"] = time.perf_counter() - started
    if cached < tokens // 2:
        raise SystemExit(f"a warm request found only {cached} of {tokens} tokens")
    return {kind: 1e3 * seconds for kind, seconds in times.items()}


def measure(options: argparse.Namespace, processes: Processes) -> dict[int, list[dict[str, float]]]:
    """Start the pool and both engines, and return the rounds by length of prompt."""
    longest = max(options.tokens)
    prompt_bytes = longest * KV_BYTES_PER_TOKEN["tiny" if options.tiny else "8B"]
    transfer = kvmesh_transfer(processes, POOL_PROMPTS * prompt_bytes)
    engine: dict[str, Any] = {"gpu_memory_utilization": 0.4, "kv_transfer_config": transfer}
    if options.tiny:
        engine |= {"gpu_memory_utilization": 0.05, "kv_cache_memory_bytes": 64 << 20}
        engine |= {"enforce_eager": True}
    if options.engine_options:
        engine |= json.loads(options.engine_options.read_text())
    job = engine, max(longest, 8192), options.tiny
    prefiller, decoder = Remote(processes, *job), Remote(processes, *job)
    for _ in range(POOL_PROMPTS):
        run_round(prefiller, decoder, longest)
    rounds = range(WARM_UP_ROUNDS + options.rounds)
    return {
        tokens: [run_round(prefiller, decoder, tokens) for _ in rounds][WARM_UP_ROUNDS:]
        for tokens in options.tokens
    }


def main() -> None:
    """Measure, and print a Markdown table of medians."""
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--tokens", nargs="+", type=int, default=[1000, 10_000])
    parser.add_argument("--rounds", type=int, choices=range(1, 10), default=7)
    parser.add_argument("--tiny", action="store_true", help="a model that a CPU can run")
    parser.add_argument("--engine-options", type=Path, help="a JSON file of further vLLM options")
    parser.add_argument("--out", type=Path, help="a folder for the log and every sample")
    parser.add_argument("--isolated", action="store_true", help=argparse.SUPPRESS)
    parser.add_argument("--engine", type=int, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.engine is not None:
        with contextlib.suppress(EOFError):
            serve(Connection(options.engine))
        return
    isolate(options.isolated)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("terminated"))
    for name in [name for name in os.environ if name.startswith("KVMESH_")]:
        del os.environ[name]

    folder = options.out or Path(tempfile.mkdtemp(prefix="kvmesh-handoff-"))
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "handoff.log").open("wb") as log, Processes(log) as processes:
        try:
            results = measure(options, processes)
        except (EOFError, ConnectionError):
            sys.exit(f"an engine failed; see {log.name}")
    (folder / "handoff.json").write_text(json.dumps(results))
    print("| Tokens | Prefill, ms | First token after it, ms | Warm hit, ms | Ratio |")
    print("|---|---|---|---|---|")
    for tokens, rounds in results.items():
        prefill, handoff, warm = (
            statistics.median(it[kind] for it in rounds) for kind in ("prefill", "handoff", "warm")
        )
        print(
            f"| {tokens:,} | {prefill:,.0f} | {handoff:,.0f} | {warm:,.0f} | {handoff / warm:.2f} |"
        )


if __name__ == "__main__":
    main()
