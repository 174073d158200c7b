"""The Python API of Mooncake, served by kvmesh."""
