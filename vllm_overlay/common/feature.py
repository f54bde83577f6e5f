"""What a feature tells the command line about itself, as `FEATURE` in its `declaration.py`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

LayerKind = Literal["attention", "recurrent"]


@dataclass(frozen=True)
class Feature:
    title: str
    layer_kind: LayerKind
    # The flags that turn it on, by the title of each variant. With none, it is always on.
    variants: Mapping[str, Sequence[str]] = field(default_factory=dict)
    backends: Sequence[str] = ()  # The names of its attention backends.
    cache_types: Sequence[str] = ()  # Its values of --kv-cache-dtype. These are lossy.
    options_key: str | None = None  # In --additional-config.
    # Its flag is upstream's too: without speculation, or if this option of ours is false.
    upstream_switch: str | None = None
    # For a layer and its metadata builder, if any: whether it takes the layer, or why it leaves it
    # to stock's kernels. By default it takes the layers of its backends.
    takes: Callable[[Any, Any], bool | str] | None = None
    # For `plan`: the class built in place of one of vLLM's, and the start-up on a worker and device
    # that has no data.
    layer_class: Callable[[type], type] = lambda stock: stock
    dry_start: Callable[[Any, Any], None] = lambda worker, device: None
