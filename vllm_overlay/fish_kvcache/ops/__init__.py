"""The kernel, which must equal `common.split_kv.reference`. Nothing here imports vLLM."""
