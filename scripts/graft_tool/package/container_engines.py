"""The container engines, where their commands differ."""

import json
import shutil
import subprocess
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from graft_tool.errors import GraftError
from graft_tool.files import atomic_path

# Those that need no daemon come first: a docker client may be there with no engine behind it.
ENGINES = ("buildah", "podman", "docker")
# No step is taken from a cache, and every time in the image is zero.
_BUILD_OPTIONS = {
    "buildah": ("bud", "--layers=false", "--timestamp=0"),
    "podman": ("build", "--layers=false", "--timestamp=0"),
    "docker": ("build", "--no-cache", "--build-arg=SOURCE_DATE_EPOCH=0"),
}


@dataclass(frozen=True)
class Base:
    reference: str  # For FROM.
    digest: str
    user: str


@dataclass(frozen=True)
class Engine:
    name: str

    @classmethod
    def find(cls, name: str | None = None) -> Self:
        wanted = [name] if name else ENGINES
        if found := next(filter(shutil.which, wanted), None):
            return cls(found)
        raise GraftError(f"{' or '.join(wanted)} is not on PATH. Install one to build an image.")

    def base(self, image: str) -> Base:
        """Pulled only if it is not here yet."""
        if (facts := self._inspect(image)) is None:
            pulled = self._run("pull", image, fix="Check the name, or pass another with --base.")
            # The others print the image's ID, which also names what came from an archive.
            facts = self._inspect(image if self.name == "docker" else pulled.split()[-1])
        if facts is None:
            raise GraftError(f"{self.name} cannot inspect {image}. Pass another with --base.")
        if self.name == "buildah":
            user = facts["OCIv1"]["config"].get("User", "")
            return Base(facts["FromImageID"], facts["FromImageDigest"], user)
        # An image that docker has never pushed or pulled has only its ID.
        digest = (
            facts.get("Digest") or (facts["RepoDigests"] or [facts["Id"]])[0].rpartition("@")[2]
        )
        reference = image if self.name == "docker" else facts["Id"]
        return Base(reference, digest, facts["Config"].get("User", ""))

    def build(
        self, file: Path, context: Path, tag: str, base: Base, labels: Mapping[str, str]
    ) -> None:
        self._run(
            *_BUILD_OPTIONS[self.name],
            f"--file={file}",
            f"--tag={tag}",
            f"--build-arg=BASE={base.reference}",
            f"--build-arg=BASE_USER={base.user or 'root'}",
            *(f"--label={key}={value}" for key, value in labels.items()),
            str(context),
            show=True,
        )

    def save(self, tag: str, archive: Path) -> None:
        with atomic_path(archive) as partial:
            # From the archive's folder, as a colon in the path would end it.
            if self.name == "docker":
                self._run("save", "--output", partial.name, tag, folder=partial.parent)
            else:
                self._run("push", tag, f"oci-archive:{partial.name}:{tag}", folder=partial.parent)

    def _inspect(self, image: str) -> Any:
        command = [self.name, "inspect", "--type=image", image]
        result = subprocess.run(command, capture_output=True)
        if result.returncode:
            return None
        facts = json.loads(result.stdout)
        return facts[0] if isinstance(facts, list) else facts

    def _run(
        self, *arguments: str, folder: Path | None = None, show: bool = False, fix: str = ""
    ) -> str:
        output = sys.stderr if show else subprocess.PIPE
        result = subprocess.run([self.name, *arguments], cwd=folder, stdout=output, text=True)
        if result.returncode:
            raise GraftError(
                f"{self.name} {arguments[0]} failed; the cause is above. {fix}".strip()
            )
        return result.stdout or ""
