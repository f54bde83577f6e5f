"""Finds the secrets in flags, and keeps them out of all that is shown or saved."""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import pairwise
from typing import Self

from vllm_overlay.cli.flags.words import config_path, flag_in, normalized, options, read_config

HIDDEN = "HIDDEN"
_FLAGS = ("--api-key", "--hf-token")
# Loaders, connectors and plugins name their own keys, so these are known by the words in them.
_KEY = re.compile(
    r"secret|passw|passphrase|credential|authoriz|cookie|connection.?string|access.?key"
    r"|(?<![a-z])(pwd?|pass|auth|bearer|sas|sig|signature|headers)$|keys?$|token$"
)
_OF_A_MODEL = re.compile(r"(bos|eos|pad|pard|unk|sep|cls|mask|image|video|audio|per|from)_token$")
_ASSIGNED = re.compile(r"""(?<![\w-])([\w-]++)(?=\\?["']?\s*[:=]\s*["']?([^\s"'&;,}]+))""")
_USERINFO = re.compile(r"://([^\s/]+|[^\s/:]*:\S+)@")
_PYDANTICS_COPY = re.compile(r"(?<=input_value=).*(?=, input_type=)")  # Cut in the middle.
_LONG = 8  # A shorter secret may be a part of any word or number.


class Secrets:
    """Hides the secrets of some flags in text that others have written: error messages and logs."""

    def __init__(self, words: Sequence[str]) -> None:
        found: set[str] = set()
        for group in options(normalized(words)):
            for _, value, is_secret in _values(group):
                _hidden(value, is_secret, found.add)
        found |= {part for text in found for part in _credentials(text)}
        found |= {line for text in found for line in text.splitlines() if len(line) >= _LONG}
        for _ in range(2):  # Escaped in JSON or by repr, and once more in a message.
            found |= {
                form
                for text in found
                for form in (json.dumps(text)[1:-1], repr(text)[1:-1], repr(f'"{text}')[2:-1])
            }
        self._pattern = "|".join(
            re.escape(text) if len(text) >= _LONG else rf"(?<!\w){re.escape(text)}(?!\w)"
            for text in sorted(found, key=len, reverse=True)
        )

    @classmethod
    def of(cls, flags: Sequence[str]) -> Self:
        """The secrets of these flags, and of their --config file."""
        words = normalized(flags)
        path = config_path(words)
        for key, value in read_config(path).items() if path is not None else ():
            for item in value if isinstance(value, list) else [value]:
                text = json.dumps(item, default=str) if isinstance(item, dict) else str(item)
                if _is_secret_flag(f"--{key}") and text.startswith("-"):
                    raise ValueError(
                        f"{key} in {path} starts with a dash, so vllm serve takes it for a flag. "
                        "Move it to the variable VLLM_API_KEY or HF_TOKEN."
                    )
                words += [] if item is None or isinstance(item, bool) else [f"--{key}={text}"]
        return cls(words)

    def __bool__(self) -> bool:
        return bool(self._pattern)

    def redact(self, text: str) -> str:
        return re.sub(self._pattern, HIDDEN, _PYDANTICS_COPY.sub(HIDDEN, text)) if self else text


def redacted(text: str, secrets: Iterable[Secrets]) -> str:
    for each in secrets:
        text = each.redact(text)
    return text


def refuse_dashed_key(words: Sequence[str]) -> None:
    """Refuses a key that starts with a dash: a parser would repeat it in an error."""
    flag = None
    for before, word in pairwise(["", *words]):
        if before.startswith("-"):
            flag = before.partition("=")[0] if _is_secret_flag(before) else None
        if flag and word.startswith("-") and not flag_in(word):
            raise ValueError(
                f"a word after {flag} starts with a dash, so vllm serve takes it for a flag. "
                f"Write {flag}=VALUE."
            )


def refuse_credentials(what: str, address: str) -> None:
    """Refuses credentials in a model's name or a server's address, which are shown."""
    if "://" in address and any(_credentials(address)):
        raise ValueError(f"{what} holds credentials. Give it without them.")


def with_hidden(words: Sequence[str]) -> list[str]:
    """Replaces each secret by HIDDEN. The rest of a JSON value stays."""
    return [
        f"{start}{_hidden(value, is_secret, lambda _: None)}"
        for group in options(words)
        for start, value, is_secret in _values(group)
    ]


def with_variables(words: Sequence[str]) -> list[tuple[str, str | None]]:
    """Each word up to a value that holds a secret, and a shell variable's name for that value."""
    parts: list[tuple[str, str | None]] = []
    for group in options(words):
        name = re.sub(r"\W+", "_", group[0].partition("=")[0], flags=re.ASCII).strip("_").upper()
        for start, value, is_secret in _values(group):
            if _hidden(value, is_secret, lambda _: None) == value:
                parts.append((start + value, None))
            else:
                taken = {variable for _, variable in parts}
                names = (name, *(f"{name}_{n + 2}" for n in range(len(taken))))
                parts.append((start, next(each for each in names if each not in taken)))
    return parts


def _values(group: Sequence[str]) -> Iterator[tuple[str, str, bool]]:
    """For each word of a flag: what precedes its value, the value, and whether that is secret."""
    flag, equals, value = group[0].partition("=")
    is_secret = _is_secret_flag(flag) or any(map(_is_secret_key, flag.rstrip("+").split(".")[1:]))
    yield flag + equals, value, is_secret
    yield from (("", word, is_secret) for word in group[1:])


def _is_secret_flag(word: str) -> bool:
    """Whether the flag takes a secret. vLLM allows underscores and abbreviations."""
    flag = word.partition("=")[0].replace("_", "-")
    return len(flag) > 2 and any(known.startswith(flag) for known in _FLAGS)


def _is_secret_key(key: str) -> bool:
    return bool(_KEY.search(key.lower())) and not _OF_A_MODEL.search(key)


def _credentials(text: str) -> Iterator[str]:
    """The credentials inside a URL, a connection string, or JSON that does not parse."""
    yield from (value for key, value in _ASSIGNED.findall(text) if _is_secret_key(key))
    yield from filter(None, (user.split(":", 1)[-1] for user in _USERINFO.findall(text)))


def _hidden(value: object, is_secret: bool, found: Callable[[str], None]) -> object:
    if isinstance(value, dict):
        return {k: _hidden(v, is_secret or _is_secret_key(k), found) for k, v in value.items()}
    if isinstance(value, list):
        return [_hidden(item, is_secret, found) for item in value]
    if value in (None, "") or isinstance(value, bool):
        return value
    if (text := str(value)).lstrip().startswith(("{", "[")):
        try:
            parsed = json.loads(text)
        except ValueError:
            pass
        else:
            shown = _hidden(parsed, is_secret, found)
            return value if shown == parsed else json.dumps(shown)
    if not is_secret and not any(_credentials(text)):
        return value
    found(text)
    return HIDDEN
