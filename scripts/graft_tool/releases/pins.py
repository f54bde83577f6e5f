"""Which upstream release we build on: VERSION and the sha256 pins."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Self

from graft_tool.errors import GraftError
from graft_tool.files import lines_of, without_comment

ARCHITECTURES = ("x86_64", "aarch64")
VERSION_FILE = "VERSION"
PINS_FILE = "patches/upstream.sha256"
RELEASE = re.compile(r"\d+(?:\.\d+)+(?:(?:a|b|rc)\d+)?(?:\.post\d+)?(?:\.dev\d+)?")
SDIST_SUFFIX = r"\.tar\.gz"
WHEEL_NAME = re.compile(r"vllm-(?P<version>[^-]+)-(?P<tags>.+-.+-(?P<platform>[^-]+)\.whl)")
# To sha256sum this is a comment. It says where a file is that no index has.
LOCATION_MARK = "# location:"
_LOCATION = re.compile(rf"{LOCATION_MARK}\s+(\S+)\s+(.+)")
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

    def of_build(self, digest: str, variant: str) -> str:
        """The variant is the base's own local version. vLLM picks its platform by a cpu in it."""
        return ".".join(filter(None, (self.with_digest(digest), variant)))

    @classmethod
    def read(cls, inputs: Mapping[str, bytes]) -> Self:
        text = " ".join(filter(None, map(without_comment, lines_of(inputs, VERSION_FILE))))
        if not (match := _VERSION.fullmatch(text)):
            raise GraftError(f"VERSION holds {text!r}. Write one version, as in 0.36.0+graft.1.")
        return cls(match[1], int(match[2]))


@dataclass(frozen=True)
class Pin:
    filename: str
    sha256: str
    origin: str = PINS_FILE  # Who vouches for the hash.
    # A URL, or a path from the project's root. A saved rebase holds a digest of the repr.
    location: str | None = field(default=None, repr=False)

    @property
    def architecture(self) -> str | None:
        """None if this is no wheel."""
        if not (name := WHEEL_NAME.fullmatch(self.filename)):
            return None
        platform = name["platform"]
        return next((each for each in ARCHITECTURES if platform.endswith(each)), platform)

    def __str__(self) -> str:
        return f"{self.sha256}  {self.filename}"


@dataclass(frozen=True)
class Pins:
    """The pinned files of one release. They are stored in the format of sha256sum."""

    release: str
    files: tuple[Pin, ...]

    @classmethod
    def read(cls, inputs: Mapping[str, bytes], release: str) -> Self:
        files, lines = [], lines_of(inputs, PINS_FILE)
        marks = (_LOCATION.fullmatch(line.strip()) for line in lines)
        locations = {mark[1]: mark[2] for mark in marks if mark}
        for number, line in enumerate(map(without_comment, lines), 1):
            if match := _PIN.fullmatch(line):
                files.append(Pin(match[2], match[1].lower(), location=locations.get(match[2])))
            elif line:
                raise GraftError(
                    f"{PINS_FILE}:{number} holds {line!r}. "
                    "Write 64 hex digits, then the file's name."
                )
        return cls(release, tuple(files))

    def lines(self) -> list[str]:
        located = (pin for pin in self.files if pin.location)
        return [
            *map(str, self.files),
            *(f"{LOCATION_MARK} {p.filename} {p.location}" for p in located),
        ]

    @property
    def name(self) -> str:
        """Tells sources apart that have one release number."""
        source = self.sdist()
        return f"{self.release}-{source.sha256[:12]}" if source.location else self.release

    @property
    def variant(self) -> str:
        """The wheels' local version, such as cpu or cu129."""
        names = filter(None, (WHEEL_NAME.fullmatch(pin.filename) for pin in self.files))
        return min((name["version"].partition("+")[2] for name in names), default="")

    @property
    def is_own(self) -> bool:
        """Whether the base is anything but a release as the index has it."""
        return bool(self.variant) or any(pin.location for pin in self.files)

    def has_files_of(self, other: "Pins") -> bool:
        return {pin.sha256 for pin in other.files} <= {pin.sha256 for pin in self.files}

    def sdist(self) -> Pin:
        published = f"vllm-{self.release}.tar.gz"
        sources = (pin for pin in self.files if not pin.architecture)
        return self._one("sdist", [p for p in sources if p.location or p.filename == published])

    def wheel(self, architecture: str) -> Pin:
        names = (f"vllm-{self.release}-", f"vllm-{self.release}+")
        wheels = (pin for pin in self.files if pin.architecture in (architecture, "any"))
        return self._one(
            f"{architecture} wheel", [p for p in wheels if p.filename.startswith(names)]
        )

    def _one(self, kind: str, found: list[Pin]) -> Pin:
        if len(found) != 1:
            raise GraftError(
                f"{PINS_FILE} has {len(found)} pins for the {kind} of vLLM {self.release}, "
                "the release in VERSION. It must have exactly one."
            )
        return found[0]
