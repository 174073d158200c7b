"""Unmodified routers act on what the connector announces."""

import contextlib
import json
import random

import pytest

from routing import Indexer, Pool, needs_indexer
from support import eventually, free_address
from vllm_engine import connector, needs_vllm, prompt
from vllm_server import Router, Server, needs_own_network, needs_router

# An engine publishes on every interface.
pytestmark = [*needs_vllm, needs_own_network]

BLOCK, BLOCKS = 128, 4
PROMPTS = [prompt(seed, BLOCKS * BLOCK + 10) for seed in range(40)]
# A prompt's blocks take 2 MiB, so the engine keeps about two.
SMALL_CACHE = {"block_size": BLOCK, "kv_cache_memory_bytes": 6 << 20, "max_model_len": 1024}


@pytest.fixture
def stack():
    with contextlib.ExitStack() as stack:
        yield stack


def start_engine(stack, folder, model, pool, host, **settings):
    address = free_address()
    events = {"enable_kv_cache_events": True, "endpoint": f"tcp://*:{address.split(':')[1]}"}
    transfer = connector(pool.address, host=host, **settings)
    server = Server(folder, model, transfer, kv_events_config=events, **SMALL_CACHE)
    server.events = f"tcp://{address}"
    return stack.enter_context(server)


@needs_router
@pytest.mark.parametrize("announce", [True, False])
def test_a_router_sends_the_next_turn_to_the_host_that_has_its_blocks(
    stack, tmp_path, model, announce
):
    hosts = ["left", "right"]
    pool = Pool(stack, tmp_path, "128MiB", hosts)
    engines = [start_engine(stack, tmp_path, model(), pool, it, announce=announce) for it in hosts]
    flags = ["--policy=kv_aware", f"--kv-event-block-size={BLOCK}", "--kv-event-model=tiny"]
    flags += [f"--kv-event-source={it.wait().url}={it.events}" for it in engines]
    router = Router(tmp_path, *flags, "--worker-urls", *(it.url for it in engines))
    stack.enter_context(router).wait()

    # The first turns are dealt out, so that a router with a favourite engine scores half.
    turns = [
        (at % 2, tokens + engines[at % 2].complete(tokens, max_tokens=4) + prompt(-at, 50))
        for at, tokens in enumerate(PROMPTS)
    ]
    random.Random(0).shuffle(turns)
    at_home = 0
    for home, tokens in turns:
        before = engines[home].metric("prompt_tokens_total")
        # The router credits no prefix to a request that has `return_token_ids`.
        body = {"model": "tiny", "prompt": tokens, "max_tokens": 1}
        with router.open("/v1/completions", body) as response:
            cached = json.load(response)["usage"]["prompt_tokens_details"]["cached_tokens"]
        assert cached == BLOCKS * BLOCK
        at_home += engines[home].metric("prompt_tokens_total") > before
    print(f"announce={announce}: {at_home} of {len(turns)} turns went to their blocks' host")
    assert (at_home >= 0.9 * len(turns)) == announce


@needs_indexer
def test_dynamo_credits_what_the_hosts_store_has_and_no_more(stack, tmp_path, model):
    pool = Pool(stack, tmp_path, "24MiB", ["own"])
    engine = start_engine(stack, tmp_path, model(), pool, "own").wait()
    indexer = Indexer(stack, engine.events, BLOCK)
    blocks = pool.client.with_options(namespace=engine.namespace)
    keys = []

    def run(tokens):
        """Note the keys that a prompt adds, in the order of their blocks."""
        with blocks.watch() as watch:
            engine.complete(tokens, max_tokens=1)
            added = (it.key for it in watch if it.kind == "stored" and it.key != "identity")
            keys.append([next(added) for _ in range(BLOCKS)])

    def stored_tokens():
        return [BLOCK * blocks.prefix_by_host(it).get("own", 0) for it in keys]

    def agree():
        credits = [indexer.credit(tokens) for tokens in PROMPTS[: len(keys)]]
        pairs = zip(credits, stored_tokens(), strict=True)
        return all(total == max(on_gpu, stored) for (on_gpu, total), stored in pairs)

    for tokens in PROMPTS[:8]:
        run(tokens)
    eventually(agree)
    assert indexer.credit(PROMPTS[0]) == (0, BLOCKS * BLOCK)

    for at, tokens in enumerate(PROMPTS[8:24]):
        if at == 4:
            pool.kill_leader()
            engine.complete(prompt(-1, 300), max_tokens=1)
            eventually(pool.client.status)
        run(tokens)
    eventually(agree)
    assert 0 in stored_tokens()

    # This tells routers to forget all of the engine's blocks.
    engine.open("/reset_prefix_cache", {}).close()
    engine.complete(prompt(tokens=10), max_tokens=1)
    eventually(lambda: indexer.credit(PROMPTS[23])[0] == 0 and agree())
    assert any(stored_tokens())

    # From here on the engine is idle, and takes no step in which it could publish.
    for number in range(40):
        pool.client.put(f"other/{number}", bytes(256 << 10), pin="hard")
    eventually(agree)
    assert any(stored_tokens())
    pool.stores["own"].kill()
    eventually(lambda: not any(indexer.credit(tokens)[1] for tokens in PROMPTS))
