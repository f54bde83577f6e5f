"""The words of a `vllm serve` line, as far as they can be read without vLLM."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

CONFIG = "--config"
_DOTTED = re.compile(r"--?[A-Za-z][\w-]*\.[^=\s]*")
_SHORT = {"-ac": "--attention-config", "-sc": "--speculative-config"}


def with_dotted_values(words: Sequence[str]) -> list[str]:
    """vLLM gives a dotted key the next word even if that has a dash. With `=`, any parser does."""
    joined: list[str] = []
    for word in words:
        if joined and word.startswith("-") and _DOTTED.fullmatch(joined[-1]):
            joined[-1] += f"={word}"
        else:
            joined.append(word)
    return joined


def normalized(words: Sequence[str]) -> list[str]:
    """Also with `--config FILE` for `--config=FILE`, which vLLM takes and never reads."""
    return [
        part
        for word in with_dotted_values(words)
        for part in (word.split("=", 1) if word.startswith(f"{CONFIG}=") else [word])
    ]


def options(words: Sequence[str]) -> Iterator[tuple[str, list[str]]]:
    """Each flag's plain name, and the words that it takes up. vLLM has many spellings of one."""
    starts = [i for i, word in enumerate(words) if not i or re.match("--?[A-Za-z]", word)]
    for start, end in zip(starts, [*starts[1:], len(words)], strict=False):
        name = re.split("[.=]", words[start])[0].replace("_", "-")
        yield _SHORT.get(name, name), [*words[start:end]]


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
    """No message quotes the file, as YAML's own do."""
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
