"""How much a real model still recalls from far back, in each KV format. Runs on the CPU.

    python benchmarks/dotcache_recall.py [MODEL ...]

A text lists random names, numbers and codes, goes on with prose, and repeats the list in another
order. Only the repeated items are scored, each after its label and with the true text before it.
"""

import argparse
import random
import string
from dataclasses import dataclass
from pydoc_data.topics import topics
from typing import Any

import torch
from transformers import AutoTokenizer, PreTrainedTokenizerBase

import quality_texts
from dotcache_quality import MODELS, Format, Model, Pair, dotcache, engine_bases, fp8
from harness.results import RESULTS, load, write
from quality_texts import Window
from vllm_overlay.dotcache.calibration.sample import CALIBRATION_TOKENS
from vllm_overlay.dotcache.ops.format import PageFormat

ENTRIES, PROSE_TOKENS = 32, 1500
_PLACES = ("north", "south", "east", "west")
_ROOMS = ("kitchen", "library", "garage", "office", "garden", "cellar", "studio", "tower")


@dataclass(frozen=True)
class Item:
    kind: str
    rows: slice  # Of the predictions.


def _draw(kind: str, draw: random.Random) -> str:
    if kind == "name":
        return "".join(
            draw.choice("bdfgklmnprstvz") + draw.choice("aeiou") for _ in range(3)
        ).title()
    alphabet = string.digits if kind == "number" else string.ascii_uppercase + string.digits
    return "".join(draw.choices(alphabet, k=6))


def recall_text(tokenizer: PreTrainedTokenizerBase) -> tuple[Window, list[Item]]:
    draw, kinds = random.Random(0), ("name", "number", "code")
    rooms = [f"{place} {room}" for place in _PLACES for room in _ROOMS][:ENTRIES]
    entries = [(room, {kind: _draw(kind, draw) for kind in kinds}) for room in rooms]
    tokens: list[int] = []

    def add(text: str) -> slice:
        first = len(tokens)
        tokens.extend(tokenizer.encode(text, add_special_tokens=False))
        return slice(first - 1, len(tokens) - 1)

    def add_list() -> list[Item]:
        items = []
        for room, values in entries:
            add(f"\nThe {room} has")
            for kind, value in values.items():
                add(f" the {kind}")
                items.append(Item(kind, add(f" {value}")))
        return items

    add("The register:")
    add_list()
    tokens += tokenizer.encode("\n\n" + topics["formatstrings"])[:PROSE_TOKENS]
    draw.shuffle(entries)
    add("\n\nThe register again:")
    items = add_list()
    return Window("recall", tokens), items


def _only(part: int, through: Format) -> Format:
    """Round the keys (0) or the values (1), and keep the others exact."""

    def partly(layer: int, start: int, keys: torch.Tensor, values: torch.Tensor) -> Pair:
        rounded = through(layer, start, keys, values)
        return (keys, rounded[1]) if part else (rounded[0], values)

    return partly


def measure(name: str) -> dict[str, Any]:
    model, tokenizer = Model(name), AutoTokenizer.from_pretrained(name)
    bases, _ = engine_bases(name, quality_texts.for_calibration(tokenizer, CALIBRATION_TOKENS))
    k4v4, k8v4 = (dotcache(bases, PageFormat(bases[0].key_gain.shape[1], bits)) for bits in (4, 8))
    formats = {"exact": None, "fp8": fp8, "dotcache_k8v4": k8v4, "dotcache_k4v4": k4v4}
    formats |= {"4-bit keys alone": _only(0, k4v4), "4-bit values alone": _only(1, k4v4)}
    window, items = recall_text(tokenizer)
    exact, targets, rows = model.states(window), torch.tensor(window.tokens[1:]), {}
    for label, through in formats.items():
        states = model.states(window, through) if through else exact
        kl = model.compare(window, exact, states)[:, 0]
        recalled = dict.fromkeys((item.kind for item in items), 0)
        for item in items:
            likeliest = model.model.lm_head(states[item.rows]).argmax(-1)
            recalled[item.kind] += likeliest.equal(targets[item.rows])
        mean = torch.cat([kl[item.rows] for item in items]).mean().item()
        rows[label] = {"kl": round(mean, 5), "recalled": recalled}
        print(name, label, rows[label], flush=True)
    return {"tokens": len(window.tokens), "entries": ENTRIES, "formats": rows}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS[:1], metavar="MODEL")
    path = RESULTS / "dotcache_recall.json"
    for name in parser.parse_args().models:
        with torch.inference_mode():
            write(path, load(path) | {name: measure(name)})


if __name__ == "__main__":
    main()
