"""The types of the commands' own numeric options."""

import argparse
import math
from collections.abc import Callable

_SUFFIXES = {"k": 1000, "K": 1024, "m": 1000**2, "M": 1024**2}  # As --max-model-len takes them.


def count(least: int) -> Callable[[str], int]:
    """A whole number, perhaps with a suffix, as in 128k."""

    def number(text: str) -> int:
        unit = _SUFFIXES.get(text[-1:])
        value = real(0)(text[:-1]) * unit if unit else int(text)
        if value < least:
            raise argparse.ArgumentTypeError(f"it must be {least} or more")
        return round(value)

    return number


def real(least: float, most: float = math.inf) -> Callable[[str], float]:
    """A finite number in a range."""

    def number(text: str) -> float:
        if not (least <= (value := float(text)) <= most and math.isfinite(value)):
            limit = f"from {least} to {most}" if most < math.inf else f"{least} or more"
            raise argparse.ArgumentTypeError(f"it must be {limit}")
        return value

    return number
