"""Which features have a hand in each layer of a built model."""

from collections.abc import Iterator, Sequence

from vllm.config import VllmConfig, get_layers_from_vllm_config
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.model_executor.layers.mamba.abstract import MambaBase
from vllm.v1.worker.utils import AttentionGroup

from vllm_overlay.cli.features import features
from vllm_overlay.cli.plan.results import LayerReport
from vllm_overlay.common.feature import LayerKind


def describe(vllm_config: VllmConfig, groups: Sequence[AttentionGroup]) -> Iterator[LayerReport]:
    """Reports each layer. There are no groups, and so no builders, if the cache has no size."""
    builders = {name: group.metadata_builders[0] for group in groups for name in group.layer_names}
    layers = get_layers_from_vllm_config(vllm_config, AttentionLayerBase)
    has_impls = any(map(_has_impl, layers.values()))  # Some models attend by code of their own.
    for name, layer in layers.items():
        kind: LayerKind = "recurrent" if isinstance(layer, MambaBase) else "attention"
        is_nested = any(name.startswith(f"{other}.") for other in layers)
        if kind == "attention" and not _has_impl(layer) and (has_impls or is_nested):
            continue  # A cache beside an attention layer, such as an indexer's.
        backend = layer.get_attn_backend().get_name()
        answers = {
            key: each.takes(layer, builders.get(name)) if each.takes else backend in each.backends
            for key, each in features().items()
        }
        hands = {key: None if says is True else says for key, says in answers.items() if says}
        if (cache_type := str(getattr(layer, "kv_cache_dtype", ""))) == "auto":
            cache_type = str(vllm_config.model_config.dtype).removeprefix("torch.")
        group = getattr(layer, "num_heads", 0) // getattr(layer, "num_kv_heads", 1)
        rows = group * (1 + vllm_config.num_speculative_tokens) if kind == "attention" else 0
        yield LayerReport(name, kind, backend, cache_type, layer.is_draft_layer, rows, hands)


def _has_impl(layer: AttentionLayerBase) -> bool:
    return hasattr(layer, "impl") and bool(layer.impl.get_impl_variants())
