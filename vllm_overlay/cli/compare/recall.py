"""A text of far recall: a list of random names, numbers and codes, prose, and the list again."""

import random
import string
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

KINDS = ("name", "number", "code")
_PLACES = ("north", "south", "east", "west")
_ROOMS = ("kitchen", "library", "garage", "office", "garden", "cellar", "studio", "tower")
MAX_ENTRIES = len(_PLACES) * len(_ROOMS)


@dataclass(frozen=True)
class Item:
    kind: str
    places: range  # Of its tokens, in the second list.


@dataclass(frozen=True)
class RecallText:
    tokens: list[int]
    items: list[Item]

    @classmethod
    def of(
        cls,
        encode: Callable[[str], list[int]],
        start: Sequence[int],
        prose: Sequence[int],
        entries: int = MAX_ENTRIES,
        seed: int = 0,
    ) -> Self:
        """Each entry has one item of each kind. The second list has another order."""
        draw, tokens, items = random.Random(seed), list(start), []
        rooms = [f"{place} {room}" for place in _PLACES for room in _ROOMS][:entries]
        register = [(room, {kind: _draw(kind, draw) for kind in KINDS}) for room in rooms]
        for again in (False, True):
            tokens += encode("\n\nThe register again:" if again else "The register:")
            for room, values in register:
                tokens += encode(f"\nThe {room} has")
                for kind, value in values.items():
                    tokens += encode(f" the {kind}")
                    first = len(tokens)
                    tokens += encode(f" {value}")
                    items += [Item(kind, range(first, len(tokens)))] * again
            if not again:
                tokens += [*encode("\n\n"), *prose]
                draw.shuffle(register)
        return cls(tokens, items)

    @classmethod
    def within(
        cls,
        encode: Callable[[str], list[int]],
        start: Sequence[int],
        prose: Sequence[int],
        context: int,
    ) -> Self | None:
        """One that fills the context, at least a third of it with prose; or None if none fits."""
        for entries in (MAX_ENTRIES, 16, 8, 4):
            if (room := context - len(cls.of(encode, start, [], entries).tokens)) >= context / 3:
                return cls.of(encode, start, prose[:room], entries)
        return None


def _draw(kind: str, draw: random.Random) -> str:
    if kind == "name":
        syllables = (draw.choice("bdfgklmnprstvz") + draw.choice("aeiou") for _ in range(3))
        return "".join(syllables).title()
    alphabet = string.digits if kind == "number" else string.ascii_uppercase + string.digits
    return "".join(draw.choices(alphabet, k=6))
