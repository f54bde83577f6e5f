"""The command's exit status. Wrong usage is 2."""

import sys

PASSED, FAILED, CANNOT_RUN = 0, 1, 3


class UsageError(ValueError):
    """vLLM's parser refuses the flags."""


def cannot_run(reason: str) -> int:
    print(f"vllm-graft: {reason}", file=sys.stderr)
    return CANNOT_RUN
