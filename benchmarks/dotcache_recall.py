"""How much a real model still recalls from far back, in each KV format. Runs on the CPU.

    python benchmarks/dotcache_recall.py [MODEL ...]

A text lists random names, numbers and codes, goes on with prose, and repeats the list in another
order. Only the repeated items are scored, each after its label and with the true text before it.
"""

import argparse
from functools import partial
from pydoc_data.topics import topics
from typing import Any

import torch
from transformers import AutoTokenizer, PreTrainedTokenizerBase

import quality_texts
from dotcache_quality import MODELS, Cache, Format, Model, Pair, dotcache, engine_bases, fp8
from harness.results import RESULTS, load, write
from quality_texts import Window
from vllm_overlay.cli.compare.recall import KINDS, RecallText
from vllm_overlay.dotcache.calibration.sample import CALIBRATION_TOKENS
from vllm_overlay.dotcache.ops.format import DEFAULT_TAIL, PageFormat

# Each kind of text's entries, its tokens of prose, and how many such texts are drawn.
TEXTS = {"far recall": (32, 1500, 1), "near recall": (4, 50, 8)}


def recall_texts(tokenizer: PreTrainedTokenizerBase, kind: str) -> list[RecallText]:
    encode = partial(tokenizer.encode, add_special_tokens=False)
    (entries, length, count), prose = TEXTS[kind], encode(topics["formatstrings"][:12000])
    return [RecallText.of(encode, [], prose[:length], entries, seed) for seed in range(count)]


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
    caches = {"exact": None, "fp8": Cache(fp8), "dotcache_k8v4": Cache(k8v4, DEFAULT_TAIL)}
    caches |= {"dotcache_k4v4": Cache(k4v4, DEFAULT_TAIL), "dotcache_k4v4, no tail": Cache(k4v4)}
    for part, label in enumerate(("4-bit keys alone", "4-bit values alone")):
        caches[label] = Cache(_only(part, k4v4), DEFAULT_TAIL)
    results = {}
    for kind in TEXTS:
        texts = recall_texts(tokenizer, kind)
        exact = [_predictions(model, text, None) for text in texts]
        rows = {}
        for label, cache in caches.items():
            ours = [_predictions(model, text, cache) for text in texts] if cache else exact
            rows[label] = _figures(texts, torch.cat(exact), torch.cat(ours))
            print(name, kind, label, rows[label], flush=True)
        results[kind] = {"tokens": len(texts[0].tokens), "formats": rows}
    return results


def _predictions(model: Model, text: RecallText, cache: Cache | None) -> torch.Tensor:
    """The logprobs for each token of each item."""
    states = model.states(Window("recall", text.tokens), cache)
    rows = [place - 1 for item in text.items for place in item.places]
    return model.model.lm_head(states[rows]).log_softmax(-1)


def _figures(texts: list[RecallText], exact: torch.Tensor, ours: torch.Tensor) -> dict[str, Any]:
    items = [(item, text.tokens) for text in texts for item in text.items]
    likeliest = ours.argmax(-1).split([len(item.places) for item, _ in items])
    recalled = dict.fromkeys(KINDS, 0.0)
    for (item, tokens), found in zip(items, likeliest, strict=True):
        is_right = found.tolist() == [tokens[place] for place in item.places]
        recalled[item.kind] += is_right * len(KINDS) / len(items)
    kl = (exact.exp() * (exact - ours)).sum(-1).mean().item()
    return {"kl": round(kl, 5), "recalled": recalled}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS[:1], metavar="MODEL")
    path = RESULTS / "dotcache_recall.json"
    for name in parser.parse_args().models:
        with torch.inference_mode():
            write(path, load(path) | {name: measure(name)})


if __name__ == "__main__":
    main()
