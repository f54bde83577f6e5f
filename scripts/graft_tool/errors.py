"""How the tool speaks to its user. Standard output is kept for results."""

import sys


class GraftError(Exception):
    """A fault that the user can mend. The message names the cause and the fix."""


def say(message: str) -> None:
    print(f"graft: {message}", file=sys.stderr, flush=True)
