"""Finding and opening a package's files on the package indexes that pip would use."""

import base64
import json
import netrc
import os
import ssl
import time
import urllib.request
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from email.utils import parsedate_to_datetime
from html.parser import HTMLParser
from http.client import HTTPException
from itertools import count
from pathlib import Path
from typing import Any
from urllib.error import HTTPError
from urllib.parse import unquote, urldefrag, urljoin, urlsplit

from graft_tool.errors import say
from graft_tool.files import decode
from graft_tool.releases.pip_settings import PipSettings

NETWORK_ERRORS = (OSError, HTTPException, ValueError)
_JSON_PAGE = "application/vnd.pypi.simple.v1+json"
_ANY_PAGE = f"{_JSON_PAGE}, application/vnd.pypi.simple.v1+html; q=0.1, text/html; q=0.01"
# As pip has them.
_PASSING_STATUSES = (429, 500, 502, 503, 504, 520, 527)
_FIRST_WAIT_S = 0.25


@dataclass(frozen=True)
class Link:
    filename: str
    url: str
    sha256: str | None = None
    yanked: bool = False


def without_credentials(url: str) -> str:
    parts = urlsplit(url)
    return url.replace(parts.netloc, parts.netloc.rpartition("@")[2], 1)


def filename_in(url: str) -> str:
    return unquote(urlsplit(url).path).rpartition("/")[2]


def links_in(folder: Path) -> list[Link]:
    return [Link(file.name, file.as_uri()) for file in sorted(folder.resolve().glob("*"))]


class _LinkParser(HTMLParser):
    def __init__(self, page_url: str) -> None:
        super().__init__()
        self.page_url = page_url
        self.links: list[Link] = []

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        attributes = dict(attrs)
        if tag == "base" and (target := attributes.get("href")):
            self.page_url = urljoin(self.page_url, target)
        if tag == "a" and (target := attributes.get("href")):
            url, fragment = urldefrag(urljoin(self.page_url, target))
            sha256 = fragment.removeprefix("sha256=") if fragment.startswith("sha256=") else None
            self.links.append(Link(filename_in(url), url, sha256, "data-yanked" in attributes))


def _json_links(page: bytes, page_url: str) -> list[Link]:
    links = []
    try:
        for file in json.loads(page)["files"]:
            url, sha256 = urljoin(page_url, file["url"]), file.get("hashes", {}).get("sha256")
            links.append(Link(filename_in(url), url, sha256, bool(file.get("yanked"))))
    except (KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"its JSON is no list of files ({error!r})") from None
    return links


def _wait_after(error: OSError, attempt: int) -> float | None:
    """The seconds until the next attempt. None for a fault that will not pass."""
    usual = _FIRST_WAIT_S * 2**attempt
    if not isinstance(error, HTTPError):
        passing = isinstance(getattr(error, "reason", error), ConnectionError | TimeoutError)
        return usual if passing else None
    if error.code not in _PASSING_STATUSES:
        return None
    if (asked := error.headers.get("Retry-After", "").strip()).isdecimal():
        return int(asked)
    with suppress(ValueError):
        return max(parsedate_to_datetime(asked).timestamp() - time.time(), 0)
    return usual


class Index:
    """pip's find-links and indexes, as one list of links."""

    def __init__(self, settings: PipSettings, package: str) -> None:
        self.settings = settings
        self.locations = [*settings.find_links]
        self.locations += [f"{index.rstrip('/')}/{package}/" for index in settings.indexes]
        # Why each location gave nothing, for the error that the caller may raise.
        self.failures: dict[str, str] = {}
        self.all_answered = True

    def links(self) -> Iterator[Link]:
        """Lazily, so that a local hit asks no server."""
        for location in self.locations:
            try:
                yield from self._links_at(location)
            except NETWORK_ERRORS as error:
                self.failures[location] = str(error)
                self.all_answered &= isinstance(error, HTTPError) and error.code == 404

    def describe(self) -> str:
        lines = [
            f"  {without_credentials(location)}: {self.failures.get(location, 'not listed')}"
            for location in self.locations
        ]
        return "\n".join(lines) or "  nowhere: pip's no-index is set"

    def open(self, url: str, accept: str = "*/*") -> Any:
        for attempt in count():
            try:
                return self._open_once(url, accept)
            except OSError as error:
                wait = _wait_after(error, attempt)
                if wait is None or attempt >= self.settings.retries:
                    raise
                say(f"{without_credentials(url)}: {error}; trying again in {wait:.1f} s")
                time.sleep(wait)

    def _open_once(self, url: str, accept: str) -> Any:
        request = urllib.request.Request(without_credentials(url), headers={"Accept": accept})
        if credentials := self._credentials(url):
            # Unredirected, so that a redirect to a file store does not get the password.
            token = base64.b64encode(credentials.encode()).decode()
            request.add_unredirected_header("Authorization", f"Basic {token}")
        proxy = self.settings.proxy
        opener = urllib.request.build_opener(
            urllib.request.ProxyHandler({"http": proxy, "https": proxy} if proxy else None),
            urllib.request.HTTPSHandler(context=self._tls(request.host)),
        )
        return opener.open(request, timeout=self.settings.timeout)

    def _links_at(self, location: str) -> list[Link]:
        parts = urlsplit(location)
        if parts.scheme in ("", "file"):
            path = Path(unquote(parts.path)).expanduser().resolve()
            if path.is_dir() and not (path / "index.html").exists():
                return links_in(path)
            location = (path / "index.html" if path.is_dir() else path).as_uri()
        with self.open(location, _ANY_PAGE) as response:
            if response.headers.get_content_type() in (_JSON_PAGE, "application/json"):
                return _json_links(response.read(), response.url)
            parser = _LinkParser(response.url)
            parser.feed(decode(response.read(), "utf-8-sig"))
        return parser.links

    def _credentials(self, url: str) -> str | None:
        target = urlsplit(url)
        for known in map(urlsplit, (url, *self.locations)):
            origin = (known.scheme, known.hostname, known.port)
            if known.username and origin == (target.scheme, target.hostname, target.port):
                return f"{unquote(known.username)}:{unquote(known.password or '')}"
        with suppress(OSError, netrc.NetrcParseError):
            if entry := netrc.netrc(os.environ.get("NETRC")).authenticators(target.hostname or ""):
                return f"{entry[0]}:{entry[2]}"
        return None

    def _tls(self, host: str) -> ssl.SSLContext:
        context = ssl.create_default_context()
        if cert := self.settings.cert:
            cert = os.path.expanduser(cert)
            context.load_verify_locations(*((None, cert) if os.path.isdir(cert) else (cert, None)))
        if self.settings.client_cert:
            context.load_cert_chain(os.path.expanduser(self.settings.client_cert))
        if {host, host.partition(":")[0]} & set(self.settings.trusted_hosts):
            context.check_hostname = False
            context.verify_mode = ssl.CERT_NONE
        return context
