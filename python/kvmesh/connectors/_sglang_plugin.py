"""Lets `KvmeshStorage` use SGLang's unified keys.

SGLang allows them only for a fixed list of backends, which it consults before it imports ours. It
loads this module as a plugin in each of its processes, so this imports none of its heavy modules.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from sglang.srt.plugins.hook_registry import HookRegistry, HookType

_ARGUMENTS = "sglang.srt.arg_groups.hicache_hook"
_CONTROLLER = "sglang.srt.managers.cache_controller"


@contextmanager
def _listing_dynamic(module: str) -> Iterator[None]:
    names: dict[str, Any] = vars(sys.modules[module])
    listed = names["UNIFIED_KEY_SCHEME_STORAGE_BACKENDS"]
    names["UNIFIED_KEY_SCHEME_STORAGE_BACKENDS"] = (*listed, "dynamic")
    try:
        yield
    finally:
        names["UNIFIED_KEY_SCHEME_STORAGE_BACKENDS"] = listed


def _resolve(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Which dynamic backend is meant is not known yet. Any other is refused when it attaches."""
    with _listing_dynamic(_ARGUMENTS):
        return original(*args, **kwargs)


def _attach(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    configs = (it for it in (*args, *kwargs.values()) if isinstance(it, dict))
    if not any(it.get("module_path") == "kvmesh.connectors.sglang" for it in configs):
        return original(*args, **kwargs)
    with _listing_dynamic(_CONTROLLER):
        return original(*args, **kwargs)


def register() -> None:
    """SGLang's entry point."""
    HookRegistry.register(f"{_ARGUMENTS}.resolve_hicache_key_scheme", _resolve, HookType.AROUND)
    # A scheduler has imported it by now, and no other process needs it.
    if _CONTROLLER in sys.modules:
        target = f"{_CONTROLLER}.HiCacheController.attach_storage_backend"
        HookRegistry.register(target, _attach, HookType.AROUND)
