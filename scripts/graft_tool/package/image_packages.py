"""Installing, inside the base, the requirements that the series or a feature adds."""

import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Self

from graft_tool.errors import GraftError, say
from graft_tool.package.requirements import Requirement
from graft_tool.releases.pip_settings import PipSettings

_WHEELS = "wheelhouse"
# The base's Python may be the system's, and the layer should hold no cache.
_SETTINGS = {
    "PIP_BREAK_SYSTEM_PACKAGES": "1",
    "PIP_DISABLE_PIP_VERSION_CHECK": "1",
    "PIP_ROOT_USER_ACTION": "ignore",
    "UV_BREAK_SYSTEM_PACKAGES": "1",
}


@dataclass(frozen=True)
class PackageSource:
    """Options that pip and uv share. They stay in the build's context, and out of the image."""

    options: Sequence[str]

    @classmethod
    def pack(cls, context: Path, wheelhouse: Path | None, offline: bool) -> Self:
        if wheelhouse:
            shutil.copytree(wheelhouse, context / _WHEELS)
            return cls(["--no-index", f"--find-links={_WHEELS}"])
        if offline:
            return cls(["--no-index"])
        settings = PipSettings.load()
        options = [f"--index-url={url}" for url in settings.indexes[:1]] or ["--no-index"]
        options += [f"--extra-index-url={url}" for url in settings.indexes[1:]]
        options += [f"--find-links={url}" for url in settings.find_links if url.startswith("http")]
        return cls([*options, *(f"--trusted-host={host}" for host in settings.trusted_hosts)])

    def install(
        self, context: Path, before: Sequence[Requirement], after: Sequence[Requirement]
    ) -> None:
        """vLLM's other requirements hold meanwhile, so that nothing moves torch, for one."""
        if not (wanted := [str(new) for new in after if new not in before]):
            return
        say(f"installing {', '.join(wanted)}")
        held = (old for old in after if old in before and "extra" not in old.condition)
        with tempfile.NamedTemporaryFile("w", suffix=".txt") as constraints:
            constraints.writelines(f"{replace(old, extras='')}\n" for old in held)
            constraints.flush()
            options = ["--no-cache-dir", f"--constraint={constraints.name}", *self.options]
            command = [*_installer(wanted), *options, *wanted]
            if subprocess.run(command, cwd=context, env=os.environ | _SETTINGS).returncode:
                raise GraftError(
                    f"{', '.join(wanted)} cannot be installed in the base; the cause is above. "
                    "Correct the requirements, or pass --wheelhouse with a folder of their wheels."
                )


def _installer(wanted: Sequence[str]) -> list[str]:
    if find_spec("pip"):
        return [sys.executable, "-m", "pip", "install"]
    if uv := shutil.which("uv"):
        return [uv, "pip", "install", "--compile-bytecode", f"--python={sys.executable}"]
    raise GraftError(
        f"the base has neither pip nor uv to install {', '.join(wanted)}. "
        "Pass --base with an image that has one."
    )
