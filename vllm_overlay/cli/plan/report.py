"""A plan as text and as JSON."""

import json
import re
import shlex
import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from itertools import groupby
from typing import Any

from vllm_overlay.cli.flags.words import normalized
from vllm_overlay.cli.plan.results import (
    STOCK,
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
    """A line's `vllm serve` command."""
    return _for_json(plan, _serve(plan, line))


def _serve(plan: Recommendation, line: Line) -> list[str]:
    return ["vllm", "serve", plan.query.model, *line.kept, *line.all_added]


def _compare(plan: Recommendation, line: Line) -> list[str] | None:
    """The command that measures a line against what the user runs today."""
    if line.outcome is plan.stock or not plan.stock.capacity:
        return None
    own = {"--our-flags": line.all_added, "--stock-flags": plan.stock.needed}
    options = [f"{name}={shlex.join(words)}" for name, words in own.items() if words]
    return ["vllm-graft", "compare", plan.query.model, *normalized(plan.query.flags), *options]


def _calibrate(plan: Recommendation, line: Line) -> list[str] | None:
    if not line.calibrates:
        return None
    words = [plan.query.model, "--out", line.calibrates, *line.kept, *line.outcome.needed]
    return ["vllm-graft", "dotcache", "calibrate", *words]


def _for_json(plan: Recommendation, words: list[str]) -> list[str]:
    """The words to run. Only a shell can put in the variables that stand for secrets."""
    return ["sh", "-c", f"exec {_for_shell(words)}"] if _variables(plan) else words


def _for_shell(words: Sequence[str]) -> str:
    """A line for a shell. `:?` refuses an unset variable: an empty key opens the server."""
    return " ".join(
        (shlex.quote(start) if start else "") + f'"${{{name}:?}}"' if name else _quoted(start)
        for start, name in with_variables(words)
    )


def _quoted(word: str) -> str:
    """Quotes a word. In one that holds quoted flags, double quotes are easier to read."""
    flag, equals, value = word.partition("=")
    if flag not in ("--our-flags", "--stock-flags"):
        return shlex.quote(word)
    if "'" in value and "!" not in value:
        return flag + equals + '"' + re.sub(r'["$`\\]', r"\\\g<0>", value) + '"'
    return flag + equals + shlex.quote(value)


def _variables(plan: Recommendation) -> list[str]:
    return [name for _, name in with_variables(normalized(plan.query.flags)) if name]


def _assumed(plan: Recommendation) -> dict[str, Any]:
    """What vLLM makes of the user's flags, without ours."""
    layers = [layer for layer in plan.stock.layers if not layer.drafts]
    return {
        "weights": plan.stock.weight_format,
        "cache_types": sorted({layer.cache_type for layer in layers} - {""}),
        "backends": sorted({layer.backend for layer in layers}),
    }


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
        commands = {"command": _serve, "compare": _compare, "calibrate": _calibrate}
        made = {key: None if line.refusal else make(plan, line) for key, make in commands.items()}
        return {
            "added_flags": line.all_added,
            **{key: words and _for_json(plan, words) for key, words in made.items()},
            **_outcome_json(line.outcome),
            "stock": _outcome_json(line.stock),
        }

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
        "assumed": _assumed(plan),
        "estimated": _ESTIMATED,
        "stock": _outcome_json(plan.stock),
        "features": features,
        "variables": _variables(plan),
        "serve": line(plan.chosen),
        "offers": [{"title": offer.title, **line(offer)} for offer in plan.offers],
    }


def _outcome_json(outcome: DryRun) -> dict[str, Any]:
    fields = asdict(outcome)
    return {key: fields[key] for key in ("capacity", "memory", "needed", "notes", "refusal")}


def as_text(plan: Recommendation) -> str:
    stock = plan.stock
    heading = (
        f"{plan.query.model} ({stock.architecture}) on {stock.gpus} x {plan.card.name}, "
        f"{plan.card.gib:.1f} GiB"
    )
    weights, cache_types, backends = _assumed(plan).values()
    notes = (
        f"Assumed: {weights} weights, a KV cache in {' and '.join(cache_types) or 'no layer'}, "
        f"and attention by {', '.join(backends) or 'no backend'}."
    )
    if stock.needed:
        notes += f" vLLM's default does not fit, so stock has {' '.join(stock.needed)}."
    features = []
    for (_, *row), same in groupby(plan.assessments, lambda found: _verdict(found, stock)):
        first, *others = (found.title for found in same)
        start = f"{first.split()[0] if others else first:15}{row[0]:9}"
        features.append(_wrapped(row[1], start, " " * len(start)))
    parts = [[heading, _wrapped(notes)], features, _capacities(plan), _memory(plan), _lines(plan)]
    return "\n\n".join(filter(None, map("\n".join, parts)))


def _verdict(found: Assessment, stock: DryRun) -> tuple[str, str, str]:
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
    return (
        found.title if found.feature == STOCK else found.feature,
        verdict,
        " ".join(filter(None, [*sentences, found.why])),
    )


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
    """A row for each line, under the stock to which it is compared."""
    lines = [("The line to paste", plan.chosen)] * bool(plan.chosen.outcome is not plan.stock)
    lines += [(f"Offered: {offer.title}", offer) for offer in plan.offers]
    rows = []
    for stock in {id(s): s for s in (plan.stock, *(line.stock for _, line in lines))}.values():
        rows.append(("Stock" + " with ReplaySSM" * stock.replays, stock, stock))
        rows += [(f"  {name}", line.outcome, stock) for name, line in lines if line.stock is stock]
    if not (sized := next((row[1].capacity for row in rows if row[1].capacity), None)):
        return
    limits = sorted({row[1].capacity.max_num_seqs for row in rows if row[1].capacity})
    at_once = f"{limits[0]:,}" + f" to {limits[-1]:,}" * (len(limits) > 1)
    yield _ROW.format("WHAT FITS", "TOKENS", "x STOCK", "REQUESTS", "x STOCK")
    for title, ours, stock in rows:
        yield _ROW.format(title, *_cells(ours.capacity, stock.capacity, title[0] == " ")).rstrip()
    yield _wrapped(
        f"Tokens are counted as in vLLM's log, in requests of {sized.max_model_len:,} tokens. "
        f"Requests have {sized.context:,} tokens each, and {at_once} may run at once"
        f"{'' if plan.stock.replicas == 1 else ', in each data-parallel engine'}."
    )


def _cells(ours: Capacity | None, stock: Capacity | None, is_line: bool) -> Iterator[str]:
    for unit in ("tokens", "requests"):
        count, base = getattr(ours, unit, 0), getattr(stock, unit, 0)
        yield f"{count:,}" if ours else "none"
        yield f"{count / base:.2f}" if base and ours and is_line else ""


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
    lines = [(f"# Offered: {offer.title}", offer) for offer in plan.offers]
    if not plan.chosen.refusal:
        title = "# The line to paste" if plan.chosen.all_added else "# Nothing to add to your line"
        lines.append((title, plan.chosen))
    for index, (title, line) in enumerate(lines):
        yield "\n" * bool(index) + title
        for words in (_calibrate(plan, line), _compare(plan, line), _serve(plan, line)):
            if words:
                yield _for_shell(words)


def _wrapped(text: str, first: str = "", others: str = "") -> str:
    return textwrap.fill(
        text, _WIDTH, initial_indent=first, subsequent_indent=others,
        break_long_words=False, break_on_hyphens=False,
    )  # fmt: skip


def _gib(size: int) -> str:
    return f"{size / 2**30:.1f}"
