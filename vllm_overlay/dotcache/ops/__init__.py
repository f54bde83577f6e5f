"""The kernels and their reference. Nothing here imports vLLM."""
