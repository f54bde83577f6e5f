"""Transformers' own model in float32, as the measure of engines that run its weights in bf16."""

import shutil

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from harness.decoding import Answer


class Float32Model:
    """Seeds the model of this folder's config, and saves it there as a checkpoint."""

    def __init__(self, folder, device):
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

    @torch.no_grad()
    @torch.backends.cudnn.flags(allow_tf32=False)
    def rescore(self, prompts, answers):
        for prompt, answer in zip(prompts, answers, strict=True):
            tokens = torch.tensor([prompt + answer.tokens[:-1]], device=self.model.device)
            logits = self.model(tokens, use_cache=False).logits[0, len(prompt) - 1 :]
            yield Answer(
                answer.tokens, [dict(enumerate(p)) for p in logits.log_softmax(-1).tolist()]
            )
