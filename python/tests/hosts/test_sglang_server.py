"""Whole SGLang servers, on the GPU if there is one and otherwise on the CPU."""

import contextlib
import itertools
import json
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec

import pytest

if find_spec("sglang") is None:
    pytest.skip("needs SGLang: run scripts/test-hosts", allow_module_level=True)

import torch
from safetensors.torch import save_file

import kvmesh
from kvmesh.connectors import explain
from routing import Indexer, needs_indexer
from sglang_server import (
    ON_GPU,
    PAGE,
    PROMPT_PAGES,
    Server,
    layer_wise,
    linker,
    prompt,
    save_model,
    storage,
)
from support import PATIENCE, eventually, free_address, pause

pytestmark = pytest.mark.timeout(1200)

PROMPT = prompt(0)
UNIFIED = ["--hicache-storage-key-scheme=unified", "--hicache-storage-head-partition=1"]
EXPERTS = {
    "family": "qwen3_moe",
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 128,
}


@pytest.fixture
def model(tmp_path):
    save_model(tmp_path / "model")
    return tmp_path / "model"


@pytest.fixture
def serve(pool, tmp_path):
    servers = []

    def serve(connector, model, *arguments, **settings):
        settings = {"master": pool.address, "lookup_timeout": PATIENCE} | settings
        log = tmp_path / f"server-{len(servers)}.log"
        servers.append(Server(log, model, *connector(settings), *arguments))
        return servers[-1]

    yield serve
    for server in servers:
        server.stop()
        print(server.log()[-8000:])


def compute_and_save(server, tokens=PROMPT, **options):
    """Return the answers with no cache and with SGLang's own, which may round differently."""
    cold, warm = server.generate(tokens, **options), server.generate(tokens, **options)
    assert (cold.cached_pages, warm.cached_pages) == (0, PROMPT_PAGES)
    server.flush()
    return cold, warm


def save_changed_model(folder):
    model = save_model(folder)
    model.model.layers[0].mlp.down_proj.weight.data[-1, -1] += 1
    model.save_pretrained(folder)


def differences(pool, *namespaces):
    with kvmesh.Client(pool.address) as client:
        eventually(
            lambda: all("identity" in client.with_options(namespace=it) for it in namespaces)
        )
        return list(explain(client, *namespaces))


@pytest.mark.parametrize(
    ("connector", "metric"),
    [
        (linker, "linker_load_tokens_total"),
        (layer_wise, "linker_load_tokens_total"),
        (storage, "prefetch_pgs_sum"),
    ],
)
def test_a_server_with_equal_weights_in_another_folder_hits(
    serve, model, tmp_path, connector, metric
):
    copy = shutil.copytree(model, tmp_path / "copy")
    writer = serve(connector, model)
    reader = serve(connector, f"{copy}/", "--enable-metrics", "--max-total-tokens=4096")
    _, warm = compute_and_save(writer)
    assert reader.generate(PROMPT) == warm
    loaded = PROMPT_PAGES * (1 if connector is storage else PAGE)
    eventually(lambda: reader.metric(metric) == loaded)

    # Requests at once, each of which has one part in the store and one in neither cache.
    prompts = [prompt(seed) for seed in range(1, 5)]
    longer = [it + prompt(9)[:100] for it in prompts]
    for tokens in prompts:
        writer.generate(tokens)
    writer.flush()
    with ThreadPoolExecutor() as threads:
        answers = list(threads.map(reader.generate, longer))
    assert [it.cached_pages for it in answers] == [PROMPT_PAGES] * 4
    # In bfloat16, the shape of a batch can change the tokens.
    if not ON_GPU:
        computed = [writer.generate(it, cache_salt="cold") for it in longer]
        assert [it.tokens for it in answers] == [it.tokens for it in computed]


@pytest.mark.parametrize("connector", [linker, storage])
def test_one_changed_weight_at_the_same_path_misses(serve, pool, model, connector):
    first = serve(connector, model)
    compute_and_save(first)
    save_changed_model(model)
    second = serve(connector, model)
    assert second.generate(PROMPT).cached_pages == 0
    assert differences(pool, *first.namespaces(), *second.namespaces()) == ["weights"]


def test_dummy_weights_and_settings_that_change_kv_miss(serve, pool, model):
    first = serve(linker, model)
    compute_and_save(first)
    for argument, fact in [
        ("--load-format=dummy", "weights"),
        ('--json-model-override-args={"rms_norm_eps": 0.1}', "config.rms_norm_eps"),
        ("--context-length=1024", "args.model.context_length"),
    ]:
        other = serve(linker, model, argument)
        assert other.generate(PROMPT).cached_pages == 0
        assert fact in differences(pool, *first.namespaces(), *other.namespaces())


