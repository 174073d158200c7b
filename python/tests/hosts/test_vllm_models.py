"""Every kind of attention, other tensor-parallel sizes, and a real model."""

import json

import pytest

import kvmesh
from vllm_engine import (
    HAS_GPU,
    Engine,
    EngineError,
    connector,
    families,
    kill_after_lookup,
    needs_vllm,
    prompt,
)

pytestmark = needs_vllm
needs_cpu = pytest.mark.skipif(HAS_GPU, reason="runs its ranks on the CPU")

REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LONG = prompt(tokens=1500)


@families("sliding", "full-and-sliding", "chunked", "qwen3-next")
def test_a_family_hits_and_survives_a_dead_store(pool, model, family):
    with Engine(model(family), connector(pool.address)) as engine:
        cold, resident = engine.generate(LONG), engine.generate(LONG)
        assert cold[0] == 0 and resident[0] > len(LONG) // 2
        engine.forget()
        assert engine.generate(LONG) == resident
        engine.forget()
        engine.call(kill_after_lookup, pool.store.pid)
        assert engine.generate(LONG)[1] == cold[1]


def test_a_window_whose_last_block_is_lost_is_computed_again_from_the_start(pool, model):
    with Engine(model("sliding"), connector(pool.address)) as engine:
        tokens = engine.generate()[1]
        engine.forget()
        engine.call(fail_the_next_load)
        assert engine.generate()[1] == tokens


def fail_the_next_load(_):
    from kvmesh.connectors._cache import Space

    load = Space.load

    def fail_once(self, keys, *arguments, **named):
        Space.load = load
        return [False] * len(keys)

    Space.load = fail_once


def test_recurrent_state_without_prefix_caching_is_refused_with_the_remedy(pool, model):
    engine = Engine(model("qwen3.5"), connector(pool.address), enable_prefix_caching=False)
    with engine, pytest.raises(EngineError, match="pass --enable-prefix-caching"):
        engine.started()


def test_pooling_that_needs_every_token_is_refused(pool, model):
    options = {"runner": "pooling", "pooler_config": {"pooling_type": "MEAN"}}
    options |= {"enable_prefix_caching": False, "max_num_batched_tokens": 4096}
    engine = Engine(model(), connector(pool.address), **options)
    with engine, pytest.raises(EngineError, match="pooling needs every token"):
        engine.started()


def stored(pool, engine):
    with kvmesh.Client(pool.address, namespace=engine.namespace) as client:
        keys = sorted(set(client.keys()) - {"identity"})
        return dict(zip(keys, client.get_many(keys).check(), strict=True))


def cached_blocks(model):
    """The bytes of each block that has been written since `forget`."""
    import torch

    caches = [it.kv_cache for it in model.modules() if torch.is_tensor(getattr(it, "kv_cache", 0))]
    blocks = torch.cat([cache.flatten(1) for cache in caches], 1)
    return {it.view(torch.uint8).numpy().tobytes() for it in blocks[(blocks != 1).any(1)]}


@needs_cpu
@pytest.mark.parametrize("family", ["llama", "one-kv-head", "qwen3.5"])
def test_one_rank_and_two_share_blocks_both_ways(pool, model, family):
    transfer = connector(pool.address)
    with (
        Engine(model(family), transfer) as one,
        Engine(model(family), transfer, tensor_parallel_size=2) as two,
    ):
        assert one.namespace == two.namespace
        turn = LONG
        # In the last turn, the blocks of both sizes make up one prefix.
        for writer, reader in ((one, two), (two, one), (one, two)):
            writer.generate(turn, new_tokens=2)
            resident = writer.generate(turn, new_tokens=2)
            reader.forget()
            assert reader.generate(turn, new_tokens=2) == resident
            assert resident[0] > len(turn) // 2
            turn = turn + prompt(len(turn), 1100)


@needs_cpu
def test_mla_is_stored_once_for_any_number_of_ranks(pool, model):
    transfer = connector(pool.address)
    with (
        Engine(model("mla"), transfer) as one,
        Engine(model("mla"), transfer, tensor_parallel_size=2) as two,
    ):
        for seed, (writer, reader) in enumerate(((one, two), (two, one))):
            before = stored(pool, writer)
            writer.generate(prompt(seed))
            written = {key: it for key, it in stored(pool, writer).items() if key not in before}
            assert {key.rpartition("/")[2] for key in written} == {"0of1"}
            reader.forget()
            assert reader.generate(prompt(seed))[0] == 1024
            # On the CPU, MLA's tokens differ after any prefix hit, so the bytes are compared.
            for rank in reader.method("apply_model", cached_blocks):
                assert set(written.values()) <= rank


@needs_cpu
def test_a_real_model_hits_and_another_dtype_misses(pool):
    transfer = connector(pool.address)
    with Engine(REAL_MODEL, transfer, dtype="float32") as engine:
        tokens = engine.generate()[1]
        engine.forget()
        assert engine.generate() == (1024, tokens)
    with Engine(REAL_MODEL, transfer, dtype="bfloat16") as engine:
        assert engine.generate()[0] == 0


@needs_cpu
def test_vllms_own_mooncake_connector_hits_through_the_drop_in(pool, model, tmp_path):
    settings = {
        "metadata_server": "P2PHANDSHAKE",
        "master_server_address": pool.address,
        "protocol": "tcp",
        "device_name": "",
        "mode": "standalone-store",
        "global_segment_size": 0,
    }
    (path := tmp_path / "mooncake.json").write_text(json.dumps(settings))
    transfer = {"kv_connector": "MooncakeStoreConnector", "kv_role": "kv_both"}
    variables = {"MOONCAKE_CONFIG_PATH": str(path)}
    with (
        Engine(model(), transfer, variables) as first,
        Engine(model(), transfer, variables) as second,
    ):
        cached, tokens = first.generate()
        assert cached == 0
        assert second.generate() == (1024, tokens)
