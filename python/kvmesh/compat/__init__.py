"""Mooncake's Python API on kvmesh: `store`, `engine` and `allocator`."""
