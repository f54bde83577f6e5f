"""Engines for DotCache's tests on either device, and checkpoints that Transformers can score."""

import copy
import os
import sys
from pathlib import Path

import safetensors.torch
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from harness.decoding import Answer, distance
from harness.engine import Engine
from support import cpu_plugin

ON_GPU = torch.cuda.is_available()
_SMALL = {"vocab_size": 4096, "hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 2}
_SMALL |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64}
_SMALL |= {"bos_token_id": 1, "eos_token_id": 1, "pad_token_id": 0, "tie_word_embeddings": False}
_MEAN_PER_HEAD = {"sinks": 4, "A_log": -2, "dt_bias": -1}
_ON_GPU = {"max_model_len": 2048, "max_num_seqs": 8, "kv_cache_memory_bytes": 2**28}
_ON_CPU = cpu_plugin.ENGINE_ARGUMENTS | {
    "worker_cls": "support.dotcache_worker.QuickWorker",
    "max_model_len": 400,
    "block_size": 64,
    "max_num_seqs": 2,
    "kv_cache_memory_bytes": 2**22,
    "distributed_executor_backend": "uni",
}


def start(model, folder, kind=Engine, site=None, environment=None, **arguments):
    """Loads the model's own weights. `folder` takes the CPU's plugin; `site` has another vLLM."""
    defaults = {"kv_cache_dtype": "dotcache_k4v4", "load_format": "auto"}
    path = os.pathsep.join(map(str, [*filter(None, [site]), folder, *sys.path]))
    variables = {"PYTHONPATH": path}
    if not ON_GPU:
        if not any(folder.glob("cpu_plugin*")):
            cpu_plugin.install(folder)
        # The quality benchmark starts engines too, and has no conftest.py to set these.
        variables |= cpu_plugin.ENVIRONMENT | {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}
        variables["VLLM_TARGET_DEVICE"] = "cpu"
    defaults |= _ON_GPU if ON_GPU else _ON_CPU
    return kind(model, environment=variables | (environment or {}), **defaults | arguments)


def write_calibration(llm, path, prompts):
    from vllm_overlay.dotcache.calibration.measuring import join_ranks, measure_rank

    llm.reset_prefix_cache()
    shards = llm.collective_rpc(measure_rank, args=(prompts,))
    join_ranks(llm.llm_engine.vllm_config, shards).save(path)


class Checkpoint:
    """Seeded weights. Any key bias is near 100 in the slowest RoPE pairs, as in Qwen2.5."""

    AUTO = AutoModelForCausalLM

    @torch.no_grad()
    def __init__(self, folder, family, seed=0, **changes):
        torch.manual_seed(seed)
        config = self.configure(family, _SMALL | changes)
        text = config.get_text_config()
        self.model = self.AUTO.from_config(config, attn_implementation="eager").eval()
        for name, weight in self.model.named_parameters():
            if name.endswith("k_proj.bias"):
                weight.view(-1, 2, text.head_dim // 2)[..., -4:].normal_(std=100)
            elif (mean := _MEAN_PER_HEAD.get(name.rpartition(".")[2])) is not None:
                weight.normal_(mean=mean)
            elif "q_norm" in name and family == "gemma4_text":
                weight.fill_(len(weight) ** -0.5)  # It does not scale its scores.
            elif "norm" in name:
                weight.add_(0.1 * torch.randn_like(weight))
            elif weight.dim() > 1:
                tokens = "embed" in name and "gemma" not in family
                weight.normal_(std=1 if tokens else text.hidden_size**-0.5)
        for name, weight in self.model.named_parameters():
            if name.endswith("q_proj.weight") and family == "qwen2":
                weight.view(-1, 2, text.head_dim // 2, weight.shape[1])[:, :, -4:] *= 0.1
            self.adjust(name, weight)
            weight.copy_(weight.bfloat16())
        self.path = str(folder / f"{family}-{seed}")
        copy.deepcopy(self.model).bfloat16().save_pretrained(self.path)

    def configure(self, family, fields):
        return AutoConfig.for_model(family, **fields)

    def adjust(self, name, weight):
        """A subclass may change a seeded weight."""

    def logits(self, tokens):
        return self.model(torch.tensor([tokens])).logits

    @torch.no_grad()
    def gap(self, prompts, answers):
        """The mean distance of an engine's logprobs from those of float32 and an exact cache."""
        exact = []
        for prompt, answer in zip(prompts, answers, strict=True):
            logits = self.logits(prompt + answer.tokens[:-1])
            rows = logits[0, len(prompt) - 1 :].log_softmax(-1).tolist()
            exact.append(Answer(answer.tokens, [dict(enumerate(row)) for row in rows]))
        return distance(exact, answers).mean


class ImageCheckpoint(Checkpoint):
    """Gemma 3 with a vision tower, a tokenizer of numbers, and one picture of 64 tokens."""

    BEGIN, IMAGE, END = 4093, 4094, 4095

    def __init__(self, folder, **changes):
        from PIL import Image
        from tokenizers import Tokenizer, models
        from transformers import Gemma3ImageProcessor, Gemma3Processor, PreTrainedTokenizerFast

        super().__init__(folder, "gemma3", **changes)
        # vLLM reads the names of the published checkpoints.
        file = Path(self.path, "model.safetensors")
        weights = safetensors.torch.load(file.read_bytes())
        names = [name.replace("vision_tower.", "vision_tower.vision_model.") for name in weights]
        safetensors.torch.save_file(dict(zip(names, weights.values(), strict=True)), file)
        special = {"boi_token": "<begin>", "image_token": "<image>", "eoi_token": "<end>"}
        words = [*map(str, range(4089)), *("\n" * n for n in range(1, 5)), *special.values()]
        tokenizer = PreTrainedTokenizerFast(
            tokenizer_object=Tokenizer(models.WordLevel({w: i for i, w in enumerate(words)}, "0")),
            extra_special_tokens=special,
        )
        images = Gemma3ImageProcessor(size={"height": 32, "width": 32})
        Gemma3Processor(images, tokenizer, image_seq_length=64).save_pretrained(self.path)
        self.picture = Image.fromarray(torch.randint(256, (32, 32, 3), dtype=torch.uint8).numpy())
        self.pixels = images(self.picture, return_tensors="pt").pixel_values
        self.two_way = True

    def configure(self, family, fields):
        vision = {"hidden_size": 256, "intermediate_size": 64, "num_hidden_layers": 1}
        vision |= {"num_attention_heads": 4, "image_size": 32, "patch_size": 4}
        return AutoConfig.for_model(
            family,
            text_config=fields,
            vision_config=vision | {"vision_use_head": False},
            mm_tokens_per_image=64,
            boi_token_index=self.BEGIN,
            image_token_index=self.IMAGE,
            eoi_token_index=self.END,
        )

    def logits(self, tokens):
        tokens = torch.tensor([tokens])
        kinds = ((tokens == self.IMAGE) & self.two_way).long()
        return self.model(tokens, pixel_values=self.pixels, token_type_ids=kinds).logits
