"""See `kvmesh.compat.engine`. A package, as Python prefers one to Mooncake's `engine.so`."""

from kvmesh.compat.engine import *  # noqa: F403
from mooncake._conflict import warn_of_mooncake as _warn_of_mooncake

_warn_of_mooncake()
