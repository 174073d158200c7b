"""See `kvmesh.compat.allocator`."""

from kvmesh.compat.allocator import *  # noqa: F403
