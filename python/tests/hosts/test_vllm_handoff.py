"""A prefiller and a decoder, with the test as their proxy."""

import time

import pytest

import kvmesh
from support import PATIENCE, Processes, eventually
from vllm_engine import (
    HAS_GPU,
    Engine,
    connector,
    core_of,
    families,
    finish_saves,
    generate_with,
    in_child,
    needs_vllm,
    prompt,
)
from vllm_models import write_adapter

pytestmark = needs_vllm

TO_PREFILLER = {"do_remote_decode": True, "do_remote_prefill": False}


def prefill(engine, tokens, **options):
    return engine.call(generate_with, tokens, TO_PREFILLER, new_tokens=1, **options)[2]


def decode(engine, tokens, params, **options):
    """Return how many of the prompt's tokens the decoder computed, and the new ones."""
    cached, new, _ = engine.call(generate_with, tokens, params, **options)
    return len(tokens) - cached, new


def alone(engine, tokens, **options):
    """What an engine answers when it computes the whole prompt."""
    cached, new, _ = engine.call(generate_with, tokens, {}, salt=f"{time.time()}", **options)
    assert cached == 0
    engine.call(finish_saves)
    return new


def continued(engine, tokens, new_tokens=8):
    """Add the engine's own next token to a prompt, and return that with the tokens that follow.
    The engine has then computed the last one by itself, as a decoder does, so both round alike."""
    first, *others = alone(engine, tokens, new_tokens=new_tokens + 1)
    return [*tokens, first], others


def block_tokens(llm):
    return core_of(llm).scheduler.block_size


def delay_saves(_, seconds):
    from kvmesh.connectors._cache import Space

    save = Space.undelayed = getattr(Space, "undelayed", Space.save)
    Space.save = lambda *arguments: time.sleep(seconds) or save(*arguments)


def patient(pool, role="kv_both", **settings):
    return connector(pool.address, role, **{"handoff_timeout": PATIENCE} | settings)


@families("llama", "full-and-sliding", "chunked", "qwen3.5")
def test_the_decoder_computes_one_token_of_any_prompt(pool, model, family):
    with (
        Engine(model(family), patient(pool, "kv_producer")) as prefiller,
        Engine(model(family), patient(pool, "kv_consumer")) as decoder,
    ):
        block = prefiller.call(block_tokens)
        prefiller.call(delay_saves, 0.05)
        # Of those, 769 ends a chunk of attention, and 2049 and 2300 take two steps.
        for length in (2, 40, block, block + 1, block + 2, 769, 2049, 2300):
            tokens, expected = continued(prefiller, prompt(length, length - 1))
            computed, new = decode(decoder, tokens, prefill(prefiller, tokens))
            assert (length, computed, new) == (length, 1, expected)
        # The next turn builds on what each engine has kept, and then on the pool alone.
        for forgets in (False, True):
            tokens, expected = continued(prefiller, tokens + new + prompt(len(tokens), 300))
            for engine in (prefiller, decoder) if forgets else ():
                engine.forget()
            hit, _, params = prefiller.call(generate_with, tokens, TO_PREFILLER, new_tokens=1)
            assert hit >= 2300 - block
            computed, new = decode(decoder, tokens, params)
            assert (computed, new) == (1, expected)


@pytest.mark.skipif(HAS_GPU, reason="runs its ranks on the CPU")
@pytest.mark.parametrize("family", ["llama", "qwen3.5"])
def test_one_rank_and_two_hand_over_both_ways(pool, model, family):
    with (
        Engine(model(family), patient(pool)) as one,
        Engine(model(family), patient(pool), tensor_parallel_size=2) as two,
    ):
        for seed, (prefiller, decoder) in enumerate(((one, two), (two, one))):
            tokens, expected = continued(one, prompt(seed, 1500), new_tokens=2)
            handed = decode(decoder, tokens, prefill(prefiller, tokens), new_tokens=2)
            assert handed == (1, expected)


