"""The libraries of scripts/requirements.txt, as installed or straight from their pinned wheels."""

import re
import sys
from importlib import metadata
from pathlib import Path

from graft_tool.errors import GraftError
from graft_tool.files import read_lines, without_comment
from graft_tool.releases.downloads import Downloads
from graft_tool.releases.pins import Pin

_REQUIREMENTS = "scripts/requirements.txt"
_REQUIREMENT = re.compile(r"(\w+)==(\S+)\s+--hash=sha256:([0-9a-f]{64})")


def library_pins() -> list[Pin]:
    pins = []
    lines = read_lines(Path(__file__).parents[3], _REQUIREMENTS)
    for line in filter(None, map(without_comment, lines)):
        if not (match := _REQUIREMENT.fullmatch(line)):
            raise GraftError(f"{_REQUIREMENTS} holds {line!r}. Write NAME==1.0 --hash=sha256:HEX.")
        pins.append(Pin(f"{match[1]}-{match[2]}-py3-none-any.whl", match[3], _REQUIREMENTS))
    return pins


def make_importable(downloads: Downloads) -> None:
    for pin in library_pins():
        name, version, *_ = pin.filename.split("-")
        if any(found.version == version for found in metadata.distributions(name=name)):
            continue
        try:
            sys.path.insert(0, str(downloads.fetch(pin)))
        except GraftError as error:
            raise GraftError(
                f"the name check needs a library: {error}\n"
                f"Or install it: pip install --requirement {_REQUIREMENTS}"
            ) from None
