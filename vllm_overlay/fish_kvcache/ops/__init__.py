"""The kernel, which must equal `common.attention.ops.reference`. Nothing here imports vLLM."""
