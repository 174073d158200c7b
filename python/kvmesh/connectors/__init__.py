"""Connectors for serving engines: `lmcache`, `sglang` and `vllm`. Each imports its engine."""

from kvmesh.connectors._identity import explain

__all__ = ["explain"]
