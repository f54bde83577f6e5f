"""CUDA graph sizes that hold an ordinary mixed step: the running decodes and a few prompts."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from vllm.config import VllmConfig

# A wider step gives the GPU enough work to hide the host's.
MIXED_STEP_TOKENS = 4096


def mixed_step_sizes(most_tokens: int) -> list[int]:
    """No more sizes than vLLM's default grid has. From 512 tokens, padding is under an eighth."""
    sizes = [1, 2, 4, *range(8, 64, 8), *range(64, 256, 32), *range(256, 1024, 64)]
    sizes += [*range(1024, 2048, 128), *range(2048, most_tokens, 256)]
    return [*(size for size in sizes if size < most_tokens), most_tokens]


def cover_mixed_steps(vllm_config: "VllmConfig", tokens: int = MIXED_STEP_TOKENS) -> None:
    """Call before vLLM resolves its graph sizes. A user's sizes stay, as do a platform's."""
    from vllm.platforms import current_platform

    compilation, scheduler = vllm_config.compilation_config, vllm_config.scheduler_config
    chosen = (
        compilation.cudagraph_capture_sizes,
        compilation.max_cudagraph_capture_size,
        compilation.prefill_cudagraph_capture_token_sizes,
        compilation.max_prefill_cudagraph_capture_tokens,
        current_platform.get_cudagraph_capture_defaults(vllm_config).max_prefill_tokens,
    )
    if any(value is not None for value in chosen):
        return
    in_a_batch = scheduler.max_num_seqs * vllm_config.model_config.max_model_len
    most_tokens = min(tokens, scheduler.max_num_batched_tokens, in_a_batch)
    sizes = set(mixed_step_sizes(most_tokens))
    if vllm_config.performance_mode == "interactivity":  # vLLM then pads no small batch.
        sizes.update(range(1, min(32, most_tokens) + 1))
    compilation.prefill_cudagraph_capture_token_sizes = sorted(sizes)
