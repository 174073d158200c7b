"""Real vLLM engines, each in a process of its own that a test drives through a pipe."""

import contextlib
import importlib.util
import json
import multiprocessing
import os
import random
import re
import signal
import sys
import tempfile
import time
import traceback
from pathlib import Path

import pytest

from support import PATIENCE
from vllm_models import IMAGE_TOKEN

needs_vllm = [
    pytest.mark.timeout(1800),
    pytest.mark.skipif(
        importlib.util.find_spec("vllm") is None, reason="needs vLLM: run scripts/test-hosts"
    ),
]
HAS_GPU = Path("/dev/nvidiactl").exists()

# Importing vLLM takes longer than starting an engine, so it is done once and then forked.
PROCESSES = multiprocessing.get_context("forkserver")
# A process that has touched the GPU cannot fork, and importing a worker does that.
WORKERS = """
    v1.worker.cpu_worker v1.worker.cpu.standalone_model_runner v1.attention.backends.cpu_attn
    model_executor.models.llama model_executor.models.transformers entrypoints.cli.serve
"""
MODULES = ["entrypoints.llm", "v1.engine.core", *(() if HAS_GPU else WORKERS.split())]
PROCESSES.set_forkserver_preload([f"vllm.{module}" for module in MODULES])


def families(*names):
    """Run a test for each of these models."""
    lacks = {"chunked": "full CUDA graphs for it", "qwen3-next": "kernels for its experts"}
    is_packed = HAS_GPU and "HOSTS_VLLM_OPTIONS" in os.environ
    skips = {
        name: pytest.mark.skipif(is_packed, reason=f"the packed vLLM has no {what}")
        for name, what in lacks.items()
    }
    cases = [pytest.param(name, marks=skips.get(name, ())) for name in names]
    return pytest.mark.parametrize("family", cases)


def prompt(seed=0, tokens=1030):
    return random.Random(seed).choices(range(3, 500), k=tokens)


def connector(address, role="kv_both", **settings):
    return {
        "kv_connector": "KvmeshConnector",
        "kv_connector_module_path": "kvmesh.connectors.vllm",
        "kv_role": role,
        "kv_load_failure_policy": "recompute",
        "kv_connector_extra_config": {"master": address, "lookup_timeout": PATIENCE} | settings,
    }


def in_child(function, *arguments):
    """Keep torch out of the tests' own process."""
    child = PROCESSES.Process(target=function, args=arguments)
    child.start()
    child.join()
    assert child.exitcode == 0


def default_options(model):
    options = {
        "skip_tokenizer_init": True,
        "enforce_eager": not HAS_GPU,
        "enable_prefix_caching": True,
        "max_model_len": 4096,
        "max_num_seqs": 16,
        "max_num_batched_tokens": 2048,
        "kv_cache_memory_bytes": 256 << 20,
        "gpu_memory_utilization": 0.05,
    }
    # Left to itself, vLLM turns float32 into 16 bits, whose rounding would change tokens.
    if (config := Path(model, "config.json")).exists():
        options["dtype"] = json.loads(config.read_text())["dtype"]
    if path := os.environ.get("HOSTS_VLLM_OPTIONS"):
        options |= json.loads(Path(path).read_text())
    return options


def core_of(llm):
    return llm.llm_engine.engine_core.engine_core


def finish_saves(llm):
    """A server keeps stepping until its saves are reported, which the `LLM` class does not."""
    while core_of(llm).scheduler.has_requests():
        llm.llm_engine.step()


def generate(llm, tokens, adapter=None, new_tokens=8, wait=True, image_angle=None):
    from PIL import Image
    from vllm import SamplingParams
    from vllm.lora.request import LoRARequest

    sampling = SamplingParams(
        temperature=0, max_tokens=new_tokens, ignore_eos=True, detokenize=False
    )
    request = {"prompt_token_ids": tokens}
    if image_angle is not None:
        request["prompt_token_ids"] = [*tokens[:-20], IMAGE_TOKEN, *tokens[-20:]]
        request["multi_modal_data"] = {
            "image": Image.linear_gradient("L").rotate(image_angle).convert("RGB")
        }
    [output] = llm.generate(
        request,
        sampling,
        use_tqdm=False,
        lora_request=adapter and LoRARequest(*adapter),
    )
    if wait:
        finish_saves(llm)
    return output.num_cached_tokens, list(output.outputs[0].token_ids)


