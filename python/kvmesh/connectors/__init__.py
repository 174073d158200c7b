"""Connectors for serving engines: `lmcache`, `sglang` and `vllm`. Each imports its engine."""
