"""The command `vllm-graft`. Every build has it; a feature's own checks are in its `checks.py`.

The benchmarks use the same timer and the same workloads.
"""
