"""Our features' flags, and a command line without them."""

import json
import re
from collections.abc import Sequence

from vllm_overlay.cli.words import options

RECOVERSSM = ["--use-replayssm"]
FISH = ["--attention-backend", "FISH_KVCACHE"]

_EXTRA = "--additional-config"
_SWITCH = re.compile(r"""[."]recoverssm"?\s*[:= ]\s*false""")
_OURS = {
    "--attention-backend": "fish_kvcache|dotcache",
    "--attention-config": "fish_kvcache|dotcache",
    "--kv-cache-dtype": "dotcache",
    "--additional-config": "dotcache",
}


def stock_flags(flags: Sequence[str]) -> list[str]:
    """Without speculation, or beside the switch, --use-replayssm is stock's own, and stays."""
    given = [*options(flags)]
    speculates = any(name.startswith(("--speculative-config", "--spec-")) for name, _ in given)
    compresses = any(name == "--kv-cache-dtype" and _is_ours(name, words) for name, words in given)
    switched = any(name == _EXTRA and _SWITCH.search(" ".join(words)) for name, words in given)
    dropped = {"--use-replayssm": speculates and not switched}
    dropped["--kv-cache-dtype-skip-layers"] = compresses
    kept: list[str] = []
    for name, words in given:
        if name == "--speculative-config":
            kept += _drafter_without_ours(words)
        elif not dropped.get(name):
            kept += _without_ours(name, words) if _is_ours(name, words) else words
    return kept


def has_replayssm(flags: Sequence[str]) -> bool:
    return any(name == RECOVERSSM[0] for name, _ in options(flags))


def with_upstreams_ring(flags: Sequence[str]) -> list[str]:
    """With --use-replayssm, and the switch that leaves it to upstream's ReplaySSM.

    vLLM joins dotted keys into one object, but lets one object replace another.
    """
    given = [words for name, words in options(flags) if name == _EXTRA]
    flags = [*without(flags, RECOVERSSM), *RECOVERSSM]
    if not given or any("." in words[0].partition("=")[0] for words in given):
        return [*flags, f"{_EXTRA}.recoverssm", "false"]
    settings = json.loads(given[-1][1] if len(given[-1]) > 1 else given[-1][0].partition("=")[2])
    return [*without(flags, [_EXTRA]), _EXTRA, json.dumps(settings | {"recoverssm": False})]


def without(flags: Sequence[str], added: Sequence[str]) -> list[str]:
    """`flags` without those that `added` gives again."""
    names = {name for name, _ in options(added)}
    return [word for name, words in options(flags) if name not in names for word in words]


def _is_ours(name: str, words: list[str]) -> bool:
    """The word must be a key or a value, and not a part of a path."""
    pattern = rf"""(^|[ .="])({_OURS.get(name)})(_\w+)?($|[ .="])"""
    return name in _OURS and bool(re.search(pattern, " ".join(words), re.IGNORECASE))


def _without_ours(name: str, words: list[str]) -> list[str]:
    """A JSON object may hold stock's settings beside ours."""
    flag, *values = words if len(words) > 1 else words[0].split("=", 1)
    try:
        value = json.loads(values[0])
    except (IndexError, ValueError):
        return []
    if _is_ours(name, [flag]) or not (rest := _pruned(name, value)):
        return []
    return [flag, json.dumps(rest)]


def _drafter_without_ours(words: list[str]) -> list[str]:
    """A drafter may have a backend and a cache type of its own."""

    def is_ours(key: str, value: object) -> bool:
        name = "--" + key.replace("_", "-")
        return _is_ours(name, [str(value)])

    flag, *values = words if len(words) > 1 else words[0].split("=", 1)
    if "." in flag:
        return [] if is_ours(flag.partition(".")[2], " ".join(values)) else words
    try:
        settings = dict(json.loads(values[0]))
    except (IndexError, TypeError, ValueError):
        return words
    rest = {key: value for key, value in settings.items() if not is_ours(key, value)}
    return words if rest == settings else [flag, json.dumps(rest)]


def _pruned(name: str, value: object) -> object:
    if not isinstance(value, dict):
        return None if _is_ours(name, [str(value)]) else value
    rest = {key: _pruned(name, item) for key, item in value.items() if not _is_ours(name, [key])}
    return {key: item for key, item in rest.items() if item is not None}
