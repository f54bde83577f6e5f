"""The features whose patches are still for an earlier base, each with that base's source."""

import re
from collections.abc import Iterable, Mapping

from graft_tool.errors import GraftError
from graft_tool.files import encode, lines_of
from graft_tool.releases.pins import RELEASE, Pin, Pins
from graft_tool.series.patch import Patch

LEFT_BEHIND_FILE = "patches/left-behind"
# For a feature whose hunks have lines of the shared patches as context: those, as they were.
BENEATH_FOLDER = "patches/left-behind.d"
_TOP = """\
# Features that a rebase left behind, and that builds leave out.
# FEATURE  RELEASE  SHA256  SOURCE ARCHIVE  [where that is, if no index has it]
"""
_COMMENT = re.compile(r"(?<!\S)#.*")  # A path or a URL may hold a #.
_ENTRY = re.compile(rf"(\S+)\s+({RELEASE.pattern})\s+([0-9a-fA-F]{{64}})\s+([\w.+-]+)(?:\s+(.+))?")


def read_left_behind(inputs: Mapping[str, bytes]) -> dict[str, Pins]:
    features = {}
    for number, text in enumerate(_lines(inputs), 1):
        if match := _ENTRY.fullmatch(line := _COMMENT.sub("", text).strip()):
            feature, release, sha256, filename, location = match.groups()
            source = Pin(filename, sha256.lower(), LEFT_BEHIND_FILE, location)
            features[feature] = Pins(release, (source,))
        elif line:
            raise GraftError(
                f"{LEFT_BEHIND_FILE}:{number} holds {line!r}. "
                "Write the feature, its release, and the sha256 and name of that release's source."
            )
    return features


def read_beneath(inputs: Mapping[str, bytes], features: Iterable[str]) -> list[Patch]:
    """What to apply to the old base before these features. The longest file holds the others."""
    names = (f"{BENEATH_FOLDER}/{feature}" for feature in features)
    found = [Patch("beneath", inputs[name], name) for name in names if name in inputs]
    return sorted(found, key=lambda patch: len(patch.data))[-1:]


def left_behind_text(inputs: Mapping[str, bytes], features: Mapping[str, Pins]) -> bytes | None:
    """With the user's comments. None if the file would hold nothing."""
    comments = (each for line in _lines(inputs) for each in _COMMENT.findall(line))
    lines = [f"{comment}\n" for comment in comments if comment not in _TOP.split("\n")]
    lines += (
        f"{feature}  {pins.release}  {pins.sdist()}  {pins.sdist().location or ''}".rstrip() + "\n"
        for feature, pins in sorted(features.items())
    )
    return encode(_TOP + "".join(lines)) if lines else None


def _lines(inputs: Mapping[str, bytes]) -> list[str]:
    return lines_of(inputs, LEFT_BEHIND_FILE) if LEFT_BEHIND_FILE in inputs else []