def test_a_tail_is_loaded_only_for_its_own_prompt_salt_and_adapter(pool, model, tmp_path):
    adapters = [(f"a{seed}", seed, str(tmp_path / f"a{seed}")) for seed in (1, 2)]
    for _, seed, folder in adapters:
        in_child(write_adapter, folder, seed)
    options = {"enable_lora": True, "max_lora_rank": 8}
    folder = model("llama-bf16")
    with Engine(folder, patient(pool), **options) as engine:
        tokens = prompt(tokens=50)
        params = prefill(engine, tokens, salt="ours", adapter=adapters[0])
        engine.call(finish_saves)
        assert decode(engine, tokens, params, salt="ours", adapter=adapters[0])[0] == 1
        other = [*tokens[:20], tokens[20] + 1, *tokens[21:]]
        assert decode(engine, other, params, salt="ours", adapter=adapters[0])[0] == 50
        assert decode(engine, tokens, params, salt="theirs", adapter=adapters[0])[0] == 50
        assert decode(engine, tokens, params, salt="ours", adapter=adapters[1])[0] == 50
        assert decode(engine, tokens, params, salt="ours")[0] == 50
        assert "answered for another prompt" in engine.log
        ours = params["kvmesh"]
        for wrong in (7, {}, ours | {"ranks": "1"}, ours | {"ranks": 0}, ours | {"namespace": []}):
            assert decode(engine, tokens, params | {"kvmesh": wrong})[0] == 50
        assert "python -m kvmesh.connectors" in engine.log
        assert "did not arrive" not in engine.log, "it waited for a tail that nobody saves"


def flood(address):
    """Put four times the pool's size."""
    with kvmesh.Client(address, timeout=PATIENCE) as client:
        for _ in range(16):
            keys = [f"{time.time()}/{at}" for at in range(16)]
            client.put_many(keys, [bytes(512 << 10)] * len(keys)).check()


def test_blocks_outlast_eviction_until_the_decoder_comes_and_then_go(model):
    with (
        Processes("32MiB") as pool,
        Engine(model(), patient(pool, hold="15s")) as engine,
        kvmesh.Client(pool.address, namespace=engine.namespace) as client,
    ):
        params = prefill(engine, prompt())
        engine.call(finish_saves)
        engine.forget()
        flood(pool.address)
        assert decode(engine, prompt(), params)[0] == 1
        engine.call(finish_saves)
        keys = list({*client.keys()} - {"identity"})
        eventually(lambda: not any(it and it.held for it in client.stat_many(keys).values))
        eventually(lambda: flood(pool.address) or not any(client.exists(keys)))


def test_a_decoder_stops_waiting_for_a_dead_prefiller_and_keeps_what_came(pool, model):
    with Engine(model(), patient(pool, handoff_timeout="2s")) as decoder:
        tokens = prompt(tokens=1030)
        with Engine(model(), patient(pool)) as prefiller:
            prefiller.generate(tokens[:520])
            prefiller.call(delay_saves, PATIENCE)
            params = prefill(prefiller, tokens)
        assert decode(decoder, tokens, params) == (1030 - 512, alone(decoder, tokens))
        assert "did not arrive within handoff_timeout" in decoder.log
        decoder.forget()


def test_in_a_multi_connector_it_leaves_the_proxy_to_the_others_unless_told(pool, model):
    def several(*children):
        extra = {"connectors": list(children)}
        return {"kv_connector": "MultiConnector", "kv_role": "kv_both"} | {
            "kv_connector_extra_config": extra
        }

    # Two answers would stop the engine.
    transfer = several(patient(pool, namespace="other"), patient(pool, handoff=True))
    with Engine(model(), transfer) as engine:
        params = prefill(engine, prompt(tokens=50))
        assert decode(engine, prompt(tokens=50), params)[0] == 1
