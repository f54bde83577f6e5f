"""Which features have a hand in each layer of a built model."""

from collections.abc import Iterator, Sequence
from importlib.util import find_spec

from vllm.config import VllmConfig, get_layers_from_vllm_config
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.model_executor.layers.mamba.abstract import MambaBase
from vllm.v1.worker.utils import AttentionGroup

from vllm_overlay.cli.plan.results import Kind, Layer


def describe(vllm_config: VllmConfig, groups: Sequence[AttentionGroup]) -> Iterator[Layer]:
    """The groups have their metadata builders, or are none if the cache has no size."""
    routers = {
        name: builder.router
        for group in groups
        for builder in group.metadata_builders
        for name in group.layer_names
        if hasattr(builder, "router")
    }
    for name, layer in get_layers_from_vllm_config(vllm_config, AttentionLayerBase).items():
        recurrent, backend = isinstance(layer, MambaBase), layer.get_attn_backend()
        impls = layer.impl.get_impl_variants() if hasattr(layer, "impl") else []
        if not (recurrent or impls):
            continue  # A cache beside an attention layer, such as an indexer's.
        features: dict[str, str | None] = dict.fromkeys(_features_in(backend, *map(type, impls)))
        if "fish_kvcache" in features:
            paths = [impl.fast_path for impl in impls if hasattr(impl, "fast_path")]
            reasons = [part.reason for part in (*paths, routers.get(name)) if part and part.reason]
            features["fish_kvcache"] = reasons[0].value if reasons else None
        if _has_scales(layer):
            features["scale_refresh"] = None
        kind: Kind = "recurrent" if recurrent else "attention"
        yield Layer(name, kind, backend.get_name(), layer.is_draft_layer, features)


def _features_in(*classes: type) -> set[str]:
    modules = (base.__module__.split(".") for each in classes for base in each.__mro__)
    return {parts[1] for parts in modules if parts[0] == "vllm_overlay"} - {"cli"}


def _has_scales(layer: AttentionLayerBase) -> bool:
    if not find_spec("vllm_overlay.scale_refresh"):
        return False
    from vllm_overlay.scale_refresh.survey import has_static_scales

    return has_static_scales(str(getattr(layer, "kv_cache_dtype", "")))
