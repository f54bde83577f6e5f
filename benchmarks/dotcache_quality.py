"""How far each KV format moves a real model's predictions. Runs on the CPU; downloads two models.

    python benchmarks/dotcache_quality.py [--chart] [MODEL ...]

Every attended key and value is read back through the format, as in a decode step. DotCache reads
each query's newest tokens exactly.
DotCache's statistics come from vLLM's engine: on a GPU if there is one, else the tests' CPU engine.
"""

import argparse
import copy
import sys
import tempfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from huggingface_hub import snapshot_download
from transformers import AttentionInterface, AutoModelForCausalLM, AutoTokenizer

import quality_texts
from harness.results import RESULTS, load, write
from quality_texts import LONGEST, Window
from vllm_overlay.dotcache.calibration.sample import CALIBRATION_TOKENS
from vllm_overlay.dotcache.ops import reference
from vllm_overlay.dotcache.ops.basis import Basis, rotate, rotate_back
from vllm_overlay.dotcache.ops.format import DEFAULT_TAIL, PageFormat

if TYPE_CHECKING:
    from transformers.models.llama.modeling_llama import LlamaAttention
    from vllm import LLM
    from vllm.v1.worker.gpu_worker import Worker

MODELS = ("HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct")
# Only these read the further texts, of which the whole context is slow.
COMPARED = ("fp8", "dotcache_k4v4")
Pair = tuple[torch.Tensor, torch.Tensor]
Format = Callable[[int, int, torch.Tensor, torch.Tensor], Pair]  # Layer, start, keys, values.
_QUERIES = 256  # That attend at one time.
# As in Gemma 3, five layers in six get it. The first token stays in sight and exact: this model was
# trained without a window, and needs its sink.
SLIDING_WINDOW = 256


class Cache(NamedTuple):
    through: Format
    tail: int = 0


def fp8(layer: int, start: int, keys: torch.Tensor, values: torch.Tensor) -> Pair:
    """With a scale of 1, as vLLM has without a calibrated checkpoint."""
    return keys.to(torch.float8_e4m3fn).float(), values.to(torch.float8_e4m3fn).float()


def int4(layer: int, start: int, keys: torch.Tensor, values: torch.Tensor) -> Pair:
    """The scheme of int4_per_token_head: a Hadamard rotation, an fp32 scale, a whole zero."""

    def through(vectors: torch.Tensor) -> torch.Tensor:
        low, high = (vectors := rotate(vectors)).aminmax(dim=-1, keepdim=True)
        scale = ((high - low) / 15).clamp_min(1e-6)
        zero = (-low / scale).round().clamp(0, 15)
        return rotate_back(((vectors / scale + zero).round().clamp(0, 15) - zero) * scale)

    return through(keys), through(values)


def dotcache(bases: list[Basis], form: PageFormat) -> Format:
    def through(layer: int, start: int, keys: torch.Tensor, values: torch.Tensor) -> Pair:
        codes = reference.encode(keys, values, bases[layer], form, start)
        return reference.decode(*codes, bases[layer], start)

    return through


def _bases_on(worker: "Worker", prompt: list[int], file: Path) -> list[list[Basis]]:
    from vllm_overlay.dotcache.calibration.calibrator import Calibrator
    from vllm_overlay.dotcache.calibration.layers import layers_of
    from vllm_overlay.dotcache.calibration.measuring import join_ranks, measure_rank

    config, layers = worker.vllm_config, layers_of(worker)
    live = [layer.impl.basis(worker.device) for layer in layers]
    automatic = copy.deepcopy(live)
    join_ranks(config, [measure_rank(worker, [prompt])]).save(file)
    config.additional_config = {"dotcache": {"calibration": str(file)}}
    Calibrator(config, layers).calibrate(worker, layers)
    return [[basis.to(torch.device("cpu")) for basis in bases] for bases in (automatic, live)]


def _bases_in(llm: "LLM", prompt: list[int], file: Path) -> list[list[Basis]]:
    return llm.collective_rpc(_bases_on, args=(prompt, file))[0]


def engine_bases(name: str, prompt: list[int]) -> list[list[Basis]]:
    """Each layer's: as the engine starts, and under a calibration file made from the prompt."""
    sys.path.append(str(Path(__file__).parents[1] / "tests"))
    from support.dotcache_models import start

    model = snapshot_download(name, allow_patterns=["*.json", "*.safetensors"])
    options = {"max_model_len": LONGEST, "max_num_batched_tokens": 2048}
    options |= {"kv_cache_memory_bytes": 2**27, "skip_tokenizer_init": False}
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        with start(model, folder, **options) as engine:
            return engine.call(_bases_in, prompt, folder / "calibration")


