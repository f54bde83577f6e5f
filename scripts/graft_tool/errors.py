"""How the tool speaks to its user. Standard output is kept for results."""

import errno
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

NO_SPACE = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class GraftError(Exception):
    """A fault that the user can mend. The message names the cause and the fix."""


def say(message: str) -> None:
    print(f"graft: {message}", file=sys.stderr, flush=True)


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """The error of a write to an open file has no name in it. This gives it one."""
    try:
        yield
    except OSError as error:
        if error.errno in NO_SPACE and not error.filename:
            error.filename = str(path)
        raise


def explain(error: GraftError | OSError) -> str:
    if not isinstance(error, OSError) or error.errno not in NO_SPACE:
        return str(error)
    # All other writes have a name.
    place = error.filename2 or error.filename or f"{tempfile.gettempdir()} or the standard output"
    return f"cannot write to {place}: {error.strerror}. Make room there, and run the command again."
