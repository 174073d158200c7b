"""What the store and the engine of Mooncake's API share."""

import functools
import logging
import os
import re
import time
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar, cast

from kvmesh import _native
from kvmesh.errors import KvmeshError, NotFoundError

P = ParamSpec("P")
T = TypeVar("T")

log = logging.getLogger("kvmesh.compat")

_QUIET_SECONDS = 1.0
_last_logged: dict[type, float] = {}


def report(error: KvmeshError) -> None:
    """Log what a return code cannot say, at most once a second for each kind of error."""
    now, kind = time.monotonic(), type(error)
    if (
        kind is not NotFoundError
        and now - _last_logged.get(kind, -_QUIET_SECONDS) >= _QUIET_SECONDS
    ):
        _last_logged[kind] = now
        log.warning("kvmesh: %s", error)


class Reporter:
    """The base of the classes whose methods use `on_error`."""

    def _report(self, error: KvmeshError) -> None:
        report(error)


def on_error(fallback: Callable[..., Any]) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """Make a method return `fallback(error, *arguments)` where it would raise a kvmesh error."""

    def decorate(method: Callable[P, T]) -> Callable[P, T]:
        @functools.wraps(method)
        def guarded(*args: P.args, **kwargs: P.kwargs) -> T:
            try:
                return method(*args, **kwargs)
            except KvmeshError as error:
                cast(Reporter, args[0])._report(error)
                result: T = fallback(error, *args, **kwargs)
                return result

        return guarded

    return decorate


def returning(value: object) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """Make a method return `value` where it would raise a kvmesh error."""
    return on_error(lambda *_, **__: value)


def size(field: str, text: str) -> int:
    """Parse a size, which Mooncake also takes as a float."""
    return _native.size(field, re.sub(r"^(\d+)\.\d*$", r"\1", text.strip()))


def choose_network(protocol: str, devices: str) -> str | None:
    """Return the transports for Mooncake's `protocol`, which concerns only the network between
    hosts, and pass its RDMA devices on. The `KVMESH_*` variables take precedence."""
    if protocol.lower() != "tcp" and devices.strip() not in ("", "auto-discovery"):
        os.environ.setdefault("KVMESH_RDMA_DEVICES", devices)
    if protocol.lower() == "tcp" and not os.environ.get("KVMESH_TRANSPORT"):
        return "shm,nvlink,mnnvl,tcp"
    return None
