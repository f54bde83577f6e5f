"""What a feature tells the command line about itself, as `FEATURE` in its `declaration.py`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any, Literal

LayerKind = Literal["attention", "recurrent"]


@dataclass(frozen=True)
class Measured:
    """Where a server has gained from a feature. Only there does `plan` turn it on.

    An empty field means that the gain does not depend on that.
    """

    cards: Sequence[str] = ()  # Parts of their names.
    stock_backends: Sequence[str] = ()
    cache_types: Sequence[str] = ()
    speculative_methods: Sequence[str] = ()  # Or "no".
    max_query_rows: int | None = None


@dataclass(frozen=True)
class Remedy:
    """Options of a feature that lift one of its refusals."""

    refusal: str  # A part of the message.
    advice: str
    shown: Mapping[str, str]  # As an offered line has them.
    stand_ins: Mapping[str, str]  # As a dry run gets them.


@dataclass(frozen=True)
class Feature:
    title: str
    layer_kind: LayerKind
    # The flags that turn it on, by the title of each variant. With none, it is always on.
    variants: Mapping[str, Sequence[str]] = field(default_factory=dict)
    backends: Sequence[str] = ()  # The names of its attention backends.
    cache_types: Sequence[str] = ()  # Its values of --kv-cache-dtype. These are lossy.
    options_key: str | None = None  # In --additional-config.
    # Its flag is upstream's too, and goes to upstream's mode if this option of ours is false.
    upstream_switch: str | None = None
    upstream_title: str = ""  # Of upstream's mode under that flag.
    measured: Sequence[Measured] = ()  # Each for other backends of stock.
    remedies: Sequence[Remedy] = ()
    # For a layer and its metadata builder, if any: whether it takes the layer, or why it leaves it
    # to stock's kernels. By default it takes the layers of its backends.
    takes: Callable[[Any, Any], bool | str] | None = None
    # For `plan`: its start-up on a worker, and on a device that holds no data.
    dry_start: Callable[[Any, Any], None] = lambda worker, device: None
    # For `plan`: the bytes that it sets aside on a worker, of the room that is left for the cache.
    beside_cache: Callable[[Any, int], int] = lambda worker, room: 0


@cache
def modules_named(name: str) -> dict[str, ModuleType]:
    """This module of each installed feature that has it, by the feature's folder."""
    folders = sorted(file.parent.name for file in Path(__file__).parents[1].glob(f"*/{name}.py"))
    return {folder: import_module(f"vllm_overlay.{folder}.{name}") for folder in folders}
