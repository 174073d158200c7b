"""Blocks are shared exactly when engines would compute the same KV."""

import os
import shutil
import subprocess
import sys

import pytest

import kvmesh
from kvmesh.connectors import explain
from support import free_address
from vllm_engine import Engine, connector, core_of, in_child, needs_vllm, prompt
from vllm_models import write_adapter, write_vision_model

pytestmark = needs_vllm


def differences(pool, first, second):
    with kvmesh.Client(pool.address) as client:
        return explain(client, first.namespace, second.namespace)


def test_the_longest_context_separates_long_rope_models_and_a_command_says_so(pool, model):
    transfer, folder = connector(pool.address), model("longrope")
    with (
        Engine(folder, transfer, max_model_len=2048) as short,
        Engine(folder, transfer, max_model_len=4096) as long,
    ):
        first, second = short.generate(), long.generate()
        assert (first[0], second[0]) == (0, 0)
        assert first[1] != second[1]
        command = [sys.executable, "-m", "kvmesh.connectors", "--master", pool.address]
        answer = subprocess.check_output([*command, short.namespace, long.namespace], text=True)
        assert "model_config.max_model_len: 2048 != 4096\n" in answer


@pytest.fixture(scope="module")
def vision_model(tmp_path_factory):
    in_child(write_vision_model, folder := tmp_path_factory.mktemp("vision"))
    return folder


def test_images_that_vllm_only_numbers_are_not_mistaken_for_each_other(pool, vision_model):
    options = {"skip_tokenizer_init": False, "enable_prefix_caching": False}
    for angle in (0, 90):
        with Engine(
            vision_model, connector(pool.address), mm_processor_cache_gb=0, **options
        ) as engine:
            assert engine.generate(image_angle=angle)[0] == 0


def change_the_vision_tower(model):
    model.vision_tower.vision_model.embeddings.patch_embedding.weight.data.mul_(-1)


def reset_the_encoder_cache(llm):
    core_of(llm).reset_encoder_cache()


def test_embeddings_of_earlier_weights_stay_out_of_the_pool(pool, vision_model):
    with Engine(vision_model, connector(pool.address), skip_tokenizer_init=False) as engine:
        engine.generate(image_angle=0)
        engine.method("apply_model", change_the_vision_tower)
        engine.forget()
        engine.generate(image_angle=0)
        engine.call(reset_the_encoder_cache)
        engine.forget()
        cached, tokens = engine.generate(image_angle=0)
        assert cached == 0
        engine.forget()
        assert engine.generate(image_angle=0) == (1152, tokens)


def hide_the_weights():
    from kvmesh.connectors.vllm import _settings

    _settings.weights_out_of_reach = lambda _: ["the experts"]


def test_an_engine_that_cannot_read_its_weights_shares_only_under_a_name(pool, model):
    plain, named = connector(pool.address), connector(pool.address, identity="experts-v1")
    with Engine(model(), plain, prepare=hide_the_weights) as engine:
        assert "shares no blocks" in engine.started().log
    with Engine(model(), named, prepare=hide_the_weights) as engine:
        tokens = engine.generate()[1]
        engine.call(pause_and_resume)
        assert engine.generate() == (1024, tokens)
        # This call could have changed them.
        engine.forget()
        assert engine.generate()[0] == 0


def test_the_image_processors_settings_separate_engines(pool, vision_model):
    transfer, options = connector(pool.address), {"skip_tokenizer_init": False}
    with (
        Engine(vision_model, transfer, **options) as plain,
        Engine(
            vision_model, transfer, mm_processor_kwargs={"do_normalize": False}, **options
        ) as raw,
    ):
        first, second = plain.generate(image_angle=0), raw.generate(image_angle=0)
        assert (first[0], second[0]) == (0, 0)
        assert first[1] != second[1]
        plain.forget()
        cached, tokens = plain.generate(image_angle=0)
        assert cached >= 1024 and tokens == first[1]


def test_a_setting_that_we_do_not_know_separates_engines_unless_they_are_named(pool, model):
    unknown = {"additional_config": {"new_rotation": 2}}
    plain, named = connector(pool.address), connector(pool.address, identity="tiny-v1")
    with Engine(model(), plain) as first, Engine(model(), plain, **unknown) as second:
        assert [first.generate()[0], second.generate()[0]] == [0, 0]
        assert list(differences(pool, first, second)) == ["additional_config.new_rotation"]
    with Engine(model(), named) as first, Engine(model(), named, **unknown) as second:
        assert [first.generate()[0], second.generate()[0]] == [0, 1024]
        assert "/tiny-v1/" in second.namespace
        # The name stands for the weights that the engine started with.
        second.call(write_weights_directly)
        assert second.generate()[0] == 0


