"""The key statistics: measuring them on a worker, and the file that stores them."""

from vllm_overlay.common import aliases

__getattr__ = aliases.moved_names(__name__)
