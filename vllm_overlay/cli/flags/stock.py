"""The flags that stock gets: the user's, without those that the features declare."""

import json
from collections.abc import Collection

from vllm_overlay.cli.features import features
from vllm_overlay.cli.flags.parsed import Flags
from vllm_overlay.cli.flags.words import options
from vllm_overlay.common.feature import Feature

# The flags that can name a backend or a cache type. A drafter may have its own.
_NAMING = ("attention_backend", "kv_cache_dtype", "attention_config", "speculative_config")


def for_stock(flags: Flags) -> Flags:
    """Drops all that turns a feature on. Of a flag that is given twice, the other value stays."""
    declared = features().values()
    ours = {name.lower() for each in declared for name in (*each.backends, *each.cache_types)}
    dropped = [name for each in claiming(flags) for name in _shared(each).groups]
    if flags.value("kv_cache_dtype") in ours:
        dropped.append("kv_cache_dtype_skip_layers")
    kept = []
    for name, group in flags.without(dropped).groups.items():
        for words in options(group):
            one = Flags({name: words})
            value: object = one.settings(name) or one.value(name)
            rest = value
            if name in _NAMING:
                rest = _pruned(value, ours)
            elif name == "additional_config" and isinstance(value, dict):
                keys = {each.options_key for each in declared}
                rest = {key: item for key, item in value.items() if key not in keys}
            kept += words if rest == value else [one.name_of(name), json.dumps(rest)] * bool(rest)
    return Flags.read(kept)


def claiming(flags: Flags) -> list[Feature]:
    """The features for which a flag of upstream's may stand. Only the engine knows if it does."""
    return [
        feature
        for feature in features().values()
        if feature.upstream_switch
        and flags.settings("additional_config").get(feature.upstream_switch) is not False
        and all([flags.value(name)] == own for name, own in _shared(feature).groups.items())
    ]


def with_upstream_mode(flags: Flags, feature: Feature) -> Flags:
    """Adds the flag that a feature shares with upstream, and the switch that leaves it to stock."""
    switch = flags.with_settings("additional_config", {str(feature.upstream_switch): False})
    return flags | _shared(feature) | switch


def without_backend(flags: Flags) -> Flags:
    """The flags that undo each naming of a backend, even one in a --config file."""
    reset = Flags.read(["--attention-backend", "auto"] * ("attention_backend" in flags.groups))
    if named := flags.settings("attention_config").keys() & {"backend", "backend_per_kind"}:
        reset |= flags.with_settings("attention_config", dict.fromkeys(named))
    return reset


def _shared(feature: Feature) -> Flags:
    return Flags.read(feature.variants[feature.title])


def _pruned(value: object, ours: Collection[str]) -> object:
    if not isinstance(value, dict):
        return None if str(value).lower() in ours else value
    rest = {key: item if key == "model" else _pruned(item, ours) for key, item in value.items()}
    return {key: item for key, item in rest.items() if item is not None or value[key] is None}
