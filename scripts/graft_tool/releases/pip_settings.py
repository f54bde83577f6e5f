"""pip's index and network settings, read without pip, which may not be installed."""

import configparser
import os
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from graft_tool.errors import GraftError

DEFAULT_INDEX = "https://pypi.org/simple"
_SECTIONS = ("global", "install", "download")


@dataclass(frozen=True)
class PipSettings:
    indexes: tuple[str, ...]
    find_links: tuple[str, ...]
    trusted_hosts: tuple[str, ...]
    cert: str | None
    client_cert: str | None
    proxy: str | None
    timeout: float
    retries: int = 5

    @classmethod
    def load(cls) -> Self:
        values = _read_files()
        for key, value in os.environ.items():
            if key.startswith("PIP_") and value:
                values[_option_name(key.removeprefix("PIP_"))] = value
        indexes = [values.get("index-url", DEFAULT_INDEX)]
        indexes += values.get("extra-index-url", "").split()
        no_index = values.get("no-index", "").lower() in ("1", "y", "yes", "t", "true", "on")
        try:
            timeout = float(values.get("timeout", 60))
        except ValueError:
            raise GraftError(f"pip's timeout is {values['timeout']!r}. Give seconds.") from None
        if not (retries := values.get("retries", str(cls.retries))).isdecimal():
            raise GraftError(f"pip's retries is {retries!r}. Give a number.")
        return cls(
            indexes=() if no_index else tuple(indexes),
            find_links=tuple(values.get("find-links", "").split()),
            trusted_hosts=tuple(values.get("trusted-host", "").split()),
            cert=values.get("cert")
            or os.environ.get("REQUESTS_CA_BUNDLE")
            or os.environ.get("CURL_CA_BUNDLE"),
            client_cert=values.get("client-cert"),
            proxy=values.get("proxy"),
            timeout=timeout,
            retries=int(retries),
        )


def _option_name(key: str) -> str:
    name = key.lower().replace("_", "-").removeprefix("--")
    return "timeout" if name == "default-timeout" else name


def _config_files() -> list[Path]:
    """In pip's order: a later file overrides an earlier one."""
    named = os.environ.get("PIP_CONFIG_FILE")
    if named == os.devnull:
        return []
    system = (os.environ.get("XDG_CONFIG_DIRS") or "/etc/xdg").split(os.pathsep)
    files = [Path(folder, "pip/pip.conf") for folder in system] + [Path("/etc/pip.conf")]
    if not (named and Path(named).exists()):
        user = os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config"
        files += [Path.home() / ".pip/pip.conf", Path(user, "pip/pip.conf")]
    files.append(Path(sys.prefix, "pip.conf"))
    return [*files, Path(named)] if named else files


def _read_files() -> dict[str, str]:
    parser = configparser.RawConfigParser()
    parser.optionxform = _option_name  # type: ignore[assignment]
    try:
        parser.read(_config_files(), encoding="utf-8-sig")
    except (configparser.Error, UnicodeDecodeError) as error:
        raise GraftError(f"pip's configuration cannot be read. Correct it: {error}") from None
    sections = [parser[name] for name in _SECTIONS if name in parser]
    return {key: value for section in sections for key, value in section.items() if value}
