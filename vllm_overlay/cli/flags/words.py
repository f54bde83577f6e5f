"""The words of a `vllm serve` line, as far as they can be read without vLLM."""

import re
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

CONFIG = "--config"
FLAG = re.compile("--?[A-Za-z]")
_DOTTED = re.compile(r"--?[A-Za-z][\w-]*\.[^=\s]*")


def with_dotted_values(words: Sequence[str]) -> list[str]:
    """Joins a dotted key to a value with a dash by `=`, so that any parser reads it as vLLM's."""
    joined: list[str] = []
    for word in words:
        if joined and word.startswith("-") and _DOTTED.fullmatch(joined[-1]):
            joined[-1] += f"={word}"
        else:
            joined.append(word)
    return joined


def normalized(words: Sequence[str]) -> list[str]:
    """Joins dotted values, and splits `--config=FILE`, which vLLM takes and never reads."""
    return [
        part
        for word in with_dotted_values(words)
        for part in (word.split("=", 1) if word.startswith(f"{CONFIG}=") else [word])
    ]


def options(words: Sequence[str]) -> list[list[str]]:
    """Splits the words before each flag."""
    starts = [i for i, word in enumerate(words) if not i or FLAG.match(word)]
    return [[*words[start:end]] for start, end in pairwise([*starts, len(words)])]


def flag_in(word: str) -> str | None:
    """The flag without its value, if the word has the form of one. A random key has not."""
    match = re.match(r"(--[a-z][a-z0-9_-]*|-[A-Za-z]{1,3}\d?)(?=$|[.=])", word)
    return match[0] if match else None


def config_path(words: Sequence[str]) -> str | None:
    if words.count(CONFIG) > 1:
        raise ValueError("--config is given twice. Join the files into one.")
    if CONFIG in words[-1:]:
        raise ValueError("No config file follows --config. Name one.")
    return words[words.index(CONFIG) + 1] if CONFIG in words else None


def read_config(path: str) -> dict[str, Any]:
    """Reads a --config file. No message quotes it, as YAML's own do."""
    import yaml  # `info` needs no package.

    try:
        with open(path, encoding="utf-8") as file:
            settings = yaml.safe_load(file)
    except OSError as error:
        raise ValueError(f"--config {path} cannot be read: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise ValueError(f"--config {path} is not UTF-8 text. Save it as UTF-8.") from None
    except (yaml.YAMLError, ValueError) as error:
        mark = getattr(error, "problem_mark", None)
        where = f" at line {mark.line + 1}, column {mark.column + 1}" if mark else ""
        raise ValueError(
            f"--config {path} is not valid YAML{where}. Check its indentation and its quotes."
        ) from None
    if not isinstance(settings, dict) or not all(isinstance(key, str) for key in settings):
        raise ValueError(
            f"--config {path} holds no flags. Write lines such as `max-model-len: 4096`, or leave "
            "it out."
        )
    if "config" in settings:
        raise ValueError(f"--config {path} names another, which vLLM ignores. Join the files.")
    return settings
