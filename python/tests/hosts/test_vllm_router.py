"""Prefillers and decoders behind `vllm-router`, with a store on a link of 100 MB/s."""

import contextlib
import http.client
import json
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import kvmesh
from support import PATIENCE, Processes, eventually, free_address
from vllm_engine import connector, needs_vllm, prompt
from vllm_server import Router, Server, needs_own_network, needs_router

pytestmark = [*needs_vllm, needs_own_network, needs_router]

REQUESTS, AT_ONCE, NEW_TOKENS = 100, 8, 4
PROMPTS = [prompt(seed, 100 + 3 * seed) for seed in range(REQUESTS)]
FAULT_AFTER = 30
TO_PREFILLER = {"do_remote_decode": True, "do_remote_prefill": False}
# The router retries only outside its prefill and decode mode, so the manual puts a second in front.
RETRYING = ["--retry-max-retries=15", "--disable-circuit-breaker"]
RETRYING += ["--health-check-endpoint=/liveness"]


@contextlib.contextmanager
def slow_link(address):
    """Limit what goes to and from one port to 100 MB/s."""
    port = address.split(":")[1]
    rules = ["qdisc add dev lo root handle 1: htb"]
    rules += ["class add dev lo parent 1: classid 1:1 htb rate 800mbit burst 256k quantum 65536"]
    rules += [
        f"filter add dev lo parent 1: protocol ip u32 match ip {end} {port} 0xffff flowid 1:1"
        for end in ("sport", "dport")
    ]
    subprocess.run(["tc", "-batch", "-"], input="\n".join(rules) + "\n", text=True, check=True)
    try:
        yield
    finally:
        subprocess.run(["tc", "qdisc", "del", "dev", "lo", "root"], check=True)


class Deployment:
    def __init__(self, stack, folder, model):
        self.stack, self.folder, store = stack, folder, free_address()
        stack.enter_context(slow_link(store))
        self.pool = stack.enter_context(Processes("256MiB", "--listen", store))
        self.client = stack.enter_context(kvmesh.Client(self.pool.address, timeout=PATIENCE))
        settings = {"transport": "tcp", "timeout": "5s", "handoff_timeout": "8s"}
        self.prefillers, self.decoders = (
            [
                stack.enter_context(Server(folder, model, transfer, max_model_len=2048))
                for transfer in [connector(self.pool.address, role, **settings)] * 2
            ]
            for role in ("kv_producer", "kv_consumer")
        )
        with Server(folder, model, None) as alone:
            self.expected = self.answers(alone.wait(), "alone")
        for server in self.prefillers + self.decoders:
            server.wait()

    def router(self, prefillers, decoders):
        flags = ["--vllm-pd-disaggregation", "--policy", "round_robin"]
        flags += ["--health-check-interval-secs=1"]
        flags += [it for server in prefillers for it in ("--prefill", server.url)]
        flags += [it for server in decoders for it in ("--decode", server.url)]
        return Router(self.folder, *flags)

    def answers(self, service, salt, fault=None):
        """The salt makes the prompts new. The fault comes while requests are under way."""

        def answer(at):
            if fault is not None and at == FAULT_AFTER:
                fault()
            return service.complete(PROMPTS[at], max_tokens=NEW_TOKENS, cache_salt=salt)

        with ThreadPoolExecutor(AT_ONCE) as threads:
            return list(threads.map(answer, range(REQUESTS)))

    def run(self, salt, fault=None):
        """Return how many requests the decoder got whole, and the prompt tokens it computed."""

        def counts():
            return (
                self.decoders[0].metric("kvmesh_handoffs_total", 'outcome="complete"'),
                self.decoders[0].metric("prompt_tokens_by_source_total", "local_compute"),
            )

        before, started = counts(), time.monotonic()
        with self.router(self.prefillers[:1], self.decoders[:1]) as router:
            assert self.answers(router.wait(), salt, fault) == self.expected
        whole, computed = (int(new - old) for new, old in zip(counts(), before, strict=True))
        print(f"{salt}: {whole} whole, {computed} tokens, {time.monotonic() - started:.0f} s")
        return whole, computed

    def hand_over(self, tokens, prefiller=0):
        options = {"max_tokens": 1, "kv_transfer_params": TO_PREFILLER}
        with self.prefillers[prefiller].request(tokens, **options) as response:
            return json.load(response)["kv_transfer_params"]

    def holds_nothing(self):
        blocks = self.client.with_options(namespace=self.decoders[0].namespace)
        time.sleep(1)
        return not any(it and it.held for it in blocks.stat_many(blocks.keys()).values)

    def check_recovered(self):
        """Handoffs are whole again, and no engine keeps a block."""
        decoder = self.decoders[0]

        def is_whole():
            before = decoder.metric("kvmesh_handoffs_total", "complete")
            tokens = prompt(time.time(), 300)
            decoder.complete(tokens, max_tokens=2, kv_transfer_params=self.hand_over(tokens))
            return decoder.metric("kvmesh_handoffs_total", "complete") > before

        eventually(is_whole)
        # A pause empties the engine's cache, which works only if no block has leaked.
        for server in self.prefillers + self.decoders:
            for path in ("/pause", "/resume") if server.process.is_alive() else ():
                server.open(path, {}).close()


