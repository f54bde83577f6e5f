"""Shadow mode: exact answers are served, and DotCache's errors are measured beside them."""

from vllm_overlay.common import aliases

__getattr__ = aliases.moved_names(__name__)
