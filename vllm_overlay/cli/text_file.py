"""The option --text."""

from pathlib import Path


def read_text(path: Path, max_characters: int) -> str:
    try:
        with path.open(encoding="utf-8-sig") as file:
            return file.read(max_characters)
    except UnicodeDecodeError as error:
        raise ValueError(
            f"{path} is not UTF-8 text ({error.reason}). Save it as UTF-8, or give another --text."
        ) from None
