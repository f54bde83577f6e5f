"""Getting a pinned file, verified: from a folder, the cache or an index."""

import hashlib
import os
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, Self

from graft_tool.errors import GraftError, say
from graft_tool.files import atomic_write, sha256_of
from graft_tool.releases.index import NETWORK_ERRORS, Index, Link, links_in, without_credentials
from graft_tool.releases.pins import Pin
from graft_tool.releases.pip_settings import PipSettings

_MIB = 2**20
_ATTEMPTS = 3


def cache_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "graft")
    return Path(os.environ.get("GRAFT_CACHE_DIR") or default)


@dataclass(frozen=True)
class Downloads:
    cache: Path
    folder: Path | None = None  # If given, the only source.
    offline: bool = False

    @classmethod
    def from_environment(cls, folder: Path | None = None, offline: bool = False) -> Self:
        named = os.environ.get("GRAFT_UPSTREAM_DIR")
        return cls(
            cache_folder() / "downloads",
            folder or (Path(named) if named else None),
            offline or os.environ.get("GRAFT_OFFLINE", "").lower() in ("1", "true", "yes", "on"),
        )

    @property
    def _local(self) -> Path:
        return self.folder or self.cache

    @property
    def _may_download(self) -> bool:
        return not (self.folder or self.offline)

    def listing(self) -> tuple[list[Link], str]:
        """vLLM's files on offer, and for an error message, the places that were asked."""
        if not self._may_download:
            return links_in(self._local), f"  {self._local}"
        index = Index(PipSettings.load(), "vllm")
        return list(index.links()), index.describe()

    def pin(self, link: Link) -> Pin:
        """A new pin for a file of the listing: the hash that its index gives, or else its own."""
        if link.sha256:
            return Pin(link.filename, link.sha256.lower(), "the index")
        path = self._local / link.filename
        if self._may_download:
            _download_link(Index(PipSettings.load(), "vllm"), link, None, path)
        return Pin(link.filename, sha256_of(path))

    def fetch(self, pin: Pin) -> Path:
        path = self._local / pin.filename
        if path.is_file():
            if (found := sha256_of(path)) == pin.sha256:
                return path
            if not self._may_download:
                raise _wrong_hash(str(path), found, pin)
            say(f"{path} does not have its pinned sha256; downloading it again")
        elif not self._may_download:
            raise GraftError(
                f"{pin.filename} is not in {path.parent}. Copy it there, or allow a download: "
                "leave out --offline and --upstream-dir (GRAFT_OFFLINE, GRAFT_UPSTREAM_DIR)."
            )
        _download(pin, path)
        return path


def _wrong_hash(source: str, found: str, pin: Pin) -> GraftError:
    return GraftError(
        f"{source} has sha256 {found}, but {pin.origin} pins {pin.sha256}. "
        "Replace the file with upstream's, or correct the pin."
    )


def _download(pin: Pin, path: Path) -> None:
    index = Index(PipSettings.load(), pin.filename.partition("-")[0])
    failure = None
    for link in index.links():
        if link.filename == pin.filename:
            try:
                return _download_link(index, link, pin, path)
            except GraftError as error:
                failure = error  # Another mirror may have a good copy.
    raise failure or GraftError(
        f"{pin.filename} was not found. Looked in:\n{index.describe()}\n"
        "Check pip's index settings, or name a folder that holds it with --upstream-dir."
    )


def _download_link(index: Index, link: Link, pin: Pin | None, path: Path) -> None:
    source = without_credentials(link.url)
    with atomic_write(path) as file:
        for attempt in range(1, _ATTEMPTS + 1):
            try:
                found = _copy(index, link, file)
                break
            except NETWORK_ERRORS as error:
                if attempt == _ATTEMPTS:
                    raise GraftError(
                        f"the download of {source} failed {_ATTEMPTS} times: {error}. "
                        "Try again, or name a folder that holds the file with --upstream-dir."
                    ) from None
        if pin and found != pin.sha256:
            raise _wrong_hash(source, found, pin)


def _copy(index: Index, link: Link, file: BinaryIO) -> str:
    """Fill the file from its start, show the progress, and return the sha256."""
    file.seek(0)
    file.truncate()
    digest = hashlib.sha256()
    with index.open(link.url) as response:
        size = int(response.headers.get("Content-Length") or 0)
        total = f" of {size / _MIB:.0f}" if size else ""
        # A terminal gets one line that changes; a log gets a few lines.
        step, end = (_MIB, "\r") if sys.stderr.isatty() else (32 * _MIB, "\n")
        say(f"downloading {link.filename}")
        while chunk := response.read(_MIB):
            file.write(chunk)
            digest.update(chunk)
            if file.tell() % step < len(chunk):
                print(
                    f"  {file.tell() / _MIB:.0f}{total} MiB", end=end, file=sys.stderr, flush=True
                )
    if file.tell() < size:
        raise ConnectionError(f"it ended after {file.tell()} of {size} bytes")
    print(f"  {file.tell() / _MIB:.1f} MiB, done", file=sys.stderr)
    return digest.hexdigest()