class Model:
    def __init__(self, name: str) -> None:
        AttentionInterface.register("through_format", self._attend)
        options = {"dtype": torch.float32, "attn_implementation": "through_format"}
        self.model = AutoModelForCausalLM.from_pretrained(name, **options)

    def states(self, window: Window, cache: Cache | None = None) -> torch.Tensor:
        """Those from which each token but the first is predicted."""
        self._cache, self._window = cache, window
        tokens = torch.tensor([window.tokens])
        positions = window.start + torch.arange(tokens.shape[1])[None]
        output = self.model.model(tokens, position_ids=positions, use_cache=False)
        return output.last_hidden_state[0, :-1]

    def compare(self, window: Window, exact: torch.Tensor, states: torch.Tensor) -> torch.Tensor:
        """[tokens, 3]: the KL, whether the likeliest tokens agree, and the loss."""
        rows, targets = [], torch.tensor(window.tokens[1:])[:, None]
        for *pair, target in zip(*(t.split(256) for t in (exact, states, targets)), strict=True):
            theirs, ours = (self.model.lm_head(part).log_softmax(-1) for part in pair)
            kl, agree = (
                (theirs.exp() * (theirs - ours)).sum(-1),
                theirs.argmax(-1) == ours.argmax(-1),
            )
            rows.append(torch.stack([kl, agree, -ours.gather(1, target)[:, 0]], 1))
        return torch.cat(rows)

    def _attend(
        self, module: "LlamaAttention", *tensors: torch.Tensor, scaling: float, **_: object
    ) -> tuple[torch.Tensor, None]:
        queries, exact, cache = tensors[0], torch.stack(tensors[1:3]), self._cache
        stored, tail = exact, cache.tail if cache else 0
        if cache:
            pair = cache.through(module.layer_idx, self._window.start, *exact[:, 0].transpose(1, 2))
            stored = torch.stack(pair).transpose(1, 2)[:, None].contiguous()
        length, outputs = queries.shape[2], []
        sink = int(self._window.sliding and module.layer_idx % 6 < 5)
        reach = SLIDING_WINDOW if sink else length
        for first in range(0, length, _QUERIES):
            end, seen, masks = min(first + _QUERIES, length), [], []
            for vectors, youngest, too_old in ((exact, 0, tail), (stored, tail, reach)):
                start = max(first - too_old, sink)
                ages = torch.arange(first, end)[:, None] - torch.arange(start, end)
                seen.append(vectors[..., start:end, :])
                masks.append((youngest <= ages) & (ages < too_old))
            seen.append(exact[..., :sink, :])
            masks.append(torch.ones(end - first, sink, dtype=torch.bool))
            keys, values = torch.cat(seen, 3)
            outputs.append(
                torch.nn.functional.scaled_dot_product_attention(
                    queries[:, :, first:end], keys, values, torch.cat(masks, 1), scale=scaling,
                    enable_gqa=True,
                )
            )  # fmt: skip
        return torch.cat(outputs, 2).transpose(1, 2), None


def measure(name: str) -> dict[str, Any]:
    model, tokenizer = Model(name), AutoTokenizer.from_pretrained(name)
    own_text = quality_texts.for_calibration(tokenizer, CALIBRATION_TOKENS)
    automatic, from_text = engine_bases(name, own_text)

    size = automatic[0].key_gain.shape[1]
    k4v4, k8v4 = PageFormat(size, 4), PageFormat(size, 8)
    formats: dict[str, tuple[int, Cache | None]] = {
        "exact": (4 * size, None),
        "fp8": (2 * size, Cache(fp8)),
        "int4_per_token_head": (size + 8, Cache(int4)),
        "dotcache_k8v4": (k8v4.token_bytes, Cache(dotcache(automatic, k8v4), DEFAULT_TAIL)),
        "dotcache_k4v4": (k4v4.token_bytes, Cache(dotcache(automatic, k4v4), DEFAULT_TAIL)),
        "dotcache_k4v4, calibration file": (
            k4v4.token_bytes,
            Cache(dotcache(from_text, k4v4), DEFAULT_TAIL),
        ),
        "dotcache_k4v4, no tail": (k4v4.token_bytes, Cache(dotcache(automatic, k4v4))),
    }
    windows = quality_texts.windows(tokenizer)
    sliding = replace(windows[0], kind="prose, sliding window", sliding=True)
    further = sliding, quality_texts.whole_context(tokenizer)
    scores: dict[str, dict[str, torch.Tensor]] = {label: {} for label in formats}
    for window in (*windows, *further):
        exact = model.states(window)
        for label in COMPARED if window in further else formats:
            cache = formats[label][1]
            ours = model.states(window, cache) if cache else exact
            scores[label][window.kind] = found = model.compare(window, exact, ours)
            print(name, window.kind, label, found.mean(0).tolist(), flush=True)

    rows = {}
    for label, by_kind in scores.items():
        kl, agreement, loss = torch.cat([by_kind[window.kind] for window in windows]).mean(0)
        rows[label] = {
            "bytes_a_token": formats[label][0],
            "kl": round(kl.item(), 5),
            "top_1": round(agreement.item(), 4),
            "perplexity": round(loss.exp().item(), 3),
            "kl_by_text": {kind: round(s[:, 0].mean().item(), 5) for kind, s in by_kind.items()},
        }
    spans = {w.kind: [w.start, w.start + len(w.tokens) - 1] for w in (*windows, *further)}
    return {"python": sys.version.split()[0], "positions": spans, "formats": rows}


def draw(data: dict[str, Any]) -> None:
    from matplotlib import pyplot

    figure, panels = pyplot.subplots(
        1, len(data), figsize=(9, 3.4), layout="constrained", squeeze=False
    )
    for axes, (name, model) in zip(panels[0], data.items(), strict=True):
        for marker, (label, row) in zip(".s^oDx+", model["formats"].items(), strict=True):
            if label != "exact":
                axes.scatter(row["bytes_a_token"], row["kl"], label=label, marker=marker)
        axes.set(title=name.rpartition("/")[2], xlabel="bytes a token and KV head", ylim=0)
    panels[0, 0].set_ylabel("KL from the exact model")
    panels[0, -1].legend(fontsize="small")
    figure.savefig(RESULTS / "dotcache_quality.png", dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS, metavar="MODEL")
    parser.add_argument("--chart", action="store_true", help="only draw, from the data file")
    args, path = parser.parse_args(), RESULTS / "dotcache_quality.json"
    for name in [] if args.chart else args.models:
        with torch.inference_mode():
            write(path, load(path) | {name: measure(name)})
    draw(load(path))


if __name__ == "__main__":
    main()
