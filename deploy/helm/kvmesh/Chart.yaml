apiVersion: v2
name: kvmesh
description: A distributed KV-cache store for LLM serving
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.25.0-0"
keywords: [kv-cache, llm, vllm]
