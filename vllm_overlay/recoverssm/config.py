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
METHODS = (
    *("mtp", "ngram", "ngram_gpu", "suffix"),
    *("eagle", "eagle3", "dflash", "dspark", "draft_model"),
)
# These read a request's state only at a block boundary or at the end of its prompt.
_BOUNDARY_CONNECTORS = (
    *("OffloadingConnector", "SimpleCPUOffloadConnector"),
    *("NixlConnector", "NixlPullConnector", "NixlPushConnector"),
)


def is_on(vllm_config: "VllmConfig") -> bool:
    """Whether the flag, speculation and one of our models meet. Kimi has upstream's RecoverSSM."""
    # Upstream's tests pass stand-ins that lack fields.
    speculation = getattr(vllm_config, "speculative_config", None)
    if speculation is None or getattr(vllm_config.cache_config, "use_replayssm", False) is not True:
        return False
    # A drafter's config shares the target's cache config, so both must get the same answer.
    model = speculation.target_model_config or vllm_config.model_config
    return model is not None and model.architecture in ARCHITECTURES


def widest_mixed_graph(vllm_config: "VllmConfig") -> int:
    """In tokens. Prefills in wider steps go to stock's prefill backend."""
    compilation = vllm_config.compilation_config
    if not compilation.cudagraph_mode.mixed_mode():
        return 0
    return max(compilation.prefill_cudagraph_capture_token_sizes or [0])


def why_pages_must_be_current(vllm_config: "VllmConfig") -> str | None:
    """The reason, if something may read a request's running state between two folds."""
    if (transfer := vllm_config.kv_transfer_config) is None or not transfer.kv_connector:
        return None
    connectors = [(transfer.kv_connector, transfer.kv_connector_extra_config)]
    for name, options in connectors:
        if name == "MultiConnector":
            connectors += [
                (inner.get("kv_connector"), inner.get("kv_connector_extra_config") or {})
                for inner in options.get("connectors", ())
            ]
        elif name not in _BOUNDARY_CONNECTORS or options.get("bidirectional_kv_xfer"):
            return f"{name} may send a request's running state"
    return None


def select_recoverssm(vllm_config: "VllmConfig") -> bool:
    """Given --use-replayssm and speculation: whether the model is ours. Raises if it cannot run.

    Upstream's validator refuses pipeline parallelism, stochastic rounding and other Mamba backends.
    """
    if not is_on(vllm_config):
        return False
    speculation = vllm_config.speculative_config
    model = speculation.target_model_config or vllm_config.model_config
    text, parallel = model.hf_text_config, vllm_config.parallel_config
    drafts = vllm_config.num_speculative_tokens
    head_sizes = {text.linear_key_head_dim, text.linear_value_head_dim}
    needs = {
        "an NVIDIA GPU": current_platform.is_cuda(),
        f"a speculative method that it is tested with ({', '.join(METHODS)}), "
        f"not {speculation.method}": speculation.method in METHODS,
        "a draft model with no recurrent layers, as it commits only the target's": not (
            speculation.method == "draft_model" and speculation.draft_model_config.is_hybrid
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
