"""Output that passes through a filter before it reaches a file or the screen."""

import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

Redact = Callable[[str], str]
_DRAIN_S = 2  # A process that has inherited the pipe may keep it open.


class RedactingPipe:
    """Lines written to `descriptor` go on to `target`. The caller closes both."""

    def __init__(self, target: int, redact: Redact) -> None:
        source, self.descriptor = os.pipe()
        arguments = (source, os.dup(target), redact)
        self._thread = threading.Thread(target=_copy, args=arguments, daemon=True)
        self._thread.start()

    def drain(self) -> None:
        self._thread.join(_DRAIN_S)


@contextmanager
def redacted_output(redact: Redact) -> Iterator[None]:
    """Filters the output and errors of this process, and of those that it starts meanwhile."""
    with ExitStack() as stack:
        for descriptor in (1, 2):
            pipe, original = RedactingPipe(descriptor, redact), os.dup(descriptor)
            os.dup2(pipe.descriptor, descriptor)
            os.close(pipe.descriptor)
            stack.callback(pipe.drain)
            stack.callback(os.close, original)
            stack.callback(os.dup2, original, descriptor)
        stack.callback(sys.stdout.flush)
        yield


def _copy(source: int, target: int, redact: Redact) -> None:
    with (
        open(source, encoding="utf-8", errors="replace", newline="") as lines,
        open(target, "w", buffering=1, encoding="utf-8", newline="") as file,
    ):
        for line in lines:
            file.write(redact(line))
