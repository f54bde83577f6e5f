"""RoPE is found in real modules of Transformers and of vLLM, and holds far beyond the probe."""

import pytest
import torch
from transformers import AttentionInterface, AutoConfig, AutoModel
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from vllm.model_executor.layers.rotary_embedding import get_rope

from support.configs import one_rank, vllm_config
from vllm_overlay.dotcache.calibration.rope import NO_ROPE, RopeCandidates, identify

PROBE, FAR = 128, 7000
TINY = {"hidden_size": 128, "intermediate_size": 32, "num_hidden_layers": 2, "vocab_size": 16}
TINY |= {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 64, "pad_token_id": 0}
TINY |= {"max_position_embeddings": 8192, "bos_token_id": 1, "eos_token_id": 1}
LONG = {"rope_type": "longrope", "rope_theta": 1e4, "original_max_position_embeddings": 64}
LONG |= {"short_factor": [1.0] * 32, "long_factor": [1 + i / 4 for i in range(32)]}
SCALED = {"rope_theta": 5e5, "factor": 8.0, "original_max_position_embeddings": 1024}
LLAMA3 = SCALED | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = SCALED | {"rope_type": "yarn"}
PLAIN = {"rope_type": "default", "rope_theta": 1e4}


def keys_at(model, positions):
    """Of one repeated token, by the path of each attention module."""
    paths, seen = {module: path for path, module in model.named_modules()}, {}

    def attend(module, query, key, *rest, **options):
        seen[paths[module]] = key[0].transpose(0, 1).bfloat16()
        return sdpa_attention_forward(module, query, key, *rest, **options)

    AttentionInterface.register("watched", attend)
    model.config._attn_implementation = "watched"
    with torch.inference_mode():
        model(torch.full((1, len(positions)), 5), position_ids=positions[None], use_cache=False)
    return seen


def assert_predicts(found, first, far):
    rope = found.rope(FAR + 1)
    cos, sin = rope.cos[FAR:].float(), rope.sin[FAR:].float()
    turned = rope.turn(first[None].float(), cos / cos.hypot(sin), sin / cos.hypot(sin))
    assert (turned - far).norm() < 0.02 * far.float().norm()


@pytest.mark.parametrize(
    ("family", "changes", "names"),
    [
        ("llama", {"rope_parameters": LLAMA3}, ["inv_freq"] * 2),
        ("qwen2", {"rope_parameters": YARN}, ["inv_freq"] * 2),
        (
            "phi3",
            {"rope_parameters": LONG, "original_max_position_embeddings": 64},
            ["inv_freq"] * 2,
        ),
        ("stablelm", {}, ["inv_freq"] * 2),  # A quarter of the channels.
        ("cohere", {}, ["inv_freq interleaved"] * 2),
        ("glm", {}, ["inv_freq interleaved"] * 2),  # Half of them.
        ("nanochat", {}, ["inv_freq backward"] * 2),
        ("smollm3", {"no_rope_layers": [1, 0]}, ["inv_freq", "none"]),
        (
            "gemma3_text",
            {"layer_types": ["sliding_attention", "full_attention"]},
            ["sliding_attention_inv_freq", "full_attention_inv_freq"],
        ),
    ],
)
def test_in_transformers(family, changes, names):
    model = AutoModel.from_config(AutoConfig.for_model(family, **TINY | changes)).eval()
    probe, far = keys_at(model, torch.arange(PROBE)), keys_at(model, torch.tensor([0, FAR]))
    candidates = RopeCandidates(model)
    for (path, keys), name in zip(probe.items(), names, strict=True):
        found = identify(keys, candidates.near(path, 64))
        assert found.name.removeprefix("rotary_emb.") == name
        assert_predicts(found, *far[path])


@pytest.mark.parametrize(
    ("parameters", "neox"),
    [
        (PLAIN, True),
        (PLAIN | {"partial_rotary_factor": 0.25}, False),
        (PLAIN | {"mrope_section": [8, 12, 12]}, True),
        (PLAIN | {"rope_type": "linear", "factor": 4.0}, True),
        (LLAMA3, True),
        (YARN, True),
        (LONG, True),
        (LONG | {"original_max_position_embeddings": 8192}, True),
    ],
)
def test_in_vllm_under_any_name(parameters, neox):
    with one_rank(vllm_config("qwen3", max_model_len=8192)):
        module = get_rope(64, 8192, neox, parameters)
        other = get_rope(64, 8192, True, PLAIN | {"rope_theta": 2e4})
        positions = torch.tensor([*range(PROBE), FAR])
        keys = torch.randn(1, 128).bfloat16().repeat(PROBE + 1, 1)
        _, keys = getattr(module, "forward_native", module)(positions, keys.clone(), keys)
    keys, model = keys.view(-1, 2, 64), torch.nn.ModuleDict({"other": other, "wheel": module})
    found = identify(keys[:PROBE], RopeCandidates(model).near("", 64))
    assert found.name.startswith("wheel.")
    assert_predicts(found, keys[0], keys[-1])


def test_keys_that_no_candidate_explains():
    model = AutoModel.from_config(AutoConfig.for_model("llama", **TINY)).eval()
    ((path, keys), _) = keys_at(model, torch.arange(512)).items()
    assert identify(keys, ()) is None
    assert identify(keys[:1].expand(512, -1, -1), RopeCandidates(model).near(path, 64)) is NO_ROPE
    assert identify(keys * torch.nan, RopeCandidates(model).near(path, 64)) is None
    for frequencies in model.rotary_emb.buffers():
        frequencies.pow_(1.5)  # Another base, with the same fastest pair.
    assert identify(keys, RopeCandidates(model).near(path, 64)) is None