@pytest.mark.parametrize("connector", [linker, storage])
def test_weights_updated_in_place_move_a_server_to_their_own_pages(
    serve, model, tmp_path, connector
):
    save_model(new := tmp_path / "new", seed=1)
    updated, other = serve(connector, model), serve(connector, model)
    _, old = compute_and_save(updated)
    updated.post("update_weights_from_disk", model_path=str(new))
    _, fresh = compute_and_save(updated)
    assert fresh.tokens != old.tokens
    assert other.generate(PROMPT) == old
    assert updated.generate(PROMPT) == fresh

    # With no flush, what follows the KV of other weights is right for no weights at all.
    longer = PROMPT + prompt(1)
    updated.post("update_weights_from_disk", model_path=str(model), flush_cache=False)
    updated.generate(longer)
    assert "kvmesh is off until /flush_cache" in updated.log()
    updated.flush()
    assert updated.generate(PROMPT) == old
    assert other.generate(longer).cached_pages == PROMPT_PAGES


def test_nothing_is_shared_while_an_update_is_open(serve, model):
    server = serve(linker, model)
    cold, warm = compute_and_save(server)
    server.post("begin_weight_update")
    assert server.generate(PROMPT) == cold
    server.flush()
    server.post("end_weight_update")
    assert server.generate(PROMPT) == warm


def test_a_backend_attached_to_a_running_server_follows_its_weights(serve, model, tmp_path):
    save_changed_model(changed := tmp_path / "changed")
    first = serve(storage, model)
    second = serve(lambda _: storage({})[:2], model)
    _, warm = compute_and_save(first)
    attach = {
        "hicache_storage_backend": "dynamic",
        "hicache_storage_backend_extra_config_json": first.arguments[-1].partition("=")[2],
        "hicache_storage_prefetch_policy": "wait_complete",
    }
    assert second.request("hicache/storage-backend", "PUT", **attach).ok
    assert second.generate(PROMPT) == warm
    eventually(lambda: second.request("update_weights_from_disk", model_path=str(changed)).ok)
    assert second.generate(PROMPT).cached_pages == 0


def test_an_operator_names_the_first_weights_but_not_later_ones(serve, model, tmp_path):
    save_changed_model(changed := tmp_path / "changed")
    first = serve(linker, model, identity="tiny-v1")
    second = serve(linker, changed, "--context-length=1024", identity="tiny-v1")
    compute_and_save(first)
    assert second.generate(PROMPT).cached_pages == PROMPT_PAGES
    first.post("update_weights_from_disk", model_path=str(changed))
    assert first.generate(PROMPT).cached_pages == 0


