"""Progress, on standard error."""

import sys
import time
from typing import Self

_IN_A_LOG_S = 10


def note(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


class ProgressLine:
    """A terminal's line is rewritten. A log gets one for each stage, and every few seconds."""

    def __init__(self, server: str) -> None:
        self._server, self._stage = server, ""
        self._began = self._shown = time.monotonic()
        self._rewrites = sys.stderr.isatty()

    def __call__(self, words: str) -> None:
        now, stage = time.monotonic(), words.partition(",")[0]
        if stage == self._stage and now - self._shown < (0.2 if self._rewrites else _IN_A_LOG_S):
            return
        self._stage, self._shown = stage, now
        line = f"{self._server} [{now - self._began:3.0f} s] {words}"
        sys.stderr.write(f"\r{line}\x1b[K" if self._rewrites else f"{line}\n")
        sys.stderr.flush()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._rewrites:
            note("")
