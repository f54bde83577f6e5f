"""What a change to each of upstream's paths does to a build."""

import re
from enum import Enum, auto

from graft_tool.files import leaves_tree


class Area(Enum):
    WHEEL = auto()  # The file ships as it is.
    REQUIREMENTS = auto()  # It enters the wheel's metadata.
    BUILD = auto()  # Compiled code and packaging, which only upstream's own build reads.
    LEFT_OUT = auto()  # Tests, docs and the like.
    UNKNOWN = auto()


# The folders whose changes reach a wheel.
SHIPPED_FOLDERS = ("vllm", "requirements", "csrc", "cmake", "rust")
_AREAS = {
    r"vllm/.+": Area.WHEEL,
    r"requirements/(?!.*(test|docs|lint|dev|build|kv_connectors))[^/]+\.txt": Area.REQUIREMENTS,
    r"(csrc|cmake|rust)/.+|tools/build_.+|CMakeLists\.txt|rust-toolchain\.toml": Area.BUILD,
    r"setup\.(py|cfg)|pyproject\.toml|MANIFEST\.in": Area.BUILD,
    r"(tests|docs|examples|benchmarks|recipes|docker|tools|scripts|requirements)/.+": Area.LEFT_OUT,
    # Hidden folders, and files at the top that are no modules.
    r"\..+|[^/]+(?<!\.py)": Area.LEFT_OUT,
}


def area_of(path: str) -> Area:
    found = (area for pattern, area in _AREAS.items() if re.fullmatch(pattern, path, re.DOTALL))
    return next(found, Area.UNKNOWN)


def in_wheel(path: str) -> bool:
    return path.startswith("vllm/")


def is_left_out(path: str) -> bool:
    return area_of(path) is Area.LEFT_OUT


def why_forbidden(path: str) -> str | None:
    if leaves_tree(path):
        return "a path that leaves the tree"
    if path.endswith(".so"):
        return "which is compiled code: patch its source"
    if path in ("vllm/_version.py", "PKG-INFO") or path.startswith("vllm.egg-info/"):
        return "which the build writes from VERSION"
    if path.startswith("vllm_overlay/"):
        return "which belongs in the repository's own vllm_overlay/"
    if area_of(path) is Area.UNKNOWN:
        return (
            "which no wheel would hold: new code goes under vllm/ or into the overlay, "
            "and paths must be as for patch -p1"
        )
    return None
