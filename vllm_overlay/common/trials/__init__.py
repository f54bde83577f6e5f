"""Workloads and the one kernel timer, for `vllm-graft verify` and the benchmarks."""
