"""The command's exit status, and its notes on standard error. Wrong usage is 2."""

import sys

PASSED, FAILED, CANNOT_RUN, LIMIT_MISSED = 0, 1, 3, 4


class UsageError(ValueError):
    """vLLM's parser refuses the flags."""


def note(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def cannot_run(reason: str) -> int:
    note(f"vllm-graft: {reason}")
    return CANNOT_RUN
