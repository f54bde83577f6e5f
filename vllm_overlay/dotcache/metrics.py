"""DotCache's metrics: the bytes of its pages, and the tokens that decodes did not read again."""

import weakref
from collections.abc import Iterator, Sequence
from functools import cache, partial

from vllm.model_executor.layers.attention import Attention

from vllm_overlay.common import metrics
from vllm_overlay.common.device_counter import DeviceCounter


@cache
def shared_tokens() -> DeviceCounter:
    """The process's counter. A token counts once for each group of layers with a block table."""
    text = "Cached tokens that DotCache did not read again."
    return DeviceCounter("vllm:dotcache_shared_tokens", text)


def export(layers: Sequence[Attention]) -> None:
    """Report on these layers while they live."""
    source = partial(_samples, [weakref.ref(layer) for layer in layers])
    metrics.add_source(source)
    weakref.finalize(layers[0], metrics.remove_source, source)


def _samples(references: Sequence[weakref.ref[Attention]]) -> Iterator[metrics.Sample]:
    layers = [layer for reference in references if (layer := reference()) is not None]
    pool = sum(layer.kv_cache.shape[:3].numel() * layer.impl.form.token_bytes for layer in layers)
    text = "DotCache pages in the blocks that requests hold, on one rank."
    yield metrics.Sample("vllm:dotcache_resident_bytes", text, "cache_share", {}, pool)
    text = "The same for a full cache."
    yield metrics.Sample("vllm:dotcache_pool_bytes", text, "gauge", {}, pool)
    for layer in layers:
        yield from layer.impl.samples(layer.layer_name, layer.kv_cache)
