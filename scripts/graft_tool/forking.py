"""Work on a second core, on data that would take too long to pickle."""

import multiprocessing
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from graft_tool.errors import GraftError

Result = TypeVar("Result")


@contextmanager
def in_a_fork(work: Callable[[], Result]) -> Iterator[Callable[[], Result]]:
    """Yields a function that waits for the result, or raises what the work raised."""
    reader, writer = multiprocessing.Pipe(duplex=False)

    def child() -> None:
        reader.close()  # So that it ends if the parent is killed.
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        try:
            writer.send((work(), None))
        except Exception as error:
            writer.send((None, error))

    def result() -> Result:
        try:
            value, error = reader.recv()
        except EOFError:
            raise GraftError("a child process was killed. Free some memory, and retry.") from None
        if error:
            raise error
        return value

    with reader:
        with writer:
            (process := multiprocessing.get_context("fork").Process(target=child)).start()
        try:
            yield result
        finally:
            process.kill()
            process.join()
