"""The kernel, which must equal `attention_reference`. Nothing here imports vLLM."""
