"""A plan as text and as JSON."""

import json
import re
import shlex
import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from itertools import groupby
from typing import Any

from vllm_overlay.cli.plan.results import (
    Assessment,
    Capacity,
    DryRun,
    LayerReport,
    Line,
    Recommendation,
)
from vllm_overlay.cli.secrets import with_variables

_WIDTH = 100
_ESTIMATED = ("activations", "graphs", "runtime")
_ROW = "{:32} {:>11} {:>7} {:>9} {:>7}"


def command(plan: Recommendation, line: Line) -> list[str]:
    """A line's words. Only a shell can put in the variables that stand for secrets."""
    words = ["vllm", "serve", plan.query.model, *line.kept, *line.added]
    return ["sh", "-c", f"exec {_shell_line(plan, line)}"] if _variables(plan) else words


def _shell_line(plan: Recommendation, line: Line) -> str:
    """A line for a shell. `:?` refuses an unset variable: an empty key opens the server."""
    words = [
        (shlex.quote(start) if start else "") + f'"${{{name}:?}}"' if name else shlex.quote(start)
        for start, name in with_variables(line.kept)
    ]
    return " ".join(
        ["vllm serve", shlex.quote(plan.query.model), *words, *map(shlex.quote, line.added)]
    )


def _variables(plan: Recommendation) -> list[str]:
    return [name for _, name in with_variables(plan.chosen.kept) if name]


def failure(plan: Recommendation) -> str:
    outcome, where = plan.chosen.outcome, f"{plan.stock.gpus} x {plan.card.name}"
    if not outcome.lacks_room or outcome.memory is None:
        return f"the engine refuses these flags: {outcome.refusal}"
    return (
        f"{plan.query.model} does not fit on {where}, where its weights take "
        f"{_gib(outcome.memory.weights)} of each GPU's {plan.card.gib:.1f} GiB. Try a larger "
        "--tensor-parallel-size or --card, or a smaller --max-model-len or --max-num-seqs. "
        f"{outcome.refusal}"
    )


def as_json(plan: Recommendation) -> dict[str, Any]:
    def line(line: Line) -> dict[str, Any]:
        words = None if line.refusal else command(plan, line)
        return {"added_flags": line.added, "command": words, **_outcome_json(line.outcome)}

    features = [
        {
            "feature": found.feature,
            "title": found.title,
            "flags": found.flags,
            "verdict": found.verdict,
            "why": found.why,
            "takes": [layer.name for layer in found.takes],
            "leaves": {why: [layer.name for layer in some] for why, some in found.leaves.items()},
            "alone": found.outcome and _outcome_json(found.outcome),
            "stock": found.stock and _outcome_json(found.stock),
        }
        for found in plan.assessments
    ]
    return {
        "model": plan.query.model,
        "architecture": plan.stock.architecture,
        "card": asdict(plan.card),
        "gpus": plan.stock.gpus,
        "estimated": _ESTIMATED,
        "stock": _outcome_json(plan.stock),
        "features": features,
        "variables": _variables(plan),
        "serve": line(plan.chosen),
        "offers": [{"title": offer.title, **line(offer)} for offer in plan.offers],
    }


def _outcome_json(outcome: DryRun) -> dict[str, Any]:
    return {key: asdict(outcome)[key] for key in ("capacity", "memory", "notes", "refusal")}


def as_text(plan: Recommendation) -> str:
    stock = plan.stock
    heading = (
        f"{plan.query.model} ({stock.architecture}) on {stock.gpus} x {plan.card.name}, "
        f"{plan.card.gib:.1f} GiB"
    )
    features = []
    for (_, *row), same in groupby(plan.assessments, lambda found: _finding(found, stock)):
        first, *others = (found.title for found in same)
        start = f"{first.split()[0] if others else first:15}{row[0]:9}"
        features.append(_wrapped(row[1], start, " " * len(start)))
    parts = [[heading], features, _capacities(plan), _memory(plan), _lines(plan)]
    return "\n\n".join(filter(None, map("\n".join, parts)))


def _finding(found: Assessment, stock: DryRun) -> tuple[str, str, str]:
    """The feature, the verdict and the text. DotCache's types share a row if these are equal."""
    sentences = []
    if found.takes:
        kind, outcome = found.takes[0].kind, found.outcome or stock
        total = sum(layer.kind == kind for layer in outcome.layers)
        if len(found.takes) >= total:
            takes = f"Takes every {kind} layer ({len(found.takes)})."
        else:
            takes = f"Takes {len(found.takes)} of {total} {kind} layers: {_numbers(found.takes)}."
        notes = [
            re.sub(r"\[[\d, ]+\]", lambda m: _spans(json.loads(m[0])), n) for n in outcome.notes
        ]
        leaves = (f"Leaves {_numbers(some)}: {why}." for why, some in found.leaves.items())
        sentences = [takes, *(notes or leaves)]
    verdict = {"used": "on", "offered": "offered", "refused": "no"}[found.verdict]
    return found.feature, verdict, " ".join(filter(None, [*sentences, found.why]))


