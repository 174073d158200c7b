"""The time to the first token in real vLLM on one GPU, with each way of keeping KV.

    pip install . vllm mooncake-transfer-engine-cuda13
    python benches/first_token.py

The model has the shape of Llama 8B, random weights and CUDA graphs. Each way gets a new engine.
Before every warm request the GPU's cache is forgotten and overwritten, and the answer must equal
that of a hit in GPU memory. kvmesh's store is another process; Mooncake uses its fastest mode, a
page-locked segment inside the engine. It all runs in a network namespace with only loopback.
"""

import argparse
import contextlib
import json
import os
import re
import signal
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from cases import PATHS
from processes import KVMESH, Processes, isolate

WAYS = {
    "none": "No connector",
    "kvmesh": "kvmesh",
    "kvmesh-plain": "kvmesh, not packed",
    "kvmesh-in-process": "kvmesh, engine core in the caller's process",
    "offload": "vLLM's CPU offload, which shares nothing",
    "mooncake": "Mooncake",
}
POOL_BYTES = 24 << 30
ENGINE_SECONDS = 900
VARIABLES = {
    "DO_NOT_TRACK": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "HF_HUB_OFFLINE": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "VLLM_USE_FLASHINFER_SAMPLER": "0",
    # The benchmark sends the workers two functions.
    "VLLM_ALLOW_INSECURE_SERIALIZATION": "1",
}

Figures = dict[str, dict[str, list[float]]]
"""Times in milliseconds, by length of prompt and by kind of request."""


def kvmesh_transfer(processes: Processes, pool_bytes: int) -> dict[str, Any]:
    """Start a master and a store, and return the `kv_transfer_config` for them."""
    master = processes.kvmesh_master(sys.executable)
    processes.spawn([*KVMESH, "store", "--master", master, "--memory", pool_bytes])
    return {
        "kv_connector": "KvmeshConnector",
        "kv_connector_module_path": "kvmesh.connectors.vllm",
        "kv_role": "kv_both",
        "kv_load_failure_policy": "recompute",
        "kv_connector_extra_config": {"master": master},
    }


def start_pool(way: str, processes: Processes, folder: Path) -> tuple[Any, dict[str, str]]:
    """Start what a way needs, and return its `kv_transfer_config` and its variables."""
    if way == "none":
        return None, {}
    settings: dict[str, Any] = {"kv_role": "kv_both", "kv_load_failure_policy": "recompute"}
    if way == "offload":
        settings["kv_connector_extra_config"] = {"cpu_bytes_to_use": POOL_BYTES}
        return settings | {"kv_connector": "SimpleCPUOffloadConnector"}, {}
    if way == "mooncake":
        store = {
            "master_server_address": processes.mooncake_master(sys.executable),
            "metadata_server": "P2PHANDSHAKE",
            "protocol": "tcp",
            "device_name": "",
            "global_segment_size": POOL_BYTES,
            "local_buffer_size": 4 << 30,
        }
        (path := folder / "mooncake-settings.json").write_text(json.dumps(store))
        variables = PATHS["shm"].mooncake_variables | {"MOONCAKE_CONFIG_PATH": str(path)}
        return settings | {"kv_connector": "MooncakeStoreConnector"}, variables
    variables = {"VLLM_ENABLE_V1_MULTIPROCESSING": str(int(way != "kvmesh-in-process"))}
    transfer = kvmesh_transfer(processes, POOL_BYTES)
    if way == "kvmesh-plain":
        transfer["kv_connector_extra_config"]["encoding"] = "plain"
    return transfer, variables


