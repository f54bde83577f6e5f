"""The MLA models and settings that FISH_KVCACHE cannot serve, each with its cause and its fix."""

from typing import TYPE_CHECKING, NoReturn

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.v1.attention.selector import AttentionSelectorConfig

_REMOVE = "Remove --attention-backend."
_SPARSE = "sparse MLA, where each query reads only the tokens that an indexer picks for it"


def _refuse(what: str, fix: str = _REMOVE) -> NoReturn:
    raise ValueError(f"FISH_KVCACHE does not support {what}. {fix}")


def check_model(vllm_config: "VllmConfig") -> None:
    """Some of these models never ask vLLM for a backend, and would ignore the flag."""
    model = vllm_config.model_config
    if model is None or not model.use_mla:
        return
    if getattr(model.hf_text_config, "index_topk", None):
        _refuse(_SPARSE)
    if vllm_config.kernel_config.monokernel:
        _refuse(
            "MLA with --monokernel, whose fused decode kernels bypass the attention backend",
            "Remove one of the two.",
        )


def check_layer(layer: "AttentionSelectorConfig") -> None:
    """vLLM refuses other cache types, head sizes and GPUs by itself."""
    drafter = 'If that is the drafter\'s, name its "attention_backend" in --speculative-config.'
    if layer.use_sparse:
        _refuse(_SPARSE)
    if layer.has_sliding_window or layer.use_non_causal:
        _refuse("MLA with a sliding window or a non-causal mask", f"{drafter} Otherwise: {_REMOVE}")
    if layer.use_dcp or layer.use_pcp:
        _refuse("MLA with context parallelism", "Remove one of the two.")
    if layer.use_batch_invariant:
        _refuse(
            "MLA with VLLM_BATCH_INVARIANT: its splits depend on the batch",
            "Remove one of the two.",
        )
    if (layer.block_size or 0) % 64:
        _refuse(f"MLA with --block-size {layer.block_size}", "Remove it, or give a multiple of 64.")