def test_equal_weights_hit_from_another_hugging_face_cache(pool, model, tmp_path):
    def engine(cache, commit):
        repository = tmp_path / cache / "models--kvmesh--tiny"
        shutil.copytree(model(), repository / "snapshots" / commit)
        (repository / "refs").mkdir()
        (repository / "refs/main").write_text(commit)
        return Engine("kvmesh/tiny", connector(pool.address), prepare=UseCache(tmp_path / cache))

    with engine("first", "a" * 40) as first, engine("second", "b" * 40) as second:
        tokens = first.generate()[1]
        assert second.generate() == (1024, tokens)


class UseCache:
    """The variable for this is read on import, which is before an engine's process is forked."""

    def __init__(self, folder):
        self.folder = folder

    def __call__(self):
        from huggingface_hub import constants

        constants.HF_HUB_CACHE = os.fspath(self.folder)


def reload(engine, folder):
    engine.method("collective_rpc", "reload_weights", kwargs={"weights_path": str(folder)})


def write_weights_directly(llm):
    """As a trainer in the same process does."""
    model = core_of(llm).model_executor.driver_worker.get_model()
    model.model.layers[0].input_layernorm.weight.data.mul_(-1)
    assert llm.reset_prefix_cache()


def test_weights_reloaded_in_place_move_one_replica_to_their_own_blocks(pool, model):
    transfer = connector(pool.address)
    with (
        Engine(model(), transfer) as moving,
        Engine(model(), transfer) as old,
        Engine(model(seed=1), transfer) as new,
    ):
        before, after = moving.generate()[1], new.generate()[1]
        assert before != after
        reload(moving, model(seed=1))
        assert moving.method("reset_prefix_cache", reset_connector=True)
        assert moving.generate() == (1024, after)
        assert moving.namespace == new.namespace

        _, fresh = moving.generate(prompt(1))
        assert old.generate() == (1024, before)
        assert old.generate(prompt(1))[0] == 0
        assert new.generate(prompt(1)) == (1024, fresh)

        # With no reset, vLLM builds on its old blocks. The result must stay out of the pool.
        reload(moving, model())
        longer = prompt() + prompt(2, 600)
        assert moving.generate(longer)[0] == 1024
        assert old.generate(longer)[0] == 1024
        assert "call reset_prefix_cache" in moving.log


def test_adapters_count_by_content(pool, model, tmp_path):
    path, copy = str(tmp_path / "adapter"), str(tmp_path / "copy")
    in_child(write_adapter, path, 0)
    shutil.copytree(path, copy)
    transfer, options = connector(pool.address), {"enable_lora": True, "dtype": "bfloat16"}
    with (
        Engine(model(), transfer, **options) as first,
        Engine(model(), transfer, **options) as second,
    ):
        first.generate(adapter=("sql", 1, path))
        old = first.generate(adapter=("sql", 1, path))
        assert second.generate()[0] == 0
        assert second.generate(adapter=("renamed", 5, copy)) == old

        in_child(write_adapter, path, 1)
        cached, new = second.generate(adapter=("sql", 1, path))
        assert cached == 0 and new != old[1]
        # The first engine has the old adapter in memory, until it is told to read the files again.
        first.forget()
        assert first.generate(adapter=("sql", 1, path)) == old
        first.forget()
        new = second.generate(adapter=("sql", 1, path))
        assert first.generate(adapter=("sql", 1, path, None, True)) == new


def pause_and_resume(llm):
    core_of(llm).pause_scheduler()
    core_of(llm).resume_scheduler()


@pytest.mark.parametrize("role", ["kv_both", "kv_consumer"])
def test_a_pause_or_reset_of_one_replica_harms_no_other(pool, model, role):
    with (
        Engine(model(), connector(pool.address)) as steady,
        Engine(model(), connector(pool.address, role)) as pausing,
    ):
        tokens = steady.generate()[1]
        pausing.generate(prompt(1), new_tokens=1, wait=False)
        pausing.call(pause_and_resume)
        assert pausing.method("reset_prefix_cache", reset_connector=True)
        steady.forget()
        assert steady.generate() == pausing.generate() == (1024, tokens)
        assert steady.generate(prompt(1))[0] == (1024 if role == "kv_both" else 0)


def test_an_engine_starts_serves_and_pauses_with_no_master(model):
    with Engine(model(), connector(free_address(), lookup_timeout="1s")) as engine:
        assert engine.generate(wait=False)[0] == 0
        engine.call(pause_and_resume)
        assert engine.generate()[0] == 0
        assert "WARNING" in next(it for it in engine.log.splitlines() if "cache miss" in it)