def save_adapter(folder, seed):
    torch.manual_seed(seed)
    folder.mkdir(exist_ok=True)
    targets = ["q_proj", "k_proj", "v_proj"]
    weights = {
        f"base_model.model.model.layers.{layer}.self_attn.{target}.lora_{side}.weight": (
            torch.randn(shape) * 0.1
        )
        for layer, target in itertools.product(range(4), targets)
        for side, shape in (("A", (16, 256)), ("B", (256, 16)))
    }
    save_file(weights, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": 16, "lora_alpha": 16, "target_modules": targets}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return folder


@pytest.mark.parametrize("connector", [linker, storage])
def test_adapters_are_known_by_content(serve, model, tmp_path, connector):
    folder = save_adapter(tmp_path / "adapter", seed=1)
    backend = "triton" if ON_GPU else "torch_native"
    lora = ["--enable-lora", f"--lora-paths=tuned={folder}", f"--lora-backend={backend}"]
    first = serve(connector, model, *lora)
    (_, base), (_, tuned) = compute_and_save(first), compute_and_save(first, lora_path="tuned")
    assert base.tokens != tuned.tokens

    moved = shutil.copytree(folder, tmp_path / "moved")
    save_adapter(folder, seed=2)
    second = serve(connector, model, *lora)
    assert second.generate(PROMPT) == base
    assert second.generate(PROMPT, lora_path="tuned").cached_pages == 0
    second.post("load_lora_adapter", lora_name="renamed", lora_path=str(moved))
    assert second.generate(PROMPT, lora_path="renamed") == tuned


@pytest.mark.parametrize("connector", [linker, storage])
def test_a_dead_store_or_master_costs_a_recomputation(serve, pool, model, connector):
    server = serve(connector, model, lookup_timeout="5s")
    cold, warm = compute_and_save(server)
    assert server.generate(PROMPT) == warm
    for fault in (pool.kill_store, lambda: pause(pool.master), pool.master.kill):
        server.flush()
        fault()
        assert server.generate(PROMPT) == cold
    assert "kvmesh failed, which counts as a cache miss" in server.log()


def test_other_requests_run_while_a_lookup_waits_for_the_master(serve, pool, model):
    server = serve(linker, model, lookup_timeout="1h")
    _, warm = compute_and_save(server)
    pause(pool.master)
    with ThreadPoolExecutor() as threads:
        waiting = threads.submit(server.generate, PROMPT)
        try:
            # These are shorter than a page, and so need no lookup.
            assert all(len(server.generate(PROMPT[:5]).tokens) == 8 for _ in range(5))
            assert not waiting.done()
        finally:
            pool.master.send_signal(signal.SIGCONT)
    assert waiting.result() == warm


def test_a_failed_layer_wise_load_fails_only_its_request(serve, model):
    # A dead store's pages would be misses. These are hits, on a path that cannot reach host memory.
    writer, server = serve(layer_wise, model), serve(layer_wise, model, transport="nvlink")
    compute_and_save(writer)
    response = server.request("generate", input_ids=PROMPT)
    assert "External KV cache load failed" in response.text
    assert len(server.generate(prompt(1)).tokens) == 8


def test_the_linker_and_the_storage_backend_share_unified_keys(serve, model):
    servers = [serve(layer_wise, model, head_partition=1), serve(storage, model, *UNIFIED)]
    for seed, (writer, reader) in enumerate(itertools.permutations(servers)):
        _, warm = compute_and_save(writer, prompt(seed))
        assert reader.generate(prompt(seed)) == warm


@pytest.mark.skipif(ON_GPU and torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.parametrize(("connector", "config"), [(linker, {}), (storage, {}), (linker, EXPERTS)])
def test_tensor_parallel_sizes_share_pages_both_ways(serve, tmp_path, connector, config):
    save_model(model := tmp_path / "model", **config)
    arguments, settings = (UNIFIED, {}) if connector is storage else ([], {"head_partition": 1})
    servers = [serve(connector, model, f"--tp-size={it}", *arguments, **settings) for it in (1, 2)]
    for seed, (writer, reader) in enumerate(itertools.permutations(servers)):
        _, warm = compute_and_save(writer, prompt(seed))
        assert reader.generate(prompt(seed)) == warm


FAMILIES = {
    "sliding": {
        "family": "gemma3_text",
        "sliding_window": 64,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "query_pre_attn_scalar": 64,
        # SGLang never loads an untied head for this family, and leaves that memory as it was.
        "tie_word_embeddings": True,
    },
    "recurrent": {
        "family": "qwen3_5_text",
        "layer_types": ["linear_attention", "full_attention"] * 2,
        "full_attention_interval": 2,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        "head_dim": 256,
    },
    "latent": {
        "family": "deepseek_v2",
        "first_k_dense_replace": 4,
        "moe_layer_freq": 1,
        "kv_lora_rank": 512,
        "qk_rope_head_dim": 64,
        "rope_parameters": {
            "rope_type": "yarn",
            "rope_theta": 10000.0,
            "factor": 2.0,
            "original_max_position_embeddings": 1024,
        },
    },
}


@pytest.mark.parametrize("connector", [linker, layer_wise])
@pytest.mark.parametrize("family", FAMILIES)
def test_other_kinds_of_attention_hit_through_the_linker(serve, tmp_path, family, connector):
    if family != "sliding" and not ON_GPU:
        pytest.skip("needs a GPU, or SGLang's compiled kernels for the CPU")
    save_model(tmp_path / family, **FAMILIES[family])
    writer, reader = (serve(connector, tmp_path / family) for _ in range(2))
    _, warm = compute_and_save(writer)
    assert reader.generate(PROMPT) == warm


@needs_indexer
@pytest.mark.parametrize("connector", [linker, storage])
def test_dynamo_credits_the_pages_on_the_servers_host_until_they_go(pool, serve, model, connector):
    port = free_address().split(":")[1]
    events = json.dumps({"publisher": "zmq", "endpoint": f"tcp://*:{port}"})
    server = serve(connector, model, f"--kv-events-config={events}").wait()
    with contextlib.ExitStack() as stack:
        indexer = Indexer(stack, f"tcp://127.0.0.1:{port}", PAGE)
        # The flush tells routers to forget all of the server's pages.
        compute_and_save(server)
        eventually(lambda: indexer.credit(PROMPT) == (0, PROMPT_PAGES * PAGE))
        with kvmesh.Client(pool.address, namespace=server.namespaces()[0]) as client:
            client.clear()
        eventually(lambda: indexer.credit(PROMPT) == (0, 0))
