"""When RecoverSSM is on, and what it refuses at start-up."""

from typing import TYPE_CHECKING

import torch
from vllm.platforms import current_platform

from vllm_overlay.recoverssm.ops.tensors import HEAD_SIZES, MAX_WINDOW

if TYPE_CHECKING:
    from vllm.config import VllmConfig

ARCHITECTURES = (
    "Qwen3NextForCausalLM",
    "Qwen3_5ForCausalLM",
    "Qwen3_5MoeForCausalLM",
    "Qwen3_5ForConditionalGeneration",
    "Qwen3_5MoeForConditionalGeneration",
    "Qwen4ExpForCausalLM",
    "Qwen4ExpForConditionalGeneration",
)
METHODS = ("mtp", "ngram", "ngram_gpu")


def select_recoverssm(vllm_config: "VllmConfig") -> bool:
    """Given --use-replayssm and speculation: whether the model is ours. Raises if it cannot run.

    Upstream's validator refuses pipeline parallelism, stochastic rounding and other Mamba backends.
    """
    # A drafter's config shares the target's cache config, so both must get the same answer.
    # Upstream's tests of its validator pass stand-ins that lack this field.
    speculation = getattr(vllm_config, "speculative_config", None)
    model = (speculation and speculation.target_model_config) or vllm_config.model_config
    if speculation is None or model is None or model.architecture not in ARCHITECTURES:
        return False

    text, parallel = model.hf_text_config, vllm_config.parallel_config
    drafts = vllm_config.num_speculative_tokens
    head_sizes = {text.linear_key_head_dim, text.linear_value_head_dim}
    needs = {
        "an NVIDIA GPU": current_platform.is_cuda(),
        f"the speculative method {' or '.join(METHODS)}, not {speculation.method}": (
            speculation.method in METHODS
        ),
        f"num_speculative_tokens of at most {MAX_WINDOW - 1}, not {drafts}": drafts < MAX_WINDOW,
        f"--dtype bfloat16 or float16, not {model.dtype}": (
            model.dtype in (torch.bfloat16, torch.float16)
        ),
        f"GDN head sizes in {HEAD_SIZES}, not {sorted(head_sizes)}": head_sizes <= set(HEAD_SIZES),
        # Both rearrange the batch, so that its rows no longer match the sampler's.
        "microbatching (--enable-dbo, --ubatch-size) off": not parallel.use_ubatching,
        "--prefill-context-parallel-size 1": parallel.prefill_context_parallel_size == 1,
    }
    if unmet := [need for need, met in needs.items() if not met]:
        raise ValueError(
            f"RecoverSSM for {model.architecture} needs {'; '.join(unmet)}. "
            "Change that, or leave out --use-replayssm."
        )
    return True
