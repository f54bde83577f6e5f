"""What `vllm-graft plan` says of the most used model families, and of one example. No GPU.

python benchmarks/plan.py
"""

import shlex
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

from harness.real_configs import FAMILIES
from harness.results import RESULTS, load, write
from tables import table
from vllm_overlay.cli.plan import cards, report
from vllm_overlay.cli.plan.process import make_plans
from vllm_overlay.cli.plan.results import Assessment, PlanError, Query, Recommendation

DATA = RESULTS / "plan.json"
CARD, LONGEST = "H200", 32768
EXAMPLE = "Qwen3.5 9B", "Qwen/Qwen3.5-9B", ["--kv-cache-dtype", "fp8"]
# The feature's title, and what its gain in capacity is counted in.
COLUMNS = {"RecoverSSM": "requests", "Fish kvcache": None, "DotCache k4v4": "tokens"}


def _cell(found: Assessment, unit: str | None) -> dict[str, Any]:
    if not (found.takes and found.outcome and found.stock):
        return {"refusal": found.why}
    layers = [layer for layer in found.outcome.layers if not layer.drafts]
    cell: dict[str, Any] = {
        "takes": sum(layer in found.takes for layer in layers),
        "of": sum(layer.kind == found.takes[0].kind for layer in layers),
    }
    if unit:
        ours, stock = (getattr(each.capacity, unit) for each in (found.outcome, found.stock))
        cell[unit] = round(ours / stock, 2)
    return cell


def _row(plan: Recommendation) -> dict[str, Any]:
    found = {finding.title: finding for finding in plan.assessments}
    return {"gpus": plan.stock.gpus} | {name: _cell(found[name], u) for name, u in COLUMNS.items()}


def measure() -> dict[str, Any]:
    from transformers import AutoConfig

    with tempfile.TemporaryDirectory() as parent:
        requests = {}
        for index, (name, family) in enumerate(FAMILIES.items()):
            folder = family.save(Path(parent, str(index)))
            own = AutoConfig.from_pretrained(folder).get_text_config().max_position_embeddings
            flags = ["-tp", str(family.gpus), "--max-model-len", str(min(own, LONGEST))]
            requests[name] = Query(str(folder), flags)
        example = replace(requests[EXAMPLE[0]], flags=EXAMPLE[2])
        answers = make_plans([*requests.values(), example], cards.find(CARD))
    plans = []
    for answer in answers:
        if isinstance(answer, PlanError):
            raise SystemExit(str(answer))
        plans.append(answer)
    shown = replace(plans.pop(), query=replace(example, model=EXAMPLE[1]))
    families = dict(zip(FAMILIES, map(_row, plans), strict=True))
    return {"families": families, "example": report.as_text(shown).splitlines()}


def plan_families() -> str:
    """A feature that changes no capacity needs no column: the page names what it does not take."""
    rows, reasons = [], dict[str, list[str]]()
    for name, row in load(DATA)["families"].items():
        rows.append([name + f", {row['gpus']} GPUs" * (row["gpus"] > 1)])
        for title, unit in COLUMNS.items():
            if why := (cell := row[title]).get("refusal"):
                reasons.setdefault(f"{title}: {why}", []).append(name)
                rows[-1] += [""] * bool(unit)
            elif unit:
                some = f", {cell['takes']} of {cell['of']} layers" * (cell["takes"] < cell["of"])
                rows[-1].append(f"{cell[unit]:.2f}x{some}")
    most = max(reasons, key=lambda why: len(reasons[why]))
    refusals = [
        f"- {why} ({'the others' if why == most else ', '.join(names)})"
        for why, names in sorted(reasons.items(), key=lambda item: (item[0] == most, item[0]))
    ]
    titles = (f"{title}, {unit}" for title, unit in COLUMNS.items() if unit)
    return "\n".join([table(["Family", *titles], rows), "", *refusals])


def plan_example() -> str:
    command = shlex.join(["vllm-graft", "plan", EXAMPLE[1], "--card", CARD, *EXAMPLE[2]])
    lines = load(DATA)["example"]
    notes = next(index for index, line in enumerate(lines) if line.startswith("Tokens are counted"))
    *_, last = (index for index, line in enumerate(lines) if line.startswith("# "))
    shown = [*lines[:notes], "...", *lines[last:]]
    return "\n".join(["```console", f"$ {command}", *shown, "```"])


BLOCKS = (plan_families, plan_example)

if __name__ == "__main__":
    write(DATA, measure())
