"""Two `vllm serve` instances under concurrent conversations, while the pool keeps failing."""

import contextlib
import itertools
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from support import Processes, eventually, pause
from vllm_engine import HAS_GPU, connector, needs_vllm, prompt
from vllm_server import Server

pytestmark = needs_vllm

CONVERSATIONS, TURNS = 8, 4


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
