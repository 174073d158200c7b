"""Two `vllm serve` instances under concurrent conversations, while the pool keeps failing."""

import contextlib
import itertools
import json
import os
import re
import signal
import subprocess
import sys
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import pytest

from support import Processes, eventually, free_address, pause
from vllm_engine import HAS_GPU, connector, default_options, needs_vllm, prompt

pytestmark = needs_vllm

CONVERSATIONS, TURNS, NEW_TOKENS = 8, 4, 48
START_SECONDS = 900


class Server:
    def __init__(self, folder, model, transfer, **options):
        self.address = free_address()
        self.log = folder / f"{self.address}.log"
        options = default_options(model) | options | {"served_model_name": "tiny"}
        options |= {"kv_transfer_config": transfer} if transfer else {}
        host, port = self.address.split(":")
        command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", str(model)]
        command += ["--host", host, "--port", port, "--enable-prompt-tokens-details"]
        for name, value in options.items():
            flag = f"--{name.replace('_', '-')}"
            if value is not False:
                command += [flag] if value is True else [flag, json.dumps(value).strip('"')]
        variables = {"VLLM_SERVER_DEV_MODE": "1", "VLLM_CPU_OMP_THREADS_BIND": "nobind"}
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                command, env=os.environ | variables, stdout=log, stderr=log, process_group=0
            )

    def __enter__(self):
        return self

    def __exit__(self, kind, *_):
        if kind is not None:
            print("\n".join(line[:300] for line in self.log.read_text().splitlines()[-40:]))
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()

    def wait(self):
        deadline = time.monotonic() + START_SECONDS
        while self.process.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(OSError), self.open("/health"):
                return
            time.sleep(0.5)
        pytest.fail("the server did not start")

    def open(self, path, body=None):
        data = None if body is None else json.dumps(body).encode()
        headers = {"Content-Type": "application/json"}
        request = urllib.request.Request(f"http://{self.address}{path}", data, headers)
        return urllib.request.urlopen(request, timeout=START_SECONDS)

    def _request(self, tokens, **options):
        body = {"model": "tiny", "prompt": tokens, "temperature": 0, "max_tokens": NEW_TOKENS}
        return self.open(
            "/v1/completions", body | {"ignore_eos": True, "return_token_ids": True} | options
        )

    def complete(self, tokens):
        with self._request(tokens) as response:
            return json.load(response)["choices"][0]["token_ids"]

    def abort(self, tokens, after_first_token):
        with self._request(tokens, stream=True, max_tokens=500) as response:
            if after_first_token:
                response.readline()

    def metric(self, name, label=""):
        with self.open("/metrics") as response:
            lines = re.findall(rf"^vllm:{name}{{(.*)}} (\S+)$", response.read().decode(), re.M)
        assert lines, f"there is no series {name}"
        return sum(float(value) for labels, value in lines if label in labels)


def converse(servers, seed, aborts=False):
    """Each turn goes to the other server, which can get the history only from the pool."""
    tokens, answers = prompt(seed, 600), []
    for turn in range(TURNS):
        server = servers[(seed + turn) % len(servers)]
        if aborts:
            server.abort(tokens + prompt(-seed, 300), after_first_token=turn % 2)
        answers.append(server.complete(tokens))
        tokens = tokens + answers[-1] + prompt(seed * 100 + turn, 190)
    return answers


def run_round(servers, serial, fault=None, aborts=False):
    seeds = range(1 + serial * CONVERSATIONS, 1 + (serial + 1) * CONVERSATIONS)
    with ThreadPoolExecutor(CONVERSATIONS) as threads:
        answers = threads.map(lambda seed: converse(servers, seed, aborts), seeds)
        if fault is not None:
            loads = sum(it.metric("kvmesh_load_seconds_count") for it in servers)
            eventually(
                lambda: sum(it.metric("kvmesh_load_seconds_count") for it in servers) > loads
            )
            fault()
        return list(answers)


def test_the_tokens_are_those_of_an_engine_with_no_connector(model, tmp_path):
    with contextlib.ExitStack() as stack:
        pool = stack.enter_context(Processes("512MiB"))
        transfer = connector(pool.address, lookup_timeout="2s", timeout="3s", transport="tcp")
        # Room for two or three conversations, so that vLLM has to preempt.
        small = {"block_size": 32, "num_gpu_blocks_override": 96, "max_model_len": 2560}
        if HAS_GPU:
            # The tokens must not depend on which requests share a batch.
            stack.enter_context(pytest.MonkeyPatch.context()).setenv("TRITON_F32_DEFAULT", "ieee")
        plain, *servers = (
            stack.enter_context(Server(tmp_path, model(), it, **small))
            for it in (None, transfer, transfer)
        )
        for server in (plain, *servers):
            server.wait()
        rounds = itertools.count()

        def check(fault=None, aborts=False):
            serial = next(rounds)
            assert run_round(servers, serial, fault, aborts) == run_round([plain], serial)

        def total(*series):
            return sum(server.metric(*series) for server in servers)

        def hits_again():
            before, tokens = total("kvmesh_hit_tokens_total"), prompt(1000 + next(rounds))
            for server in servers:
                server.complete(tokens)
            return total("kvmesh_hit_tokens_total") > before

        check()
        assert total("kvmesh_hit_tokens_total", 'source="host"') > CONVERSATIONS * 600
        assert total("prompt_tokens_cached_by_source_total", 'source="host"') > 0
        assert total("kvmesh_loaded_bytes_total", 'transport="tcp"') > 0
        assert total("kvmesh_save_seconds_count") > 0
        check(aborts=True)
        for name in ("store", "master"):
            check(lambda name=name: pause(getattr(pool, name)), aborts=True)
            getattr(pool, name).send_signal(signal.SIGCONT)
            eventually(hits_again)
            check(getattr(pool, name).kill)
            pool.restart(name)
            eventually(hits_again)
        assert total("num_preemptions_total") > 0
        assert total("kvmesh_failures_total") > 0
        assert total("kvmesh_dropped_blocks_total") > 0

        # A pause empties the engine's cache, which works only if no block has leaked.
        for server in servers:
            for path in ("/pause", "/resume"):
                server.open(path, {}).close()
        eventually(hits_again)
