"""The limits on speed and quality by which a comparison passes or fails."""

import argparse
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

SLO_KEYS = ("ttft", "tpot", "e2el")


@dataclass(frozen=True)
class Judgement:
    option: str
    limit: float
    figure: str  # What was held against the limit.
    value: float | None  # None if stock's figure is 0, so that there is no ratio.
    passed: bool
    is_close: bool  # Whether other runs, or the standard error, reach across the limit.


def slo(text: str) -> tuple[str, float]:
    """One value of --goodput, as `vllm bench serve` takes it."""
    key, _, number = text.partition(":")
    try:
        if key in SLO_KEYS and 0 < float(number) < math.inf:
            return key, float(number)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(
        f"write KEY:MILLISECONDS, as in ttft:500, with a key among {', '.join(SLO_KEYS)}"
    )


def check_limits(args: argparse.Namespace) -> None:
    """Refuses a limit on what the run would not measure."""
    if args.min_attainment is not None and not args.goodput:
        raise ValueError("--min-attainment needs --goodput, as in --goodput ttft:500 tpot:50.")
    on_speed = {"--min-speedup": args.min_speedup, "--goodput": args.goodput}
    unmeasured = {"speed": {"--max-kl": args.max_kl}, "quality": on_speed}.get(args.only, {})
    if idle := [option for option, value in unmeasured.items() if value is not None]:
        raise ValueError(f"--only {args.only} leaves out what {idle[0]} is for. Drop one of them.")


def judge(args: argparse.Namespace, servers: Mapping[str, Any]) -> Iterator[Judgement]:
    """Holds the medians of the runs against the limits."""
    stock, ours = servers["stock"], servers["ours"]
    if (limit := args.min_speedup) is not None:
        key = "request_goodput" if args.goodput else "tokens_per_s"
        pairs = [(a[key], b[key]) for a in ours["runs"] for b in stock["runs"]]
        passed, *others = (a > 0 and a >= limit * b for a, b in [(ours[key], stock[key]), *pairs])
        ratio = ours[key] / stock[key] if stock[key] else None
        figure = f"{'goodput' if args.goodput else 'output tokens a second'}, ours/stock"
        yield Judgement("--min-speedup", limit, figure, ratio, passed, (not passed) in others)
    if (limit := args.min_attainment) is not None:
        passed, *others = (each["slo_attainment"] >= limit for each in (ours, *ours["runs"]))
        figure, value = "our share of good requests", ours["slo_attainment"]
        yield Judgement("--min-attainment", limit, figure, value, passed, (not passed) in others)
    if (limit := args.max_kl) is not None:
        is_close = abs(ours["kl"] - limit) < 2 * ours["kl_error"]
        yield Judgement("--max-kl", limit, "our KL", ours["kl"], ours["kl"] <= limit, is_close)
