"""The short suite, which CI runs: a plain hit, a hybrid hit, and misses for changed weights."""

import shutil

import pytest

import kvmesh
from kvmesh.connectors import explain
from vllm_engine import (
    Engine,
    EngineError,
    connector,
    in_child,
    kill_after_lookup,
    needs_vllm,
    prompt,
)
from vllm_models import change_one_weight

pytestmark = needs_vllm


def test_equal_weights_hit_from_any_folder_and_a_dead_store_costs_a_recomputation(
    pool, model, tmp_path
):
    elsewhere = shutil.copytree(model(), tmp_path / "elsewhere")
    transfer = connector(pool.address)
    tuned = {"max_model_len": 2048, "max_num_seqs": 4, "served_model_name": "other", "seed": 7}
    with (
        Engine(model(), transfer) as first,
        Engine(f"{elsewhere}/", transfer, **tuned) as second,
    ):
        cached, tokens = first.generate()
        assert cached == 0
        assert second.generate() == (1024, tokens)
        second.forget()
        second.call(kill_after_lookup, pool.store.pid)
        assert second.generate()[1] == tokens
        assert "Recovered from KV load failure" in second.log


def test_a_model_with_recurrent_state_hits_in_each_turn(pool, model):
    transfer, folder = connector(pool.address), model("qwen3.5")
    with Engine(folder, transfer) as first, Engine(folder, transfer) as second:
        turn = prompt(tokens=1500)
        for writer, reader in ((first, second), (second, first)):
            writer.generate(turn)
            # A hit in the engine's own cache resumes from the same state, so it rounds alike.
            resident = writer.generate(turn)
            assert resident[0] > len(turn) // 2
            reader.forget()
            assert reader.generate(turn) == resident
            turn += resident[1] + prompt(1, 1000)


def test_other_weights_at_the_same_path_miss(pool, model, tmp_path):
    folder, transfer = shutil.copytree(model(), tmp_path / "model"), connector(pool.address)
    with Engine(folder, transfer) as first, kvmesh.Client(pool.address) as client:
        first.generate()
        in_child(change_one_weight, folder, "model.layers.0.mlp.down_proj.weight")
        with (
            Engine(folder, transfer) as changed,
            Engine(folder, transfer, load_format="dummy") as dummy,
        ):
            for engine in (changed, dummy):
                assert engine.generate()[0] == 0
                assert list(explain(client, first.namespace, engine.namespace)) == ["weights"]


def rename_a_field_of_requests():
    from vllm.v1.request import Request

    create = Request.__init__

    def create_and_rename(self, *arguments, **named):
        create(self, *arguments, **named)
        self.preemptions = vars(self).pop("num_preemptions")

    Request.__init__ = create_and_rename


def test_a_version_that_lacks_something_is_refused_at_the_start(pool, model):
    engine = Engine(model(), connector(pool.address), prepare=rename_a_field_of_requests)
    with engine, pytest.raises(EngineError, match=r"lacks Request\.num_preemptions.*0\.35"):
        engine.started()
