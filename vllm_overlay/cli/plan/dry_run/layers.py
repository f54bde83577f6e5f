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
    for name, layer in get_layers_from_vllm_config(vllm_config, AttentionLayerBase).items():
        kind: LayerKind = "recurrent" if isinstance(layer, MambaBase) else "attention"
        if kind == "attention" and not (hasattr(layer, "impl") and layer.impl.get_impl_variants()):
            continue  # A cache beside an attention layer, such as an indexer's.
        backend = layer.get_attn_backend().get_name()
        answers = {
            key: each.takes(layer, builders.get(name)) if each.takes else backend in each.backends
            for key, each in features().items()
        }
        hands = {key: None if says is True else says for key, says in answers.items() if says}
        yield LayerReport(name, kind, backend, layer.is_draft_layer, hands)
