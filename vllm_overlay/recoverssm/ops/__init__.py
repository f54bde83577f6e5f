"""The kernels that serve any kind of recurrent layer. Nothing here imports vLLM."""
