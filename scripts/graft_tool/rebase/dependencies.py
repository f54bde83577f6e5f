"""How what upstream needs has changed: its requirements, and torch, CUDA and Python."""

import re
from collections.abc import Iterator, Mapping

from graft_tool.files import decode
from graft_tool.names.findings import Finding, Kind
from graft_tool.package.requirements import PLATFORM_FILES, listed_in
from graft_tool.series.applying import SourceFile

# The file that gives each version, and where in it.
_TOOLCHAIN = {
    "torch": ("requirements/cuda.txt", r"^torch *([=<>~][^\s#;]+)"),
    "CUDA": ("vllm/envs.py", r'VLLM_MAIN_CUDA_VERSION: str = "(.+?)"'),
    "Python": ("pyproject.toml", r'^requires-python *= *"(.+?)"'),
}


def changed_dependencies(
    old: Mapping[str, SourceFile], new: Mapping[str, SourceFile]
) -> Iterator[Finding]:
    same = []
    for name, place in _TOOLCHAIN.items():
        if (before := _version(old, *place)) != (after := _version(new, *place)):
            detail = f"it goes from {before} to {after}: run the GPU tests, and check users' nodes"
            yield Finding(Kind.TOOLCHAIN, name, detail, False)
        elif after:
            same.append(name)
    for path in [path for path in PLATFORM_FILES if path in old and path in new][:1]:
        was, now = ({line for _, line in listed_in(files, path)} for files in (old, new))
        if changed := sorted(was ^ now, key=str.lower):
            detail = "the wheel needs other packages"
            detail += f"; unchanged: {', '.join(same)}" if same else ""
            diff = tuple(f"{'+' if line in now else '-'}{line}" for line in changed)
            yield Finding(Kind.REQUIREMENTS, path, detail, False, diff=diff)


def _version(files: Mapping[str, SourceFile], path: str, pattern: str) -> str | None:
    match = re.search(pattern, decode(files[path].data), re.MULTILINE) if path in files else None
    return match[1] if match else None
