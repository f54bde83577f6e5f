"""The features whose patches are still for an earlier base, each with that base's source."""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path

from graft_tool.errors import GraftError
from graft_tool.files import encode, read_lines
from graft_tool.releases.pins import RELEASE, Pin, Pins
from graft_tool.series.patch import Patch

LEFT_BEHIND_FILE = "patches/left-behind"
# For a feature whose hunks have lines of the shared patches as context: those, as they were.
BENEATH_FOLDER = "patches/left-behind.d"
_TOP = """\
# Features that a rebase left behind, and that builds leave out.
# FEATURE  RELEASE  SHA256  SOURCE ARCHIVE  [where that is, if no index has it]
"""
_ENTRY = re.compile(rf"(\S+)\s+({RELEASE.pattern})\s+([0-9a-fA-F]{{64}})\s+([\w.+-]+)(?:\s+(.+))?")


def read_left_behind(root: Path) -> dict[str, Pins]:
    path, features = root / LEFT_BEHIND_FILE, {}
    for number, text in enumerate(read_lines(path) if path.exists() else (), 1):
        # A path or a URL may hold a #.
        if match := _ENTRY.fullmatch(line := re.split(r"(?:^|\s)#", text)[0].strip()):
            feature, release, sha256, filename, location = match.groups()
            source = Pin(filename, sha256.lower(), LEFT_BEHIND_FILE, location)
            features[feature] = Pins(release, (source,))
        elif line:
            raise GraftError(
                f"{LEFT_BEHIND_FILE}:{number} holds {line!r}. "
                "Write the feature, its release, and the sha256 and name of that release's source."
            )
    return features


def read_beneath(root: Path, features: Iterable[str]) -> list[Patch]:
    """What to apply to the old base before these features. The longest file holds the others."""
    names = (f"{BENEATH_FOLDER}/{feature}" for feature in features)
    found = [Patch("beneath", (root / n).read_bytes(), n) for n in names if (root / n).exists()]
    return sorted(found, key=lambda patch: len(patch.data))[-1:]


def left_behind_text(features: Mapping[str, Pins]) -> bytes | None:
    lines = (
        f"{feature}  {pins.release}  {pins.sdist()}  {pins.sdist().location or ''}".rstrip() + "\n"
        for feature, pins in sorted(features.items())
    )
    return encode(_TOP + "".join(lines)) if features else None
