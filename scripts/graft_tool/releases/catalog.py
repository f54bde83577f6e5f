"""Which releases upstream has published, and the pins for one of them."""

import re
from functools import cached_property

from graft_tool.errors import GraftError, say
from graft_tool.releases.downloads import Downloads
from graft_tool.releases.index import Link
from graft_tool.releases.pins import ARCHITECTURES, RELEASE, SDIST_SUFFIX, Pins, wheel_suffix

_FINAL_SDIST = re.compile(rf"vllm-(\d+(?:\.\d+)+(?:\.post\d+)?){SDIST_SUFFIX}")


class Catalog:
    def __init__(self, downloads: Downloads) -> None:
        self._downloads = downloads

    @cached_property
    def _listing(self) -> tuple[list[Link], str]:
        return self._downloads.listing()

    @property
    def _links(self) -> list[Link]:
        return self._listing[0]

    def release_named(self, name: str) -> str:
        if name == "latest":
            complete = [release for release in self.finals() if self._wheels(release)]
            if not complete:
                raise self._not_found("no release of vLLM with an sdist and a wheel was found")
            return complete[-1]
        if not RELEASE.fullmatch(release := name.removeprefix("v")):
            raise GraftError(f"{name!r} is not a release. Write one such as 0.36.0, or latest.")
        return release

    def pins(self, release: str, *, wheels: bool) -> Pins:
        if not (sdist := self._find(release, SDIST_SUFFIX)):
            known = ", ".join(self.finals()[-5:]) or "none"
            raise self._not_found(f"vllm-{release}.tar.gz was not found (newest releases: {known})")
        binaries = self._wheels(release) if wheels else []
        if wheels and not binaries:
            raise self._not_found(f"no wheel of vLLM {release} was found")
        if 0 < len(binaries) < len(ARCHITECTURES):
            say(f"warning: of the wheels, only {binaries[0].filename} is there to be pinned")
        return Pins(release, tuple(map(self._downloads.pin, (sdist, *binaries))))

    def pins_after(self, pinned: Pins, name: str, *, wheels: bool) -> Pins:
        """The pins for a move from these to a published release."""
        release = self.release_named(name)
        if not pinned.is_own:
            return pinned if release == pinned.release else self.pins(release, wheels=wheels)
        say("warning: the index's wheels replace your own base. To stay on one, pass --wheel.")
        return self.pins(release, wheels=wheels)

    def finals(self) -> list[str]:
        """Oldest first, without release candidates and yanked releases."""
        matches = (_FINAL_SDIST.fullmatch(link.filename) for link in self._links if not link.yanked)
        return sorted({match[1] for match in matches if match}, key=_order)

    def _wheels(self, release: str) -> list[Link]:
        found = (self._find(release, wheel_suffix(machine)) for machine in sorted(ARCHITECTURES))
        return [link for link in found if link]

    def _find(self, release: str, suffix: str) -> Link | None:
        pattern = re.compile(re.escape(f"vllm-{release}") + suffix)
        links = [link for link in self._links if pattern.fullmatch(link.filename)]
        # Of several manylinux tags, the first by name runs on the most systems.
        return min(links, key=lambda link: (link.yanked, link.filename), default=None)

    def _not_found(self, what: str) -> GraftError:
        return GraftError(
            f"{what}. Looked in:\n{self._listing[1]}\nCheck the release and pip's index settings, "
            "use the cache with --offline, or name a folder of its files with --upstream-dir."
        )


def _order(release: str) -> tuple[list[int], int]:
    numbers, _, post = release.partition(".post")
    return [int(number) for number in numbers.split(".")], int(post or -1)
