"""See `kvmesh.compat.store`."""

from kvmesh.compat.store import *  # noqa: F403