def generate_with(llm, tokens, params, new_tokens=8, salt=None, adapter=None):
    """Send `kv_transfer_params`, as a proxy does. Return how many tokens were cached, the new
    ones, and the parameters that came back."""
    from vllm import SamplingParams
    from vllm.lora.request import LoRARequest

    # With this, vLLM would report the prefiller's hit in place of the decoder's.
    params = {name: it for name, it in params.items() if name != "remote_prefill_cached_tokens"}
    sampling = SamplingParams(
        temperature=0,
        max_tokens=new_tokens,
        ignore_eos=True,
        detokenize=False,
        extra_args={"kv_transfer_params": params},
    )
    request = {"prompt_token_ids": tokens} | ({"cache_salt": salt} if salt else {})
    adapter = adapter and LoRARequest(*adapter)
    [output] = llm.generate(request, sampling, use_tqdm=False, lora_request=adapter)
    return output.num_cached_tokens, list(output.outputs[0].token_ids), output.kv_transfer_params


def _overwrite_cache(model):
    for module in model.modules():
        cache = getattr(module, "kv_cache", ())
        for tensor in cache if isinstance(cache, list | tuple) else [cache]:
            tensor.fill_(1)


def forget(llm):
    """Empty the engine's own cache, so that only the pool can have the right bytes."""
    assert llm.reset_prefix_cache(), "some blocks were never given back"
    llm.apply_model(_overwrite_cache)


def _serve(pipe, log, model, options, environment, prepare):
    os.setpgid(0, 0)
    for descriptor in (1, 2):
        os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND), descriptor)
    os.environ.update(environment)
    from vllm import LLM
    from vllm.config import KVTransferConfig

    def start(_):
        if prepare is not None:
            prepare()
        if transfer := options.pop("kv_transfer_config"):
            options["kv_transfer_config"] = KVTransferConfig(**transfer)
        return LLM(str(model), **options)

    llm, function, arguments, named = None, start, (), {}
    while function is not None:
        try:
            result = function(llm, *arguments, **named)
            llm, result = (result, None) if function is start else (llm, result)
            pipe.send((result, None))
        except Exception:
            pipe.send((None, traceback.format_exc()))
        sys.stdout.flush()
        function, arguments, named = pipe.recv()


class EngineError(Exception):
    pass


class Engine:
    """It starts in the background, so that several can start at once."""

    def __init__(self, model, transfer, environment=None, prepare=None, **options):
        self._log = tempfile.NamedTemporaryFile("r", prefix="vllm-", errors="replace")  # noqa: SIM115
        self._pipe, far = PROCESSES.Pipe()
        options = default_options(model) | {"kv_transfer_config": transfer} | options
        environment = {
            "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
            "VLLM_ALLOW_INSECURE_SERIALIZATION": "1",
            "VLLM_CPU_OMP_THREADS_BIND": "nobind",
            **(environment or {}),
        }
        self._process = PROCESSES.Process(
            target=_serve, args=(far, self._log.name, model, options, environment, prepare)
        )
        self._process.start()
        far.close()
        self._is_starting = True

    def __enter__(self):
        return self

    def __exit__(self, kind, *_):
        if kind is not None:
            print("\n".join(line[:300] for line in self.log.splitlines()[-40:]))
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.kill()
        self._process.join()
        self._log.close()

    def _answer(self):
        result, error = self._pipe.recv()
        if error is not None:
            raise EngineError(error)
        return result

    def started(self):
        if self._is_starting:
            self._is_starting = False
            self._answer()
        return self

    def call(self, function, *arguments, **named):
        """Run `function(llm, ...)` in the engine's process."""
        self.started()._pipe.send((function, arguments, named))
        return self._answer()

    def method(self, name, *arguments, **named):
        return self.call(_method, name, *arguments, **named)

    def generate(self, tokens=None, **options):
        """Return how many tokens were cached, and the new ones."""
        return self.call(generate, tokens or prompt(), **options)

    def forget(self):
        self.call(forget)

    @property
    def log(self):
        return Path(self._log.name).read_text(errors="replace")

    @property
    def namespace(self):
        """The last that it has logged."""
        return re.findall(r"kvmesh namespace '(.+?)' comes from", self.started().log)[-1]


def _method(llm, name, *arguments, **named):
    return getattr(llm, name)(*arguments, **named)


def kill_after_lookup(llm, pid):
    """Kill a process between the next hit and its load."""
    half = core_of(llm).scheduler.connector
    look_up = half.get_num_new_matched_tokens

    def look_up_and_kill(*arguments):
        answer = look_up(*arguments)
        if answer[0]:
            os.kill(pid, signal.SIGKILL)
            time.sleep(0.5)
        return answer

    half.get_num_new_matched_tokens = look_up_and_kill
