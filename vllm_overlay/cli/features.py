"""The declarations of this build's features."""

from functools import cache

from vllm_overlay.common.feature import Feature, modules_named


@cache
def features() -> dict[str, Feature]:
    """By folder, in the order in which `plan` adds them: lossless first, and flagless last."""
    found = {name: module.FEATURE for name, module in modules_named("declaration").items()}
    return dict(sorted(found.items(), key=lambda item: _rank(item[1])))


def _rank(feature: Feature) -> tuple[bool, ...]:
    return not feature.variants, bool(feature.cache_types), feature.layer_kind == "attention"
