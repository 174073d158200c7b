"""Whole SGLang servers for the tests, with tiny models of random weights."""

import itertools
import json
import multiprocessing
import os
import random
import re
import signal
import sys
import time
from ipaddress import IPv4Address
from pathlib import Path
from typing import NamedTuple

import requests
import torch
import transformers

from support import PATIENCE, eventually

ON_GPU = torch.cuda.is_available()
PAGE = 16
PROMPT_PAGES = 40
START_PATIENCE = 10
# SGLang updates weights only for a caller with this key.
ADMIN_KEY = "test"
SHAPE = {
    "vocab_size": 512,
    "hidden_size": 256,
    "intermediate_size": 256,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "head_dim": 64,
    "max_position_embeddings": 2048,
    # Large enough that wrong KV changes the tokens.
    "initializer_range": 0.15,
}
DTYPE = torch.bfloat16 if ON_GPU else torch.float32

# A server binds long after it is started, so a port that was free then might not be. This address
# is this process's own, and the kernel never hands out these ports.
HOST = IPv4Address("127.1.0.0") + os.getpid()
_ports = itertools.count(20_000)

os.environ["PYTHONPATH"] = os.pathsep.join(sys.path)
# Importing SGLang takes most of a start. Without CUDA, one import can serve every process.
_starter = multiprocessing.get_context("fork" if ON_GPU else "forkserver")
_starter.set_forkserver_preload(["sglang_preload"])


def save_model(folder, family="llama", seed=0, **config):
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(family, **SHAPE | config)
    model = transformers.AutoModelForCausalLM.from_config(config).to(DTYPE)
    model.save_pretrained(folder)
    return model


def prompt(seed):
    return random.Random(seed).choices(range(3, 512), k=PROMPT_PAGES * PAGE + 5)


def linker(settings, **options):
    config = {
        "linker": "KvmeshLinker",
        "linker_module_path": "kvmesh.connectors.sglang",
        "linker_extra_config": settings,
        "prefetch_policy": "wait_complete",
    }
    return [
        "--enable-unified-cache-external-linker",
        "--unified-cache-external-linker-backend=dynamic",
        f"--unified-cache-external-linker-config={json.dumps(config | options)}",
    ]


def layer_wise(settings):
    return linker(settings, load_mode="layer_wise")


def storage(settings):
    config = {
        "backend_name": "kvmesh",
        "module_path": "kvmesh.connectors.sglang",
        "class_name": "KvmeshStorage",
        "hicache_storage_pass_prefix_keys": True,
    }
    return [
        "--enable-hierarchical-cache",
        "--hicache-mem-layout=page_first",
        "--hicache-storage-backend=dynamic",
        "--hicache-storage-prefetch-policy=wait_complete",
        f"--hicache-storage-backend-extra-config={json.dumps(config | settings)}",
    ]


class Answer(NamedTuple):
    tokens: list[int]
    cached_pages: int


class Server:
    """It starts in the background, and the first request waits for it."""

    def __init__(self, log, model, *arguments):
        self._log, self._address, self._is_ready = log, f"{HOST}:{next(_ports)}", False
        device = (
            ["--attention-backend=triton", "--cuda-graph-max-bs-decode=1"]
            if ON_GPU
            else ["--device=cpu", "--attention-backend=torch_native", "--dtype=float32"]
        )
        self.arguments = [
            *device,
            f"--model-path={model}",
            f"--host={HOST}",
            f"--port={self._address.rpartition(':')[2]}",
            f"--page-size={PAGE}",
            "--max-total-tokens=8192",
            "--max-running-requests=8",
            "--max-mamba-cache-size=64",
            "--chunked-prefill-size=256",
            "--disable-prefill-cuda-graph",
            "--sampling-backend=pytorch",
            "--grammar-backend=none",
            "--skip-tokenizer-init",
            "--skip-server-warmup",
            "--sleep-on-idle",
            f"--admin-api-key={ADMIN_KEY}",
            *arguments,
        ]
        log.touch()
        self._process = _starter.Process(target=_run, args=(log, self.arguments))
        self._process.start()

    def log(self):
        return self._log.read_text()

    def namespaces(self):
        self.wait()
        return re.findall(r"kvmesh namespace '(.*?)'", self.log())

    def wait(self):
        for _ in range(START_PATIENCE * PATIENCE * 10):
            if self._is_ready:
                return self
            time.sleep(0.1)
            assert self._process.is_alive(), self.log()[-6000:]
            self._is_ready = "ready to roll" in self.log()
        raise TimeoutError(self.log()[-6000:])

    def request(self, route, method="POST", **body):
        url = f"http://{self.wait()._address}/{route}"
        headers, timeout = {"Authorization": f"Bearer {ADMIN_KEY}"}, START_PATIENCE * PATIENCE
        return requests.request(method, url, json=body, headers=headers, timeout=timeout)

    def post(self, route, **body):
        response = self.request(route, **body)
        assert response.ok, response.text
        return response.json()

    def generate(self, tokens, **options):
        greedy = {"temperature": 0, "max_new_tokens": 8, "ignore_eos": True}
        reply = self.post("generate", input_ids=tokens, sampling_params=greedy, **options)
        return Answer(reply["output_ids"], reply["meta_info"]["cached_tokens"] // PAGE)

    def flush(self):
        """Empty SGLang's own cache, which it does only once its saves have ended."""
        eventually(lambda: self.request("flush_cache").ok)

    def metric(self, name):
        text = self.request("metrics", "GET").text
        return sum(map(float, re.findall(rf"^sglang:{name}\{{.*\}} (\S+)$", text, re.MULTILINE)))

    def stop(self):
        if self._process.is_alive():
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.join()


def _run(log, arguments):
    os.setpgid(0, 0)
    with log.open("a") as output:
        os.dup2(output.fileno(), 1)
        os.dup2(output.fileno(), 2)
    if ON_GPU:
        launcher = Path(__file__).with_name("sglang_stand_ins.py")
        os.execv(sys.executable, [sys.executable, launcher, *arguments])
    from sglang_stand_ins import serve

    multiprocessing.set_start_method("fork", force=True)
    multiprocessing.set_start_method = lambda *_, **__: None
    serve(arguments)
