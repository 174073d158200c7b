import importlib.util
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import kvmesh
from support import PATIENCE, Processes

pytestmark = [
    pytest.mark.timeout(1800),
    pytest.mark.skipif(
        importlib.util.find_spec("vllm") is None, reason="needs vLLM: run scripts/test-hosts"
    ),
]


def run_engine(transfer, engine=None, environment=None, **options):
    """Return the answers of a new vLLM process, and its log."""
    job = json.dumps({"transfer": transfer, "engine": engine or {}, **options})
    done = subprocess.run(
        [sys.executable, Path(__file__).with_name("vllm_engine.py"), job],
        env=os.environ | {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"} | (environment or {}),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    assert done.returncode == 0, done.stdout[-6000:]
    return json.loads(done.stdout.partition("ANSWERS")[2].splitlines()[0]), done.stdout


def native(address):
    return {
        "kv_connector": "KvmeshConnector",
        "kv_connector_module_path": "kvmesh.connectors.vllm",
        "kv_load_failure_policy": "recompute",
        "kv_connector_extra_config": {"master": address, "lookup_timeout": PATIENCE},
    }


def test_a_second_engine_hits_another_dtype_misses_and_a_dead_store_is_recomputed():
    with Processes("256MiB") as cluster:
        [first], _ = run_engine(native(cluster.address))
        [other_dtype], _ = run_engine(native(cluster.address), {"dtype": "bfloat16"})
        (second, after_fault), log = run_engine(
            native(cluster.address), doomed_store=cluster.store.pid
        )
    assert [first["cached"], other_dtype["cached"], second["cached"]] == [0, 0, 1024]
    assert first["tokens"] == second["tokens"] == after_fault["tokens"]
    assert "Recovered from KV load failure: 1 request(s) rescheduled (1024 tokens" in log


def test_vllms_own_mooncake_connector_hits_through_the_drop_in(tmp_path):
    with kvmesh.LocalCluster("256MiB") as cluster:
        config = {
            "metadata_server": "P2PHANDSHAKE",
            "master_server_address": cluster.address,
            "protocol": "tcp",
            "device_name": "",
            "mode": "standalone-store",
            "global_segment_size": 0,
        }
        (path := tmp_path / "mooncake.json").write_text(json.dumps(config))
        environment = {"MOONCAKE_CONFIG_PATH": str(path)}
        transfer = {"kv_connector": "MooncakeStoreConnector"}
        [first], [second] = (run_engine(transfer, environment=environment)[0] for _ in range(2))
    assert [first["cached"], second["cached"]] == [0, 1024]
    assert first["tokens"] == second["tokens"]


def test_a_model_with_full_and_sliding_layers_hits_and_survives_a_dead_store():
    layers = ["full_attention", "sliding_attention"] * 15
    hybrid = {"hf_overrides": {"layer_types": layers, "sliding_window": 256}}
    with Processes("256MiB") as cluster:
        [first], _ = run_engine(native(cluster.address), hybrid)
        with kvmesh.Client(cluster.address) as client:
            # Eight blocks of 128 tokens, in each of two block tables.
            assert client.status()["objects"] == 16
        (second, after_fault), _ = run_engine(
            native(cluster.address), hybrid, doomed_store=cluster.store.pid
        )
    assert [first["cached"], second["cached"]] == [0, 1024]
    assert first["tokens"] == second["tokens"] == after_fault["tokens"]
