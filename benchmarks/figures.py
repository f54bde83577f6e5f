"""Runs every benchmark, then rewrites the charts and the figures in the README and the docs.

Without a GPU, the GPU's figures come from the data files as they are.
"""

import argparse
import re
import subprocess
import sys
from pathlib import Path

import compare_example
import dotcache_turns
import dotcache_windows
import headlines
import many_rows
import plan
import quality_tables
import self_check
import serving_tables
import tables
import varied_lengths
from harness.results import NotMeasuredError

ROOT = Path(__file__).parents[1]
_ON_GPU = ("recoverssm", "fish_kvcache", "dotcache", "scale_refresh")
_WITHOUT_CHARTS = (
    "serving",
    "dotcache_turns",
    "many_rows",
    "varied_lengths",
    "fish_mla",
    "compare_example",
    "self_check",
)
_ANYWHERE = (
    "tooling",
    "dotcache_quality",
    "dotcache_recall",
    "dotcache_windows",
    "plan",
)
_MODULES = (
    headlines, tables, serving_tables, dotcache_turns, quality_tables, plan, self_check,
    compare_example, dotcache_windows, many_rows, varied_lengths,
)  # fmt: skip
_BLOCKS = {block.__name__: block for module in _MODULES for block in module.BLOCKS}
_PLACE = re.compile(r"(<!-- figures: (\w+) -->\n).*?(<!-- end -->)", re.S)


def pages() -> dict[Path, str]:
    """Each page as the data files would have it."""

    def fill(place: re.Match[str]) -> str:
        if place[2] not in _BLOCKS:
            raise SystemExit(f"No figures are named {place[2]}. Use one of {', '.join(_BLOCKS)}.")
        try:
            text = _BLOCKS[place[2]]()
        except NotMeasuredError as error:
            text = str(error)
        return f"{place[1]}\n{text}\n\n{place[3]}"

    paths = [ROOT / "README.md", *ROOT.glob("docs/*.md")]
    return {path: _PLACE.sub(fill, path.read_text(encoding="utf-8")) for path in paths}


def _commands(measure: bool) -> list[list[str]]:
    import torch

    gpu_parts = [] if measure and torch.cuda.is_available() else ["chart"]
    if measure and gpu_parts:
        print("No GPU here: its figures are not measured again.", flush=True)
    commands = [[name, *gpu_parts] for name in _ON_GPU]
    if not gpu_parts:
        commands += [[name] for name in _WITHOUT_CHARTS]
    if measure:
        return [*commands, *([name] for name in _ANYWHERE)]
    return [*commands, ["dotcache_quality", "--chart"]]


def main() -> int:
    parser = argparse.ArgumentParser(prog="scripts/figures", description=__doc__)
    parser.add_argument("--from-data", action="store_true", help="measure nothing")
    failed = []
    for name, *arguments in _commands(measure=not parser.parse_args().from_data):
        if subprocess.call([sys.executable, ROOT / f"benchmarks/{name}.py", *arguments]):
            failed.append(name)  # What the others measure is still worth having.
    headlines.draw()
    for path, text in pages().items():
        path.write_text(text, encoding="utf-8")
    if failed:
        print(f"These failed, and some of their figures are old: {', '.join(failed)}")
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(main())
