"""The two servers that a command line asks for."""

import argparse
import shlex
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from vllm.config.cache import KV_CACHE_DTYPES, is_known_kv_cache_dtype

from vllm_overlay.cli.flags.parsed import Flags
from vllm_overlay.cli.flags.stock import claiming, for_stock, with_upstream_mode
from vllm_overlay.cli.flags.words import normalized
from vllm_overlay.cli.isolation import isolated, isolated_environment
from vllm_overlay.cli.plan import added_flags, planned_stock_flags
from vllm_overlay.cli.secrets import Secrets, refuse_dashed_key
from vllm_overlay.cli.serving.server import LocalServer
from vllm_overlay.cli.status import note

# Fish Speech takes Fish kvcache without a flag.
_STOCK = {"VLLM_OMNI_FISH_KVCACHE_ATTN": "0"}
_RUST = "VLLM_USE_RUST_FRONTEND"
# These would withhold what is measured.
_SET_ASIDE = ("disable_log_stats", "max_logprobs", "logprobs_mode")


@dataclass(frozen=True)
class ServerSpec:
    flags: Flags
    environment: Mapping[str, str]

    def start(self, model: str, log: Path) -> LocalServer:
        """Starts the server. No secret is on its command line, or in its log."""
        flags, environment = self.flags, dict(self.environment)
        if isinstance(token := flags.for_server().hf_token, str):
            flags, environment["HF_TOKEN"] = flags.without(["hf_token"]), token
        secret, secrets = flags.with_secrets(), Secrets(self.flags.words())
        return LocalServer(
            model, flags.without(secret.groups).words(), log, environment,
            secret_flags=secret.words(), redact=secrets.redact if secrets else None,
        )  # fmt: skip


def own_words(args: argparse.Namespace) -> Iterator[list[str]]:
    """The words of --stock-flags and of --our-flags."""
    for option, text in (("--stock-flags", args.stock_flags), ("--our-flags", args.our_flags)):
        try:
            words = normalized(shlex.split(text))
        except ValueError as error:
            raise ValueError(f"{option}: {error}. Quote them as for a shell.") from None
        refuse_dashed_key(words)
        yield words


def sides(
    args: argparse.Namespace, given: Flags, environment: Mapping[str, str]
) -> dict[str, ServerSpec]:
    """The two servers. Stock comes first: its answers are the reference."""
    ours = _usable(given)
    tuning, added = (_usable(Flags.read(words)) for words in own_words(args))
    stock = _stock_beside(args.model, ours)
    if args.our_flags:
        if (ours := ours | added) == stock | tuning:
            raise ValueError("with these --our-flags both servers are the same. Name a change.")
    elif stock == ours:
        note("The flags name no feature, so plan chooses. That takes up to a minute.")
        ours |= Flags.read(added_flags(args.model, ours.words()))
        stock = _stock_beside(args.model, ours)
        if stock == ours:
            raise ValueError(
                "no lossless feature takes this model with these flags. `vllm-graft plan` says "
                "why. To measure the lossy cache, add --our-flags='--kv-cache-dtype dotcache_k4v4'."
            )
    for feature in claiming(stock := stock | tuning):
        stock = with_upstream_mode(stock, feature)
    if for_stock(stock) != stock:
        raise ValueError("--stock-flags turns on a feature of Graft. Give it only stock's flags.")
    environment = isolated_environment(environment)
    is_secret = any(side.without(["hf_token"]).with_secrets().groups for side in (stock, ours))
    if is_secret and environment.get(_RUST, "0") != "0":
        note("Using the Python front end: vLLM puts secrets on the Rust one's command line.")
        environment[_RUST] = "0"
    return {"stock": ServerSpec(stock, environment | _STOCK), "ours": ServerSpec(ours, environment)}


def _stock_beside(model: str, ours: Flags) -> Flags:
    if not claiming(ours):
        return for_stock(ours)
    note("plan finds out whether stock takes --use-replayssm here. That takes up to a minute.")
    return Flags.read(planned_stock_flags(model, ours.words()))


def _usable(flags: Flags) -> Flags:
    parsed = flags.for_server()
    if not is_known_kv_cache_dtype(dtype := parsed.kv_cache_dtype):  # Its parser takes any word.
        raise ValueError(f"--kv-cache-dtype {dtype} is unknown. Choose from {KV_CACHE_DTYPES}.")
    kept, left_out = isolated(flags)
    if left_out := left_out + [flags.name_of(name) for name in _SET_ASIDE if name in flags.groups]:
        note(f"Leaving out {', '.join(left_out)}: compare needs a plain server on loopback.")
    return kept.without(_SET_ASIDE)
