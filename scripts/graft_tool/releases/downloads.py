"""Getting a pinned file, verified: from a folder, the cache, an index or its own location."""

import hashlib
import os
import re
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, Self
from urllib.error import URLError
from urllib.parse import unquote, urldefrag, urlsplit

from graft_tool.errors import NO_SPACE, GraftError, say
from graft_tool.files import ROOT, atomic_write, partial_file, sha256_of
from graft_tool.releases.index import (
    NETWORK_ERRORS,
    Index,
    Link,
    filename_in,
    links_in,
    without_credentials,
)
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

    def take(self, location: str) -> Pin:
        """A new pin for the file at this path or URL, which is copied into the cache."""
        with partial_file(self.cache) as partial:
            if _is_url(location):
                if self.offline:
                    raise GraftError("a URL cannot be read with --offline. Name a file.")
                url, fragment = urldefrag(location)
                name, location = filename_in(url), without_credentials(url)
                hashed = fragment.startswith("sha256=")
                known = Pin(name, fragment[7:].lower(), "its URL") if hashed else None
                _download_link(Index(PipSettings.load(), "vllm"), Link(name, url), known, partial)
            else:
                local = unquote(urlsplit(location).path) if location[:5] == "file:" else location
                if not (path := Path(local).expanduser().absolute()).is_file():
                    raise GraftError(f"{path} is not a file. Give a file's path, or a URL.")
                shutil.copyfile(path, partial)
                name, path = path.name, path.parent.resolve() / path.name
                location = str(path.relative_to(ROOT) if path.is_relative_to(ROOT) else path)
            pin = Pin(re.sub(r"[^\w.+-]", "_", name), sha256_of(partial), location=location)
            self._by_hash(pin).parent.mkdir(exist_ok=True)
            partial.replace(self._by_hash(pin))
        return pin

    def _by_hash(self, pin: Pin) -> Path:
        """Such a file may have the name of one of the index's."""
        return self.cache / pin.sha256[:16] / pin.filename

    def _fetch_located(self, pin: Pin, location: str) -> Path:
        cached = self._by_hash(pin)
        places = [cached, *([self.folder / pin.filename] if self.folder else [])]
        places += [] if _is_url(location) else [ROOT / location]
        failure = GraftError(
            f"{pin.filename} is not in the cache, and {location} is missing or may not be "
            "downloaded. Put it there, or name a folder that holds it with --upstream-dir."
        )
        for path in filter(Path.is_file, places):
            if (found := sha256_of(path)) == pin.sha256:
                return path
            failure = _wrong_hash(str(path), found, pin)
        if not (_is_url(location) and self._may_download):
            raise failure
        _download_link(Index(PipSettings.load(), "vllm"), Link(pin.filename, location), pin, cached)
        return cached

    def fetch(self, pin: Pin) -> Path:
        if pin.location:
            return self._fetch_located(pin, pin.location)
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


def _is_url(location: str) -> bool:
    return location.startswith(("http://", "https://"))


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
    outcome = "was not found" if index.all_answered else "could not be looked up"
    raise failure or GraftError(
        f"{pin.filename} {outcome}. Looked in:\n{index.describe()}\n"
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
                if getattr(error, "errno", None) in NO_SPACE:
                    raise
                # The index has tried again already, unless the body broke off.
                if attempt == _ATTEMPTS or isinstance(error, URLError):
                    raise GraftError(
                        f"the download of {source} failed: {error}. "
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
