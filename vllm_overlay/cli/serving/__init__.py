"""Servers under steady traffic, for `vllm-graft compare` and the serving benchmark."""