def _numbers(layers: Sequence[LayerReport]) -> str:
    """The layers' numbers, as in `0-2, 4-6 and the drafter's`."""
    matches = (re.search(r"\.(\d+)(\.|$)", layer.name) for layer in layers if not layer.drafts)
    spans = _spans([int(match[1]) for match in matches if match])
    drafter = "the drafter's" * any(layer.drafts for layer in layers)
    return " and ".join(filter(None, [spans, drafter])) or layers[0].name


def _spans(numbers: Sequence[int]) -> str:
    runs = groupby(enumerate(sorted(set(numbers))), lambda pair: pair[1] - pair[0])
    ends = ([number for _, number in run] for _, run in runs)
    return ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in ends)


def _capacities(plan: Recommendation) -> Iterator[str]:
    rows = [(_stock_title(plan.stock, plan.stock), plan.stock, plan.stock)]
    for found in plan.assessments:
        if found.takes and found.outcome and found.stock:
            if found.stock is not plan.stock:
                rows.append((_stock_title(found.stock, plan.stock), found.stock, found.stock))
            rows.append((f"  with {found.title}", found.outcome, found.stock))
    rows.sort(key=lambda row: row[2] is not plan.stock)
    if plan.chosen.outcome.capacity not in (None, *(row[1].capacity for row in rows)):
        rows.append(("The line to paste", plan.chosen.outcome, plan.stock))
    if not (sized := next((row[1].capacity for row in rows if row[1].capacity), None)):
        return
    yield _ROW.format("WHAT FITS", "TOKENS", "x STOCK", "REQUESTS", "x STOCK")
    for title, ours, stock in rows:
        yield _ROW.format(title, *_cells(ours.capacity, stock.capacity)).rstrip()
    yield _wrapped(
        f"Tokens are counted as in vLLM's log, in requests of {sized.max_model_len:,} tokens. "
        f"Requests have {sized.context:,} tokens each, and {sized.max_num_seqs:,} may run at once"
        f"{'' if plan.stock.replicas == 1 else ', in each data-parallel engine'}."
    )


def _stock_title(outcome: DryRun, given: DryRun) -> str:
    extras = ["drafts"] * (outcome.speculates > given.speculates) + ["ReplaySSM"] * outcome.replays
    return f"Stock with {' and '.join(extras)}" if extras else "Stock"


def _cells(ours: Capacity | None, stock: Capacity | None) -> Iterator[str]:
    for unit in ("tokens", "requests"):
        count, base = getattr(ours, unit, 0), getattr(stock, unit, 0)
        yield f"{count:,}" if ours else "none"
        yield f"{count / base:.2f}" if base and ours and ours is not stock else ""


def _memory(plan: Recommendation) -> Iterator[str]:
    outcome = plan.chosen.outcome
    if (memory := outcome.memory) is None or not (outcome.capacity or outcome.lacks_room):
        return
    counted = f"weights {_gib(memory.weights)}, buffers {_gib(memory.buffers)}"
    estimated = ", ".join(f"{name} {_gib(getattr(memory, name))}" for name in _ESTIMATED)
    given = outcome.capacity is not None and not outcome.capacity.is_estimate
    cache = "Your flags give the cache" if given else "That leaves the cache an estimated"
    yield _wrapped(
        f"GiB on {'the GPU' if outcome.gpus == 1 else 'the fullest GPU'}. Counted: {counted}. "
        f"Estimated: {estimated}. {cache} {_gib(memory.cache)}, and {_gib(max(0, memory.spare))} "
        "stays free."
    )


def _lines(plan: Recommendation) -> Iterator[str]:
    """The serve lines. The recommended one comes last, beside the prompt."""
    if (names := _variables(plan)) and (plan.offers or not plan.chosen.refusal):
        yield f"# Secrets are not shown. First export these, as you gave them: {', '.join(names)}"
    for offer in plan.offers:
        yield f"# Offered: {offer.title}. Check it first: vllm-graft compare takes the same flags."
        yield _shell_line(plan, offer)
    if not plan.chosen.refusal:
        yield "# The line to paste:" if plan.chosen.added else "# Nothing to add to your line:"
        yield _shell_line(plan, plan.chosen)


def _wrapped(text: str, first: str = "", others: str = "") -> str:
    return textwrap.fill(
        text, _WIDTH, initial_indent=first, subsequent_indent=others,
        break_long_words=False, break_on_hyphens=False,
    )  # fmt: skip


def _gib(size: int) -> str:
    return f"{size / 2**30:.1f}"
