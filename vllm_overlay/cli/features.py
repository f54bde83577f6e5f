"""The declarations of this build's features."""

from functools import cache
from importlib import import_module
from pathlib import Path

from vllm_overlay.common.feature import Feature


@cache
def features() -> dict[str, Feature]:
    """By folder, in the order in which `plan` adds them: lossless first, and flagless last."""
    names = sorted(path.parent.name for path in Path(__file__).parents[1].glob("*/declaration.py"))
    found = {name: import_module(f"vllm_overlay.{name}.declaration").FEATURE for name in names}
    return dict(sorted(found.items(), key=lambda item: _rank(item[1])))


def _rank(feature: Feature) -> tuple[bool, ...]:
    return not feature.variants, bool(feature.cache_types), feature.layer_kind == "attention"
