"""The container engines, where their commands differ."""

import json
import platform as host
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from graft_tool.errors import GraftError
from graft_tool.files import atomic_path

# Those that need no daemon come first: a docker client may be there with no engine behind it.
ENGINES = ("buildah", "podman", "docker")
PLATFORMS = {"x86_64": "linux/amd64", "aarch64": "linux/arm64"}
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
    platform: str | None = None


@dataclass(frozen=True)
class Engine:
    name: str
    registry_options: Sequence[str] = ()

    @classmethod
    def find(cls, name: str | None = None, *, insecure: bool = False) -> Self:
        wanted = [name] if name else ENGINES
        if found := next(filter(shutil.which, wanted), None):
            if insecure and found == "docker":
                raise GraftError(
                    "docker takes insecure registries from its daemon.json. List it there."
                )
            return cls(found, ("--tls-verify=false",) if insecure else ())
        raise GraftError(f"{' or '.join(wanted)} is not on PATH. Install one to build an image.")

    def base(self, image: str, platform: str | None = None) -> Base:
        """Pulled only if it is not here yet for this platform. The default is this machine's."""
        machine = host.machine().lower()
        platform = platform or PLATFORMS.get(machine, f"linux/{machine}")
        found = self._describe(image)
        if found is None or found.platform != platform:
            fix = "Check the name, or pass another with --base."
            pulled = self._run(
                "pull", *self.registry_options, f"--platform={platform}", image, fix=fix
            )
            # The others print the image's ID, which also names what came from an archive.
            found = self._describe(image if self.name == "docker" else pulled.split()[-1])
        if found is None:
            raise GraftError(f"{self.name} cannot inspect {image}. Pass another with --base.")
        if found.platform != platform:
            raise GraftError(
                f"{image} is for {found.platform}, and not for {platform}. "
                "Pass another --base or --platform."
            )
        return found

    def build(
        self, file: Path, context: Path, tag: str, base: Base, labels: Mapping[str, str]
    ) -> None:
        self._remove_manifest(tag)
        self._run(
            *_BUILD_OPTIONS[self.name],
            f"--file={file}",
            f"--tag={tag}",
            *([f"--platform={base.platform}"] if base.platform else []),
            f"--build-arg=BASE={base.reference}",
            f"--build-arg=BASE_USER={base.user or 'root'}",
            *(f"--label={key}={value}" for key, value in labels.items()),
            str(context),
            show=True,
        )

    def join(self, tag: str, images: Sequence[str]) -> None:
        """Give the tag to a manifest that lists these images."""
        self._remove_manifest(tag)
        if self._inspect(tag):
            self._run(*(("untag", tag, tag) if self.name == "podman" else ("rmi", tag)))
        self._run("manifest", "create", tag)
        for image in images:
            self._run("manifest", "add", tag, f"containers-storage:{image}")

    def push(self, tag: str) -> str:
        """Returns the image's name by digest."""
        fix = f"Check the tag and {self.name} login. A registry without TLS needs --insecure."
        if self.name == "docker":
            digest = re.findall(r"digest: (sha256:\w+)", self._run("push", tag, fix=fix))[-1]
        else:
            with tempfile.NamedTemporaryFile("r") as file:
                options = (
                    *self.registry_options,
                    f"--digestfile={file.name}",
                    tag,
                    f"docker://{tag}",
                )
                self._run(*self._push_command(tag), *options, show=True, fix=fix)
                digest = Path(file.name).read_text().strip()
        return f"{re.sub(r':[^:/]+$', '', tag)}@{digest}"

    def save(self, tag: str, archive: Path) -> None:
        with atomic_path(archive) as partial:
            # From the archive's folder, as a colon in the path would end it.
            if self.name == "docker":
                self._run("save", "--output", partial.name, tag, folder=partial.parent)
            else:
                target = f"oci-archive:{partial.name}:{tag}"
                self._run(*self._push_command(tag), tag, target, folder=partial.parent)

    def _push_command(self, tag: str) -> Sequence[str]:
        return ("manifest", "push", "--all") if self._is_manifest(tag) else ("push",)

    def _is_manifest(self, tag: str) -> bool:
        command = [self.name, "manifest", "exists", tag]
        return self.name != "docker" and not subprocess.run(command, capture_output=True).returncode

    def _remove_manifest(self, tag: str) -> None:
        """That of an earlier build. The images that it lists stay."""
        if self._is_manifest(tag):
            self._run("manifest", "rm", tag)

    def _describe(self, image: str) -> Base | None:
        if (facts := self._inspect(image)) is None:
            return None
        if self.name == "buildah":
            config = facts["OCIv1"]
            user, platform = config["config"].get("User", ""), f"linux/{config['architecture']}"
            return Base(facts["FromImageID"], facts["FromImageDigest"], user, platform)
        # An image that docker has never pushed or pulled has only its ID.
        digest = (
            facts.get("Digest") or (facts["RepoDigests"] or [facts["Id"]])[0].rpartition("@")[2]
        )
        reference = image if self.name == "docker" else facts["Id"]
        user, platform = facts["Config"].get("User", ""), f"linux/{facts['Architecture']}"
        return Base(reference, digest, user, platform)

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
