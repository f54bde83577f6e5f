"""Why a batch goes to the kernel that runs prefills."""

from enum import Enum

from vllm import envs
from vllm.config import VllmConfig
from vllm.v1.attention.backend import AttentionImpl, AttentionType, max_decode_query_len

from vllm_overlay.common.attention.ops.geometry import Geometry
from vllm_overlay.fish_kvcache.ops.tuning import HEAD_SIZES, MAX_QUERY_LEN, flash_is_faster
from vllm_overlay.fish_kvcache.selection import SWITCH, Mode, mode


class Reason(Enum):
    """A cause of a fallback. Its name in lower case is the counter's label."""

    PREFILL = "the batch holds a prefill, and too little to decode beside it"
    ENCODER = "the layer is not decoder self-attention"
    DISABLED = f"{SWITCH} is off"
    HEAD_SIZE = f"the head size is not one of {HEAD_SIZES}"
    QUERY_LENGTH = f"speculation gives a request more than {MAX_QUERY_LEN} query tokens"
    QUERY_ROWS = "FlashAttention is faster with so many query rows a KV head"
    SLIDING_WINDOW = "the layer's window keeps the prompt, or moves by chunks"
    ALIBI = "the layer uses ALiBi"
    CONTEXT_PARALLEL = "context parallelism is on"
    BATCH_INVARIANT = "VLLM_BATCH_INVARIANT is on, and splits depend on the batch"
    NON_CAUSAL = "the mask is not plainly causal"
    BATCH_SIZE = "the batch has more requests than --max-num-seqs"

    @property
    def concerns_decode(self) -> bool:
        return self not in (Reason.PREFILL, Reason.ENCODER)


def layer_reason(impl: AttentionImpl, vllm_config: VllmConfig | None) -> Reason | None:
    """What keeps all of a layer's batches off the fast path."""
    checks = {
        Reason.ENCODER: impl.attn_type != AttentionType.DECODER,
        Reason.DISABLED: mode() is Mode.OFF,
        Reason.HEAD_SIZE: not {impl.head_size, impl.value_size} <= {*HEAD_SIZES},
        Reason.SLIDING_WINDOW: getattr(impl, "chunk_lookback", -1) >= 0,
        Reason.ALIBI: impl.alibi_slopes is not None,
        Reason.BATCH_INVARIANT: envs.VLLM_BATCH_INVARIANT,
    }
    if vllm_config is not None and (model := vllm_config.model_config) is not None:
        parallel = vllm_config.parallel_config
        ranks = parallel.decode_context_parallel_size * parallel.prefill_context_parallel_size
        checks[Reason.CONTEXT_PARALLEL] = ranks > 1
        checks[Reason.QUERY_LENGTH] = max_decode_query_len(vllm_config) > MAX_QUERY_LEN
        checks[Reason.SLIDING_WINDOW] |= model.rswa_window is not None
        checks[Reason.NON_CAUSAL] = (
            vllm_config.attention_config.use_non_causal or model.is_diffusion
        )
        checks[Reason.QUERY_ROWS] = mode() is not Mode.REQUIRED and _is_slower(impl, vllm_config)
    return next((reason for reason, applies in checks.items() if applies), None)


def layer_geometry(impl: AttentionImpl, vllm_config: VllmConfig) -> Geometry:
    return Geometry(
        impl.num_heads, impl.num_kv_heads, impl.head_size, max_decode_query_len(vllm_config),
        impl.sliding_window[0] + 1, impl.value_size,
        element_size=1 if impl.kv_cache_dtype.startswith("fp8") else 2,
    )  # fmt: skip


def _is_slower(impl: AttentionImpl, vllm_config: VllmConfig) -> bool:
    version = getattr(impl, "vllm_flash_attn_version", None)
    return flash_is_faster(layer_geometry(impl, vllm_config), version)