def measure(way: str, options: argparse.Namespace, folder: Path) -> Figures:
    """Run one engine."""
    result, log_path = folder / f"{way}.json", folder / f"{way}.log"
    with log_path.open("wb") as log, Processes(log) as processes:
        transfer, variables = start_pool(way, processes, folder)
        engine = json.loads(options.engine_options.read_text()) if options.engine_options else {}
        job = {"tokens": options.tokens, "rounds": options.rounds, "result": str(result)}
        job["options"] = engine | {"kv_transfer_config": transfer}
        script = Path(__file__).with_name("first_token_engine.py")
        child = processes.spawn([sys.executable, script, json.dumps(job)], VARIABLES | variables)
        deadline = time.monotonic() + ENGINE_SECONDS
        while not result.exists() and child.poll() is None and time.monotonic() < deadline:
            time.sleep(0.1)
    if not result.exists():
        raise RuntimeError(f"{way} failed; see {log_path}")
    if seconds := re.search(
        r"identified the model in (\S+) s", log_path.read_text(errors="replace")
    ):
        print(f"{way}: identifying the model added {seconds[1]} s to the start", file=sys.stderr)
    return dict(json.loads(result.read_text()))


def report(results: dict[str, Figures], lengths: list[int]) -> str:
    """A Markdown table of medians."""

    def times(way: str, kind: str) -> list[float]:
        return [statistics.median(results[way][str(tokens)][kind]) for tokens in lengths]

    def ratios(first: list[float], second: list[float]) -> list[float]:
        return [ours / theirs for ours, theirs in zip(first, second, strict=True)]

    def beyond_resident(way: str) -> list[float]:
        # With a connector, a hit in GPU memory is itself slower, which would flatter it.
        pairs = zip(times(way, "warm"), times("none", "resident"), strict=True)
        return [warm - resident for warm, resident in pairs]

    rows = {}
    if "none" in results:
        rows["Computed again"] = [f"{it:,.0f}" for it in times("none", "cold")]
        rows["Already in GPU memory"] = [f"{it:,.0f}" for it in times("none", "resident")]
    pools = [way for way in results if way != "none"]
    rows |= {WAYS[way]: [f"{it:,.0f}" for it in times(way, "warm")] for way in pools}
    if {"kvmesh", "mooncake"} <= results.keys():
        shares = ratios(times("kvmesh", "warm"), times("mooncake", "warm"))
        rows["kvmesh / Mooncake"] = [f"{it:.2f}" for it in shares]
    if {"none", "kvmesh", "offload"} <= results.keys():
        shares = ratios(beyond_resident("kvmesh"), beyond_resident("offload"))
        rows["Time beyond a hit in GPU memory, kvmesh / offload"] = [f"{it:.2f}" for it in shares]
    for way in pools if "none" in results else ():
        costs = ratios(times(way, "cold"), times("none", "cold"))
        rows[f"Cold prefill while saving: {WAYS[way]}"] = [f"{it - 1:+.1%}" for it in costs]
    lines = [
        ["First token, ms", *(f"{it:,} tokens" for it in lengths)],
        ["---"] * (1 + len(lengths)),
    ]
    lines += [[title, *cells] for title, cells in rows.items()]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def main() -> None:
    """Measure each way in turn, and print the table."""
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--ways", nargs="+", choices=WAYS, default=[*WAYS])
    parser.add_argument("--tokens", nargs="+", type=int, default=[1000, 10_000, 32_000])
    parser.add_argument("--rounds", type=int, choices=range(1, 5), default=3)
    parser.add_argument("--engine-options", type=Path, help="a JSON file of further vLLM options")
    parser.add_argument("--out", type=Path, help="a folder for the logs and every sample")
    parser.add_argument("--isolated", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    isolate(options.isolated)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("terminated"))
    for name in [name for name in os.environ if name.startswith(("KVMESH_", "MC_"))]:
        del os.environ[name]

    folder = options.out or Path(tempfile.mkdtemp(prefix="kvmesh-first-token-"))
    folder.mkdir(parents=True, exist_ok=True)
    results = {}
    for way in options.ways:
        with contextlib.suppress(FileNotFoundError):
            (folder / f"{way}.json").unlink()
        try:
            results[way] = measure(way, options, folder)
        except RuntimeError as error:
            print(error, file=sys.stderr)
    print(report(results, options.tokens))
    sys.exit(len(results) < len(options.ways))


if __name__ == "__main__":
    main()
