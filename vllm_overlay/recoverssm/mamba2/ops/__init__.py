"""Mamba2's own kernels and their reference. Nothing here imports vLLM."""
