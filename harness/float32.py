"""Transformers' own model in float32, as the measure of engines that run its weights in bf16."""

import shutil
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from harness import model_folder
from harness.decoding import Answer, Distance, counter, distance, generate, random_prompts
from harness.engine import UPSTREAMS_RING, Engine

MODEL_NAMES = {"qwen3_5": "Qwen3.5", "qwen4_exp": "Qwen4Exp"}
# With so few tokens, n-gram drafts are found at almost every step.
VOCABULARY = 16
# The checkpoint has no drafter. Accepting at random leaves the logprobs those of the context.
_DRAFTS = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1}
_DRAFTS |= {"rejection_sample_method": "synthetic", "synthetic_acceptance_length": 2.5}
ARGUMENTS: dict[str, Any] = {
    "load_format": "auto",
    "speculative_config": _DRAFTS,
    "disable_log_stats": False,
}


class Float32Model:
    """Seeds the model of this folder's config, and saves it there as a checkpoint."""

    def __init__(self, folder: Path, device: torch.device) -> None:
        torch.manual_seed(0)
        with device:
            config = AutoConfig.from_pretrained(folder)
            self.model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
        for name, parameter in self.model.named_parameters():
            noise = torch.randn(parameter.shape, device=device)
            if name.endswith(("A_log", "dt_bias")):
                parameter.data.copy_(noise - 1.5)
            elif parameter.dim() > 1 and "norm" not in name:
                parameter.data.copy_(noise if "embed" in name else noise / noise.shape[-1] ** 0.5)
        self.model.save_pretrained(folder / "saved")
        shutil.move(folder / "saved/model.safetensors", folder)
        self.model.float()  # The same numbers.

    def gap(self, prompts: Sequence[list[int]], answers: Sequence[Answer]) -> Distance:
        with torch.no_grad(), torch.backends.cudnn.flags(allow_tf32=False):
            return distance([*self._rescore(prompts, answers)], answers)

    def _rescore(self, prompts: Sequence[list[int]], answers: Sequence[Answer]) -> Iterator[Answer]:
        for prompt, answer in zip(prompts, answers, strict=True):
            tokens = torch.tensor([prompt + answer.tokens[:-1]], device=self.model.device)
            logits = self.model(tokens, use_cache=False).logits[0, len(prompt) - 1 :]
            yield Answer(
                answer.tokens, [dict(enumerate(p)) for p in logits.log_softmax(-1).tolist()]
            )


@dataclass(frozen=True)
class Gaps:
    stock: Distance
    ours: Distance
    accepted_drafts: float  # With RecoverSSM.


def speculation_gaps(model: str, parent: Path) -> Gaps:
    """How far upstream's ReplaySSM and RecoverSSM each are from float32, on a GPU."""
    folder = model_folder(parent, model, vocab_size=VOCABULARY)
    exact = Float32Model(folder, torch.device("cuda"))
    # More requests than rows, and prompts in chunks, so that prefills join running batches.
    sizes = {"max_num_seqs": 12, "max_num_batched_tokens": 256, "kv_cache_memory_bytes": 2**30}
    arguments: dict[str, Any] = ARGUMENTS | sizes
    lengths = [1, 2, 65, 257, 300, 513, 540, 570, *range(20, 180, 10)]
    prompts = random_prompts(lengths, vocabulary=VOCABULARY)
    with ExitStack() as stack:
        engines = [
            stack.enter_context(Engine(folder, **arguments | side))
            for side in (UPSTREAMS_RING, {"use_replayssm": True})
        ]
        for engine in engines:
            engine.submit(generate, prompts, 192)
        stock, ours = (exact.gap(prompts, engine.result()) for engine in engines)
        return Gaps(stock, ours, engines[1].call(counter, "vllm:spec_decode_num_accepted_tokens"))
