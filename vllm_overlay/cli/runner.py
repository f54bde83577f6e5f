"""Runs the checks, and prints a row for each as it ends."""

import importlib
import importlib.util
import sys
import traceback
from collections.abc import Mapping, Sequence

import torch

from vllm_overlay.common import gpu
from vllm_overlay.common.trials.trial import Check, Trial

_HEADING = ("FEATURE", "CHECK", "ERROR", "LIMIT", "OURS us", "STOCK us", "SPEED-UP", "RESULT")
_ROW = "{:14} {:36} {:>8} {:>8} {:>8} {:>8} {:>8}  {}"


def checks_of(features: Sequence[str]) -> dict[str, list[Check]]:
    """A feature that a user has added may have none."""
    modules = {feature: f"vllm_overlay.{feature}.checks" for feature in features}
    return {
        feature: importlib.import_module(name).CHECKS if importlib.util.find_spec(name) else []
        for feature, name in modules.items()
    }


def run(checks: Mapping[str, Sequence[Check]], device: torch.device) -> bool:
    """Whether some check ran and none failed. Speed never fails one: the GPU may be shared."""
    print(_ROW.format(*_HEADING))
    outcomes = []
    for feature, group in checks.items():
        if not group:
            _print_row(feature, "-", [], "skipped: it has no checks")
        for check in group:
            if gpu.capability() < check.least_capability:
                _print_row(feature, check.name, [], "skipped: not for this GPU")
                continue
            cells, fault = _attempt(check, device)
            _print_row(feature, check.name, cells, f"FAILED: {fault}" if fault else "ok")
            outcomes.append(not fault)
    passed = bool(outcomes) and all(outcomes)
    advice = "" if passed else " Do not serve from this node with this build."
    print(f"{sum(outcomes)} of {len(outcomes)} checks passed.{advice}")
    return passed


def _attempt(check: Check, device: torch.device) -> tuple[list[str], str | None]:
    """The row's figures, and what is wrong."""
    try:
        torch.manual_seed(0)
        trial = check.prepare(device)
        worst = max(trial.compare(), key=lambda gap: gap.error / gap.limit)
        cells = [f"{worst.error:.1e}", f"{worst.limit:.1e}"]
        if worst.error > worst.limit:
            return cells, f"wrong {worst.what}"
        return cells + (_speeds(trial) if device.type == "cuda" else []), None
    except Exception as error:  # Such as a kernel that does not compile. The others still run.
        traceback.print_exc()
        return [], _summary(error)


def _speeds(trial: Trial) -> list[str]:
    if (ours := trial.ours_us()) is None:
        return []
    try:
        stock = trial.stock_us()
    except Exception as error:  # Upstream does not build every kernel for every GPU.
        print(f"vllm-graft: stock's kernel did not run: {_summary(error)}", file=sys.stderr)
        stock = None
    return [f"{ours:.1f}", *([f"{stock:.1f}", f"{stock / ours:.2f}x"] if stock else [])]


def _print_row(feature: str, name: str, cells: Sequence[str], result: str) -> None:
    blanks = "-" * (len(_HEADING) - 3 - len(cells))
    print(_ROW.format(feature, name, *cells, *blanks, result), flush=True)


def _summary(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".splitlines()[0]
