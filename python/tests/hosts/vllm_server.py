"""`vllm serve` and `vllm-router`, each in processes of its own."""

import contextlib
import importlib.util
import json
import multiprocessing
import os
import re
import signal
import sys
import time
import urllib.request

import pytest

from support import free_address, has_only_loopback
from vllm_engine import HAS_GPU, PROCESSES, default_options

NEW_TOKENS = 48
START_SECONDS = 900

needs_router = pytest.mark.skipif(
    importlib.util.find_spec("vllm_router") is None,
    reason="needs vllm-router: run scripts/test-hosts",
)
needs_own_network = pytest.mark.skipif(
    not has_only_loopback(),
    reason="needs a network of its own, with only loopback: run scripts/test-hosts",
)


def _run(log, main, arguments):
    os.setpgid(0, 0)
    for descriptor in (1, 2):
        os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND), descriptor)
    main(arguments)


def _serve(arguments):
    os.environ.update(VLLM_SERVER_DEV_MODE="1", VLLM_CPU_OMP_THREADS_BIND="nobind")
    if not HAS_GPU:
        # The engine core and the worker would each import vLLM again.
        fork = multiprocessing.get_context("fork")
        multiprocessing.get_context = lambda *_: fork
    from vllm.entrypoints.cli.main import main

    sys.argv = ["vllm", "serve", *arguments]
    main()


def execute(arguments):
    os.execv(arguments[0], arguments)


class Service:
    """An HTTP server. It starts in the background, so that several can start at once."""

    def __init__(self, folder, address, main, arguments):
        self.address, self.url = address, f"http://{address}"
        self.log = folder / f"{address}.log"
        self.log.touch()
        self.process = PROCESSES.Process(target=_run, args=(self.log, main, arguments))
        self.process.start()

    def __enter__(self):
        return self

    def __exit__(self, kind, *_):
        if kind is not None:
            print("\n".join(line[:300] for line in self.log.read_text().splitlines()[-40:]))
        self.kill()

    def kill(self):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.kill()
        self.process.join()

    def wait(self):
        deadline = time.monotonic() + START_SECONDS
        while self.process.is_alive() and time.monotonic() < deadline:
            with contextlib.suppress(OSError), self.open("/health"):
                return self
            time.sleep(0.5)
        pytest.fail("the server did not start")

    def open(self, path, body=None):
        data = None if body is None else json.dumps(body).encode()
        headers = {"Content-Type": "application/json"}
        request = urllib.request.Request(f"{self.url}{path}", data, headers)
        return urllib.request.urlopen(request, timeout=START_SECONDS)

    def request(self, tokens, **options):
        body = {"model": "tiny", "prompt": tokens, "temperature": 0, "max_tokens": NEW_TOKENS}
        return self.open(
            "/v1/completions", body | {"ignore_eos": True, "return_token_ids": True} | options
        )

    def complete(self, tokens, **options):
        with self.request(tokens, **options) as response:
            return json.load(response)["choices"][0]["token_ids"]

    def abort(self, tokens, after_first_token):
        with self.request(tokens, stream=True, max_tokens=500) as response:
            if after_first_token:
                response.readline()


def _listen_flags(address):
    host, port = address.split(":")
    return ["--host", host, "--port", port]


class Server(Service):
    def __init__(self, folder, model, transfer, **options):
        address = free_address()
        options = default_options(model) | options | {"served_model_name": "tiny"}
        options |= {"kv_transfer_config": transfer} if transfer else {}
        arguments = [str(model), *_listen_flags(address), "--enable-prompt-tokens-details"]
        for name, value in options.items():
            flag = f"--{name.replace('_', '-')}"
            if value is not False:
                arguments += [flag] if value is True else [flag, json.dumps(value).strip('"')]
        super().__init__(folder, address, _serve, arguments)

    @property
    def namespace(self):
        return re.findall(r"kvmesh namespace '(.+?)' comes from", self.log.read_text())[-1]

    def metric(self, name, label=""):
        with self.open("/metrics") as response:
            lines = re.findall(rf"^vllm:{name}{{(.*)}} (\S+)$", response.read().decode(), re.M)
        assert lines, f"there is no series {name}"
        return sum(float(value) for labels, value in lines if label in labels)


class Router(Service):
    def __init__(self, folder, *flags):
        address, metrics_port = free_address(), free_address().split(":")[1]
        command = [sys.executable, "-m", "vllm_router.launch_router", *_listen_flags(address)]
        command += ["--prometheus-host", "127.0.0.1", "--prometheus-port", metrics_port]
        command += ["--worker-startup-check-interval", "1"]
        super().__init__(folder, address, execute, [*command, *flags])
