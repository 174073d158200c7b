"""Takes the place of vLLM's CUDA extension, for runs on Triton's and PyTorch's kernels alone.

vLLM refers to its operators on import, so each is declared. Two of them only alias memory, and are
written here; calling any other fails.
"""

from pathlib import Path
from typing import Any

import torch


def _alias_on_gpu(tensor: Any) -> Any:
    """A tensor over the same bytes that does not keep them alive."""
    bytes_, gpu = tensor.untyped_storage(), torch.device("cuda", torch.cuda.current_device())
    borrowed = torch._C._construct_storage_from_data_pointer(bytes_.data_ptr(), gpu, len(bytes_))
    layout = (tensor.storage_offset(), tensor.size(), tensor.stride())
    return tensor.new_empty(0, device=gpu).set_(borrowed, *layout)


def _map_host_tensor(tensor: Any) -> Any:
    """Page-locked memory has the same address on the GPU."""
    source = tensor.pin_memory()
    alias = _alias_on_gpu(source)
    alias.source = source
    return alias


def _declare(library: Any, signature: str) -> None:
    name = signature[: signature.index("(")]
    try:
        library.define(signature)
    except RuntimeError:
        # The extension's strings also hold repeats, and text that only looks like a signature.
        return
    finally:
        if "support" in name:
            setattr(torch.ops._C, name, lambda *_: False)


_LIBRARY = torch.library.Library("_C", "FRAGMENT")
for _line in (Path(__file__).parent / "operator_signatures.txt").read_text().splitlines():
    # vLLM has Triton kernels for gated delta nets, which it uses if these are absent.
    if "gdn_" not in _line:
        _declare(_LIBRARY, _line)
torch.ops._C.weak_ref_tensor = _alias_on_gpu
torch.ops._C.get_cuda_view_from_cpu_tensor = _map_host_tensor
if not hasattr(torch.accelerator, "empty_host_cache"):
    torch.accelerator.empty_host_cache = lambda: None
