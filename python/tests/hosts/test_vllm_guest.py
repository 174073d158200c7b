"""The connector neither stalls its engine nor disturbs its GPU."""

import signal
import threading
import time

import pytest

from support import PATIENCE, pause
from vllm_engine import HAS_GPU, Engine, connector, core_of, generate, needs_vllm, prompt

pytestmark = needs_vllm
needs_gpu = pytest.mark.skipif(not HAS_GPU, reason="needs a GPU")


def step_until_one_ends(llm, requests):
    """Start requests for these numbers of tokens, and return the first to end."""
    from vllm import SamplingParams

    for name, (tokens, new_tokens) in requests.items():
        sampling = SamplingParams(temperature=0, max_tokens=new_tokens, ignore_eos=True)
        llm.llm_engine.add_request(name, {"prompt_token_ids": tokens}, sampling)
    while not (ended := [it.request_id for it in llm.llm_engine.step() if it.finished]):
        pass
    return ended


def test_a_request_is_served_while_another_waits_for_a_hung_master(pool, model):
    with Engine(model(), connector(pool.address, lookup_timeout="1h")).started() as engine:
        pause(pool.master)
        # A prompt shorter than a block has nothing to look up.
        requests = {"waiting": (prompt(), 1), "short": (prompt(tokens=5), 50)}
        assert engine.call(step_until_one_ends, requests) == ["short"]
        pool.master.send_signal(signal.SIGCONT)
        assert engine.call(step_until_one_ends, {}) == ["waiting"]


def test_a_reset_does_not_wait_for_a_hung_store(pool, model):
    transfer = connector(pool.address, timeout="1h", transport="tcp")
    with Engine(model(), transfer) as engine:
        engine.generate()
        pause(pool.store)
        engine.generate(prompt(1), wait=False)
        started = time.monotonic()
        assert engine.method("reset_prefix_cache")
        assert time.monotonic() - started < PATIENCE


def steps_in_a_second_of_loading(llm):
    from kvmesh.connectors._cache import Space

    load, scheduler, steps = Space.load, core_of(llm).scheduler, []

    def slow_load(*arguments, **named):
        first, started = scheduler.current_step, time.monotonic()
        time.sleep(1)
        steps.append((scheduler.current_step - first) / (time.monotonic() - started))
        return load(*arguments, **named)

    Space.load = slow_load
    assert generate(llm, prompt())[0] == 1024
    return steps[0]


def test_an_engine_in_the_callers_process_yields_the_gil_while_it_only_waits(pool, model):
    with Engine(model(), connector(pool.address)) as engine:
        engine.generate()
        engine.forget()
        # Each such step blocks for a millisecond. Without that, the loop hardly ever lets go.
        assert engine.call(steps_in_a_second_of_loading) <= 1010


@needs_gpu
@pytest.mark.parametrize("extensible", [True, False])
def test_sleep_and_wake_keep_the_hits(pool, model, extensible):
    options = {"enable_extensible_kv_cache": extensible, "enable_sleep_mode": True}
    if extensible:
        options |= {"kv_cache_memory_bytes": None, "gpu_memory_utilization": 0.1}
    with Engine(model("llama-bf16"), connector(pool.address), **options) as engine:
        engine.generate(wait=False)
        resident = engine.generate(wait=False)
        assert ("Extended KV cache" in engine.log) == extensible
        engine.method("sleep", 1)
        engine.method("wake_up")
        assert engine.generate() == resident

        engine.method("sleep", 2)
        engine.method("wake_up", ["weights"])
        path = str(model("llama-bf16", 1))
        engine.method("collective_rpc", "reload_weights", kwargs={"weights_path": path})
        engine.method("wake_up", ["kv_cache"])
        assert engine.generate()[0] == 0
        resident = engine.generate()
        engine.forget()
        assert engine.generate() == resident


def load_during_a_capture(llm):
    """Hold a load back until a capture has begun, and the capture open until the load has ended."""
    import torch

    from kvmesh.connectors.vllm._mover import Mover

    load, capturing, loaded = Mover._load, threading.Event(), threading.Event()
    graph, number, step = torch.cuda.CUDAGraph(), torch.zeros(1, device="cuda"), llm.llm_engine.step
    submitted = threading.Event()

    def held_load(*arguments):
        submitted.set()
        capturing.wait()
        try:
            return load(*arguments)
        finally:
            loaded.set()

    def step_and_capture():
        outputs = step()
        if submitted.is_set() and not capturing.is_set():
            with torch.cuda.graph(graph):
                number.add_(1)
                capturing.set()
                assert loaded.wait(PATIENCE)
                number.add_(1)
        return outputs

    Mover._load, llm.llm_engine.step = held_load, step_and_capture
    answer = generate(llm, prompt())
    graph.replay()
    return answer, number.item()


@needs_gpu
def test_a_load_and_a_graph_capture_do_not_notice_each_other(pool, model):
    with Engine(model("llama-bf16"), connector(pool.address)) as engine:
        engine.generate()
        resident = engine.generate()
        engine.forget()
        assert engine.call(load_during_a_capture) == (resident, 2)
        assert "KV load failure" not in engine.log
