"""See `kvmesh.compat.engine`."""

from kvmesh.compat.engine import *  # noqa: F403
