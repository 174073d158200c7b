//! A distributed KV-cache store for LLM serving.