@pytest.fixture(scope="module")
def deployment(model, tmp_path_factory):
    with contextlib.ExitStack() as stack:
        yield Deployment(stack, tmp_path_factory.mktemp("servers"), model())


def test_each_request_computes_one_prompt_token_twice(deployment):
    assert deployment.run("healthy") == (REQUESTS, REQUESTS)
    deployment.check_recovered()


def test_aborts_on_either_side_fail_no_other_request_and_leak_nothing(deployment):
    ended = threading.Event()

    def send_and_hang_up(server, tokens, params, seconds):
        body = {"model": "tiny", "prompt": tokens, "max_tokens": 200, "kv_transfer_params": params}
        with contextlib.closing(http.client.HTTPConnection(server.address)) as connection:
            headers = {"Content-Type": "application/json"}
            connection.request("POST", "/v1/completions", json.dumps(body), headers)
            time.sleep(seconds)

    def keep_aborting():
        aborts, prefiller, decoder = 0, deployment.prefillers[0], deployment.decoders[0]
        while not ended.is_set():
            aborts += 1
            seconds = 0.01 * 2 ** (aborts % 6)
            send_and_hang_up(prefiller, prompt(-aborts, 1500), TO_PREFILLER, seconds)
            tokens = prompt(1000 + aborts, 1500)
            send_and_hang_up(decoder, tokens, deployment.hand_over(tokens), seconds)
        return aborts

    with ThreadPoolExecutor(1) as thread:
        aborts = thread.submit(keep_aborting)
        try:
            assert deployment.run("aborts")[0] >= REQUESTS
        finally:
            ended.set()
        assert aborts.result() > 1
    deployment.check_recovered()


def test_a_full_pool_costs_recomputations(deployment):
    pinned = deployment.client.with_options(namespace="pinned")
    # Pins can take the space of held blocks only once the holds have lapsed.
    eventually(deployment.holds_nothing)
    for size in (8 << 20, 1 << 20, 64 << 10):
        with contextlib.suppress(kvmesh.errors.NoSpaceError):
            while True:
                pinned.put(f"{time.time()}", bytes(size), pin="hard")
    assert deployment.run("full")[0] == 0
    pinned.clear()
    deployment.check_recovered()


def test_a_dead_store_costs_recomputations(deployment):
    assert 0 < deployment.run("dead store", deployment.pool.kill_store)[0] < REQUESTS
    deployment.pool.restart("store")
    deployment.check_recovered()


@pytest.mark.parametrize("role", ["prefillers", "decoders"])
def test_a_dead_engine_fails_no_request_behind_a_router_that_retries(deployment, role):
    victim = getattr(deployment, role)[1]
    prefillers, decoders = (
        [it for it in servers if it.process.is_alive()]
        for servers in (deployment.prefillers, deployment.decoders)
    )
    with (
        deployment.router(prefillers, decoders) as inner,
        Router(deployment.folder, "--worker-urls", inner.wait().url, *RETRYING) as outer,
    ):
        assert deployment.answers(outer.wait(), role, victim.kill) == deployment.expected
        assert f"{victim.url}/v1/completions" in inner.log.read_text(), "none met the dead engine"
    deployment.check_recovered()
    eventually(deployment.holds_nothing)
