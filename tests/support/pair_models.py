"""Small checkpoints with a tokenizer of numbers, and a LoRA adapter for them."""

import json
from pathlib import Path

import safetensors.torch
import torch
import transformers
from PIL import Image
from tokenizers import Tokenizer, decoders, models

from support.dotcache_models import ON_GPU, Checkpoint, ImageCheckpoint

# With so few tokens, drafts from untrained weights are sometimes right.
VOCABULARY, END = 32, 1
_SIZES = {"vocab_size": VOCABULARY, "num_attention_heads": 2, "num_key_value_heads": 1}
_HEAD = 128 if ON_GPU else 16
_HYBRID = _SIZES | {"layer_types": ["linear_attention", "full_attention"]}
_HYBRID |= {"linear_num_key_heads": 1, "linear_num_value_heads": 2, "mtp_num_hidden_layers": 1}
_HYBRID |= {"linear_key_head_dim": _HEAD, "linear_value_head_dim": _HEAD}


def _tokenizer(words, **special):
    inner = Tokenizer(models.BPE({word: index for index, word in enumerate(words)}, []))
    inner.decoder = decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, eos_token=words[END], extra_special_tokens=special
    )


def _words():
    """Token 2 is "a", 3 is "b", and so on."""
    return ["#", "<end>", *(chr(ord("a") + n) for n in range(26)), *"ABCD"]


def _add_mtp(checkpoint):
    """Transformers has no MTP head. This one is the target's last layer."""
    file = Path(checkpoint.path, "model.safetensors")
    weights = safetensors.torch.load(file.read_bytes())
    width = checkpoint.model.config.get_text_config().hidden_size
    for name in [name for name in weights if ".layers.1." in name]:
        weights[f"mtp.layers.0.{name.partition('.layers.1.')[2]}"] = weights[name].clone()
    weights["mtp.fc.weight"] = torch.eye(width, dtype=torch.bfloat16).repeat(1, 2)
    for norm in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden"):
        weights[f"mtp.{norm}.weight"] = torch.zeros(width, dtype=torch.bfloat16)
    safetensors.torch.save_file(weights, file)


def for_text(folder, hybrid, seed=0, **changes):
    family, sizes = ("qwen3_5_text", _HYBRID) if hybrid else ("qwen3", _SIZES)
    checkpoint = Checkpoint(folder, family, seed, **sizes | changes)
    _tokenizer(_words()).save_pretrained(checkpoint.path)
    if hybrid:
        _add_mtp(checkpoint)
    return checkpoint


class HybridForImages(Checkpoint):
    AUTO = transformers.AutoModelForImageTextToText

    def __init__(self, folder, side=32):
        """The picture has a token for every 8 by 8 pixels."""
        super().__init__(folder, "qwen3_5", **_HYBRID)
        _add_mtp(self)
        special = {"video_token": "<|video_pad|>", "vision_start_token": "<|vision_start|>"}
        special |= {"image_token": "<|image_pad|>", "vision_end_token": "<|vision_end|>"}
        sizes = {"patch_size": 4, "size": {"shortest_edge": side**2, "longest_edge": side**2}}
        transformers.Qwen3VLProcessor(
            image_processor=transformers.Qwen2VLImageProcessor(**sizes),
            tokenizer=_tokenizer([*_words()[:28], *special.values()], **special),
            video_processor=transformers.Qwen3VLVideoProcessor(**sizes),
        ).save_pretrained(self.path)
        pixels = torch.randint(256, (side, side, 3), dtype=torch.uint8)
        self.picture = Image.fromarray(pixels.numpy())
        self._inputs = transformers.Qwen2VLImageProcessor(**sizes)(
            self.picture, return_tensors="pt"
        )

    def logits(self, tokens):
        tokens = torch.tensor([tokens])
        return self.model(tokens, mm_token_type_ids=(tokens == 30).int(), **self._inputs).logits

    def configure(self, family, fields):
        vision = {"hidden_size": 256, "intermediate_size": 64, "depth": 1, "num_heads": 4}
        vision |= {"patch_size": 4, "num_position_embeddings": 64, "out_hidden_size": 256}
        rope = {"rope_type": "default", "rope_theta": 1e6, "partial_rotary_factor": 0.25}
        rope |= {"mrope_section": [3, 3, 2], "mrope_interleaved": True}
        names = ("video", "vision_start", "image", "vision_end")
        return transformers.AutoConfig.for_model(
            family,
            text_config=fields | {"rope_parameters": rope},
            vision_config=vision,
            tie_word_embeddings=False,
            **{f"{name}_token_id": 28 + index for index, name in enumerate(names)},
        )


def for_images(folder, hybrid):
    """The checkpoint, and the tokens that stand for its picture. Gemma's see each other."""
    if hybrid:
        return HybridForImages(folder), [29, 30, 31]
    # In the CPU engine no backend for DotCache's exact layers knows of images.
    layers = ["sliding_attention" if ON_GPU else "full_attention", "full_attention"]
    changes = {"query_pre_attn_scalar": 64, "tie_word_embeddings": True, "sliding_window": 512}
    return ImageCheckpoint(folder, layer_types=layers, **changes), [ImageCheckpoint.BEGIN]


def write_adapter(folder, rank=8, width=256):
    folder.mkdir()
    draw, weights = torch.Generator().manual_seed(0), {}
    for name in (f"base_model.model.model.layers.{layer}.mlp.down_proj" for layer in (0, 1)):
        weights[f"{name}.lora_A.weight"] = torch.randn(rank, width, generator=draw) / width**0.5
        weights[f"{name}.lora_B.weight"] = torch.randn(width, rank, generator=draw) / rank**0.5
    safetensors.torch.save_file(weights, folder / "adapter_model.safetensors")
    config = {"r": rank, "lora_alpha": 2 * rank, "target_modules": ["down_proj"]}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return str(folder)
