"""Which upstream release we build on: VERSION and the sha256 pins."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from graft_tool.errors import GraftError
from graft_tool.files import read_lines, without_comment

ARCHITECTURES = ("x86_64", "aarch64")
PINS_FILE = "patches/upstream.sha256"
RELEASE = re.compile(r"\d+(?:\.\d+)+(?:rc\d+)?(?:\.post\d+)?")
SDIST_SUFFIX = r"\.tar\.gz"
_VERSION = re.compile(rf"({RELEASE.pattern})\+graft\.(\d+)")
_PIN = re.compile(r"([0-9a-fA-F]{64})\s+\*?([\w.+-]+)")


def wheel_suffix(architecture: str) -> str:
    return rf"-.*linux.*_{re.escape(architecture)}\.whl"


@dataclass(frozen=True)
class Version:
    upstream: str
    revision: int

    def __str__(self) -> str:
        return f"{self.upstream}+graft.{self.revision}"

    def with_digest(self, digest: str) -> str:
        # The letter keeps an all-digit digest from losing leading zeros in normalisation.
        return f"{self}.h{digest[:12]}"

    @classmethod
    def read(cls, path: Path) -> Self:
        text = " ".join(filter(None, map(without_comment, read_lines(path))))
        if not (match := _VERSION.fullmatch(text)):
            raise GraftError(f"{path} holds {text!r}. Write one version, as in 0.35.0+graft.1.")
        return cls(match[1], int(match[2]))


@dataclass(frozen=True)
class Pin:
    filename: str
    sha256: str
    origin: str = PINS_FILE  # Who vouches for the hash.

    def __str__(self) -> str:
        return f"{self.sha256}  {self.filename}"


@dataclass(frozen=True)
class Pins:
    """The pinned files of one release. They are stored in the format of sha256sum."""

    release: str
    files: tuple[Pin, ...]

    @classmethod
    def read(cls, path: Path, release: str) -> Self:
        files = []
        for number, line in enumerate(map(without_comment, read_lines(path)), 1):
            if match := _PIN.fullmatch(line):
                files.append(Pin(match[2], match[1].lower()))
            elif line:
                raise GraftError(
                    f"{path}:{number} holds {line!r}. Write 64 hex digits, then the file's name."
                )
        return cls(release, tuple(files))

    def sdist(self) -> Pin:
        return self._find("sdist", SDIST_SUFFIX)

    def wheel(self, architecture: str) -> Pin:
        return self._find(f"{architecture} wheel", wheel_suffix(architecture))

    def _find(self, kind: str, suffix: str) -> Pin:
        pattern = re.compile(re.escape(f"vllm-{self.release}") + suffix)
        found = [pin for pin in self.files if pattern.fullmatch(pin.filename)]
        if len(found) != 1:
            raise GraftError(
                f"{PINS_FILE} has {len(found)} pins for the {kind} of vLLM {self.release}, "
                "the release in VERSION. It must have exactly one."
            )
        return found[0]
