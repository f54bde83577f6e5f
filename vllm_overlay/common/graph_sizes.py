"""CUDA graph sizes that hold an ordinary mixed step: the running decodes and a few prompts."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from vllm.config import VllmConfig

# A wider step gives the GPU enough work to hide the host's.
MIXED_STEP_TOKENS = 4096


def mixed_step_sizes(max_tokens: int) -> list[int]:
    """A grid no longer than vLLM's default. From 512 tokens, its padding is under an eighth."""
    sizes = [1, 2, 4, *range(8, 64, 8), *range(64, 256, 32), *range(256, 1024, 64)]
    sizes += [*range(1024, 2048, 128), *range(2048, max_tokens, 256)]
    return [*(size for size in sizes if size < max_tokens), max_tokens]


def cover_mixed_steps(vllm_config: "VllmConfig") -> None:
    """Set the default sizes, before vLLM resolves them. A user's stay, as do a platform's."""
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
    max_tokens = min(MIXED_STEP_TOKENS, scheduler.max_num_batched_tokens, in_a_batch)
    sizes = set(mixed_step_sizes(max_tokens))
    if vllm_config.performance_mode == "interactivity":  # vLLM then pads no small batch.
        sizes.update(range(1, min(32, max_tokens) + 1))
    compilation.prefill_cudagraph_capture_token_sizes = sorted(sizes)
