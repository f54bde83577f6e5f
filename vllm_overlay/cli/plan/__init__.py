"""`vllm-graft plan`. Only `dry_run` imports torch and vLLM, in a process of its own."""

import argparse
import json
import sys
from collections.abc import Sequence
from typing import Any

from vllm_overlay.cli.counts import count
from vllm_overlay.cli.plan import cards, report
from vllm_overlay.cli.plan.model import check_name
from vllm_overlay.cli.plan.process import make_plans
from vllm_overlay.cli.plan.results import Card, PlanError, Query, Recommendation
from vllm_overlay.cli.status import FAILED, PASSED

HELP = "say which features help a model and what fits on a card, without a GPU or weights"


def make_plan(query: Query, card: Card) -> Recommendation:
    check_name(query.model)
    (answer,) = make_plans([query], card)
    if isinstance(answer, PlanError):
        raise answer
    return answer


def added_flags(model: str, flags: Sequence[str]) -> list[str]:
    """The lossless flags to measure, even where no gain is known. Raises if they cannot start."""
    plan = make_plan(Query(model, [*flags], offers=False, measured_only=False), cards.find(None))
    if plan.chosen.refusal:
        raise PlanError(report.failure(plan))
    return plan.chosen.all_added


def planned_stock_flags(model: str, flags: Sequence[str]) -> list[str]:
    """Stock's flags beside these. Only the engine knows what --use-replayssm means for a model."""
    return make_plan(Query(model, [*flags], offers=False), cards.find(None)).stock_flags


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.allow_abbrev = False
    parser.usage = "%(prog)s MODEL [--card CARD] [--context TOKENS] [--json] [flags of vllm serve]"
    parser.epilog = f"Exits with {FAILED} if the engine would not start."
    parser.set_defaults(engine_flags=[])
    parser.add_argument("model", metavar="MODEL", help="a name on the hub, or a folder")
    parser.add_argument(
        "--card",
        help=f"{', '.join(cards.CARDS)}; CARD:GIB gives it another size, and sm_89:GIB is any card "
        f"(default: this machine's GPU, or else {cards.DEFAULT})",
    )
    parser.add_argument(
        "--context", type=count(1), default=Query.context, metavar="TOKENS",
        help="a request's length, for counting the requests that fit (default: %(default)s)",
    )  # fmt: skip
    parser.add_argument("--json", action="store_true", help="print JSON")


def execute(args: argparse.Namespace, build: dict[str, Any]) -> int:
    try:
        card = cards.find(args.card)
    except PlanError as error:
        args.parser.error(str(error))
    if sys.stderr.isatty():
        print("Building the model without its weights takes about half a minute.", file=sys.stderr)
    try:
        plan = make_plan(Query(args.model, args.engine_flags, args.context), card)
        print(json.dumps(report.as_json(plan), indent=2) if args.json else report.as_text(plan))
        if plan.chosen.refusal:
            raise PlanError(report.failure(plan))
    except PlanError as error:
        if error.is_usage:
            args.parser.error(str(error))
        print(f"vllm-graft: {error}", file=sys.stderr)
        return FAILED
    return PASSED
