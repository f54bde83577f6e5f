"""The two servers that a command line asks for."""

import argparse
import shlex
from collections.abc import Mapping
from dataclasses import dataclass

from vllm.config.cache import KV_CACHE_DTYPES, is_known_kv_cache_dtype

from vllm_overlay.cli.compare.flags import SET_ASIDE, Flags
from vllm_overlay.cli.compare.progress import note
from vllm_overlay.cli.plan import added_flags, planned_stock_flags
from vllm_overlay.cli.plan.flags import has_replayssm, with_upstreams_ring

# Fish Speech takes Fish kvcache without a flag.
_STOCK = {"VLLM_OMNI_FISH_KVCACHE_ATTN": "0"}
_LOOPBACK = {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}


@dataclass(frozen=True)
class Side:
    flags: Flags
    environment: Mapping[str, str]


def sides(
    args: argparse.Namespace, given: Flags, environment: Mapping[str, str]
) -> dict[str, Side]:
    """Stock comes first: its answers are the reference."""
    try:
        stock_words = shlex.split(args.stock_flags)
    except ValueError as error:
        raise ValueError(f"--stock-flags: {error}. Quote them as for a shell.") from None
    ours, tuning = _usable(given), _usable(Flags.read(stock_words))
    stock = _stock_beside(args.model, ours)
    if stock == ours:
        note("The flags name no feature, so plan chooses. That takes up to a minute.")
        ours |= Flags.read(added_flags(args.model, ours.words()))
        stock = _stock_beside(args.model, ours)
    if stock == ours:
        raise ValueError(
            "plan recommends no lossless feature for this model with these flags. `vllm-graft "
            "plan` says why. To measure the lossy cache, add --kv-cache-dtype dotcache_k4v4."
        )
    if _may_mean_recoverssm(stock := stock | tuning):
        stock = Flags.read(with_upstreams_ring(stock.words()))
    if stock.name_a_feature():
        raise ValueError("--stock-flags turns on a feature of Graft. Give it only stock's flags.")
    environment = {k: v for k, v in environment.items() if k != "VLLM_API_KEY"} | _LOOPBACK
    return {"stock": Side(stock, environment | _STOCK), "ours": Side(ours, environment)}


def _stock_beside(model: str, ours: Flags) -> Flags:
    if not _may_mean_recoverssm(ours):
        return ours.for_stock()
    note("plan finds out whether stock takes --use-replayssm here. That takes up to a minute.")
    return Flags.read(planned_stock_flags(model, ours.words()))


def _may_mean_recoverssm(flags: Flags) -> bool:
    return has_replayssm(flags.words()) and not has_replayssm(flags.for_stock().words())


def _usable(flags: Flags) -> Flags:
    parsed = flags.for_server()
    if not is_known_kv_cache_dtype(dtype := parsed.kv_cache_dtype):  # Its parser takes any word.
        raise ValueError(f"--kv-cache-dtype {dtype} is unknown. Choose from {KV_CACHE_DTYPES}.")
    if parsed.headless or parsed.nnodes > 1:
        raise ValueError("compare runs on one machine. Leave out --headless and --nnodes.")
    if aside := [flags.groups[name][0] for name in SET_ASIDE if name in flags.groups]:
        note(f"Leaving out {', '.join(aside)}: compare needs a plain server on loopback.")
    return flags.without(SET_ASIDE)
