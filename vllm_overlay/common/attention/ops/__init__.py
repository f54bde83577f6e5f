"""Schedulers, the kernel frame, variants and the merge. Nothing here imports vLLM."""
