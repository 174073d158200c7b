"""Stands in for what SGLang compiles, so that its unchanged Python runs on torch and Triton alone.

Import it before SGLang, or run it in place of `sglang.launch_server`: the processes that SGLang
spawns then import it too. Any other kernel of a missing package can be imported, but not called.
"""

import hashlib
import importlib.abc
import importlib.machinery
import importlib.util
import os
import pkgutil
import sys
import types
from array import array

import torch

ON_GPU = torch.cuda.is_available()
MISSING_PACKAGES = {"sgl_kernel", "soundfile"}
# SGLang would import hundreds of models, in each process.
MODELS = {"llama", "gemma3_causal", "deepseek_v2", "qwen3_5_text", "qwen3_moe"}
[_sglang] = importlib.util.find_spec("sglang").submodule_search_locations
_models = pkgutil.iter_modules([f"{_sglang}/srt/models"])

os.environ |= {
    "SGLANG_DISABLED_MODEL_ARCHS": ",".join(sorted({it.name for it in _models} - MODELS)),
    "SGLANG_FORCE_FUSED_OP_BACKEND": "torch",
    "SGLANG_SKIP_SGL_KERNEL_VERSION_CHECK": "1",
    "TORCHDYNAMO_DISABLE": "1",
    "OMP_NUM_THREADS": "1",
}
if torch.__version__ < "2.13":
    # The tree that SGLang has compiled cannot read the tensors of an older torch.
    os.environ["SGLANG_UNIFIED_RADIX_TREE_CORE_BACKEND"] = "python"
if not ON_GPU:
    os.environ |= {"SGLANG_USE_CPU_ENGINE": "1", "SGLANG_CPU_OMP_THREADS_BIND": "0|0"}


class MissingModule(types.ModuleType):
    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)

        def missing(*_, **__):
            raise NotImplementedError(f"{self.__name__}.{name} has no stand-in")

        return missing


class MissingPackages(importlib.abc.Loader):
    def find_spec(self, name, *_):
        # SGLang has a fallback of its own for the scalar types.
        if name.partition(".")[0] in MISSING_PACKAGES and not name.endswith(".scalar_type"):
            return importlib.machinery.ModuleSpec(name, self, is_package=True)

    def create_module(self, spec):
        return MissingModule(spec.name)

    def exec_module(self, module):
        pass


def page_hashes(tokens, length, _width, _is_bigram, digest, page_size):
    hashes, step = [], page_size or length
    for first in range(0, length, step):
        page = array("I", tokens[first : min(first + step, length)].tolist())
        digest = hashlib.sha256((digest or b"") + page.tobytes()).digest()
        hashes.append(digest.hex())
    return hashes if page_size else hashes[0]


def copy_layer(pool, host_slots, slots, layer, to_host):
    host_slots, slots = host_slots.long(), slots.long()
    for side, buffer in enumerate((pool.device_k_buffers[layer], pool.device_v_buffers[layer])):
        if pool.layout == "page_unified":
            host = pool.kv_buffer[:, :, layer, side].transpose(1, 2)
            where = (host_slots // pool.page_size, host_slots % pool.page_size)
        else:
            host, where = pool.kv_buffer[side, :, layer], (host_slots,)
        if to_host:
            host[where] = buffer[slots].view(host[where].shape)
        else:
            buffer[slots] = host[where].view(buffer[slots].shape)


def load_layer(pool, _device_pool, host_slots, slots, layer, *_, **__):
    copy_layer(pool, host_slots, slots, layer, to_host=False)


def back_up_layers(pool, _device_pool, host_slots, slots, *_):
    for layer in range(pool.layer_num):
        copy_layer(pool, host_slots, slots, layer, to_host=True)


def unpinned(make):
    return lambda *args, **options: make(*args, **options | {"pin_memory": False})


def install():
    torch.set_num_threads(1)
    sys.meta_path.append(MissingPackages())
    from sglang.srt.mem_cache.cpp_utils import native_hash

    native_hash._load_native_hash_module = lambda: types.SimpleNamespace(get_hash=page_hashes)
    if ON_GPU:
        importlib.import_module("sgl_kernel.utils").is_arch_support_pdl = lambda: False
        # The fused MLP needs CUTLASS.
        importlib.import_module("sglang.srt.layers.dual_gemm").DualGemm._select_mode = lambda *_: (
            None
        )
        return
    from sglang.srt.distributed.device_communicators import pynccl
    from sglang.srt.mem_cache.pool_host import common, mha

    # With a CUDA build of torch, SGLang would give NCCL its CPU ranks.
    pynccl.PyNcclCommunicator = lambda *_, **__: None
    # On a GPU, SGLang compiles its own copies between GPU and host memory.
    mha.MHATokenToKVPoolHost.load_to_device_per_layer = load_layer
    mha.MHATokenToKVPoolHost.backup_from_device_all_layer = back_up_layers
    # Only a GPU's driver can pin memory.
    common._cuda_host_register = lambda *_: None
    torch.Tensor.pin_memory = lambda tensor: tensor
    torch.tensor, torch.zeros = unpinned(torch.tensor), unpinned(torch.zeros)


def serve(arguments):
    from sglang.launch_server import load_plugins, prepare_server_args, run_server

    load_plugins()
    run_server(prepare_server_args(arguments))


install()
if __name__ == "__main__":
    serve(sys.argv[1:])
