"""Starts kvmesh, a prefiller, a decoder and vllm-router on this host, and asks them a question.

pip install . vllm vllm-router
python examples/prefill_decode.py [--model MODEL] [--serve] [flags for both `vllm serve`]
"""

import argparse
import contextlib
import json
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from pathlib import Path
from typing import Any

QUESTION = "The lighthouse keeper lit the lamp and wrote in the log. " * 40 + "Who lit the lamp?"
STOP_SECONDS = 20


class Programs(contextlib.ExitStack):
    """Python programs that log to a folder, and end when this is left."""

    def __init__(self) -> None:
        super().__init__()
        self.logs = Path(tempfile.mkdtemp(prefix="kvmesh-prefill-decode-"))
        self._running: dict[str, subprocess.Popen[bytes]] = {}

    def start(self, name: str, *command: object) -> None:
        """Run a module."""
        with (self.logs / f"{name}.log").open("wb") as log:
            arguments = [sys.executable, "-m", *map(str, command)]
            process = subprocess.Popen(arguments, stdout=log, stderr=log, process_group=0)
        self._running[name] = process
        self.callback(self._stop, process)

    @staticmethod
    def _stop(process: subprocess.Popen[bytes]) -> None:
        process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(STOP_SECONDS)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)

    def pause(self) -> None:
        """Wait a moment, and exit if a program has."""
        time.sleep(0.5)
        for name, process in self._running.items():
            if process.poll() is not None:
                sys.exit(f"the {name} has stopped; see {self.logs / name}.log")

    def wait_for(self, port: int) -> None:
        """Wait until a server is healthy."""
        while True:
            with contextlib.suppress(OSError):
                fetch(port, "/health")
                return
            self.pause()


def free_port() -> int:
    """A loopback port that nothing listens on."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        return int(server.getsockname()[1])


def fetch(port: int, path: str, body: Any = None) -> str:
    """Get a page from this host, or post JSON to it."""
    data, headers = body and json.dumps(body).encode(), {"Content-Type": "application/json"}
    request = urllib.request.Request(f"http://127.0.0.1:{port}{path}", data, headers)
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as response:
        return str(response.read().decode())


def start(programs: Programs, options: argparse.Namespace, flags: list[str]) -> dict[str, int]:
    """Start all four, and return the ports of the two engines."""
    master = f"127.0.0.1:{free_port()}"
    programs.start("pool", "kvmesh", "up", "--listen", master, "--memory", options.memory)
    ports = {"prefiller": free_port(), "decoder": free_port()}
    for name, port in ports.items():
        # Both engines are set up alike. The router gives them their roles.
        transfer = {
            "kv_connector": "KvmeshConnector",
            "kv_connector_module_path": "kvmesh.connectors.vllm",
            "kv_role": "kv_both",
            "kv_load_failure_policy": "recompute",
            "kv_connector_extra_config": {"master": master},
        }
        programs.start(
            name,
            *("vllm.entrypoints.cli.main", "serve", options.model),
            *("--host", "127.0.0.1", "--port", port, "--gpu-memory-utilization", 0.4),
            *("--kv-transfer-config", json.dumps(transfer), *flags),
        )
    for port in ports.values():
        programs.wait_for(port)
    programs.start(
        "router",
        *("vllm_router.launch_router", "--host", "127.0.0.1", "--port", options.port),
        *("--prometheus-host", "127.0.0.1", "--prometheus-port", free_port()),
        *("--vllm-pd-disaggregation", "--kv-connector", "nixl"),
        *("--prefill", f"http://127.0.0.1:{ports['prefiller']}"),
        *("--decode", f"http://127.0.0.1:{ports['decoder']}"),
    )
    programs.wait_for(options.port)
    return ports


def main() -> None:
    """Ask, and show how much of the prompt each engine computed."""
    parser = argparse.ArgumentParser(
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--memory", default="1GiB", help="the size of kvmesh's pool")
    parser.add_argument("--port", type=int, default=free_port(), help="the router's")
    parser.add_argument("--serve", action="store_true", help="keep serving until Ctrl-C")
    options, flags = parser.parse_known_args()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("terminated"))
    with contextlib.suppress(KeyboardInterrupt), Programs() as programs:
        print(f"Starting, with logs in {programs.logs}", flush=True)
        ports = start(programs, options, flags)
        question = {"messages": [{"role": "user", "content": QUESTION}], "max_tokens": 16}
        question |= {"model": options.model, "temperature": 0}
        answer = json.loads(fetch(options.port, "/v1/chat/completions", question))
        print(f"Answer: {answer['choices'][0]['message']['content']}")
        total = answer["usage"]["prompt_tokens"]
        for name, port in ports.items():
            series = r'prompt_tokens_by_source_total{.*"local_compute".*} (\S+)'
            computed = sum(map(float, re.findall(series, fetch(port, "/metrics"))))
            print(f"The {name} computed {computed:.0f} of the prompt's {total} tokens")
        if options.serve:
            print(f"Serving on http://127.0.0.1:{options.port}/v1", flush=True)
        while options.serve:
            programs.pause()


if __name__ == "__main__":
    main()
