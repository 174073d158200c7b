"""See `kvmesh.compat.store`. A package, as Python prefers one to Mooncake's `store.so`."""

from kvmesh.compat.store import *  # noqa: F403
from mooncake._conflict import warn_of_mooncake as _warn_of_mooncake

_warn_of_mooncake()
