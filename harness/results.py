"""One data file a benchmark, keyed by GPU. The GPU measured last comes first."""

import argparse
import gc
import json
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

RESULTS = Path(__file__).resolve().parents[1] / "benchmarks" / "results"
STOCK = ("tuned", "full")  # The names of stock's servers in a serving benchmark.


class NotMeasuredError(LookupError):
    pass


def load(path: Path) -> dict[str, Any]:
    return json.loads(path.read_text()) if path.exists() else {}


def write(path: Path, data: dict[str, Any]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(data, indent=1) + "\n")


def newest(name: str, section: str) -> tuple[str, dict[str, Any]]:
    """The GPU measured last that has this section of a benchmark, and the section."""
    for card, sections in load(RESULTS / f"{name}.json").items():
        if section in sections:
            return card, sections[section]
    raise NotMeasuredError(f"`benchmarks/results/{name}.json` has no `{section}` figures yet.")


@dataclass(frozen=True)
class Served:
    """One of our servers under one load. Each gain is over stock's best server in that respect."""

    ours: dict[str, Any]
    stocks: list[dict[str, Any]]

    @property
    def stock(self) -> dict[str, Any]:
        return max(self.stocks, key=lambda row: row["tokens_per_s"])

    @property
    def gain(self) -> float:
        return self.ours["tokens_per_s"] / self.stock["tokens_per_s"]

    @property
    def gain_in_gpu_time(self) -> float:
        return min(map(gpu_us_a_token, self.stocks)) / gpu_us_a_token(self.ours)


def gpu_us_a_token(row: dict[str, Any]) -> float:
    """Unlike the rate, it does not count the time in which the GPU waits for the host."""
    return 1e6 * row["gpu_busy"] / row["tokens_per_s"]


def beside_best(rows: list[dict[str, Any]]) -> list[Served]:
    def stocks(load: str) -> list[dict[str, Any]]:
        return [row for row in rows if row["load"] == load and row["server"] in STOCK]

    return [Served(row, stocks(row["load"])) for row in rows if row["server"] not in STOCK]


def save(path: Path, section: str, data: Any) -> None:
    """Replace one section of this GPU's results. Each section names the versions it ran on."""
    import torch
    import triton
    import vllm

    versions = {module.__name__: str(module.__version__) for module in (vllm, torch, triton)}
    results = load(path)
    sections = results.pop(card := torch.cuda.get_device_name(), {})
    write(path, {card: sections | {section: {"versions": versions, "data": data}}, **results})


def main(
    name: str,
    description: str | None,
    sections: Mapping[str, Callable[[], Any]],
    draw: Callable[[str, dict[str, Any], Path], None] | None = None,
    drawn: Collection[str] = (),
) -> None:
    """A benchmark's command line: measure the named sections, then draw one chart a GPU.

    A chart needs the sections in `drawn`, by default all.
    """
    needed = set(drawn or sections)
    parts = [*sections, *["chart"] * bool(draw)]
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"default: {' '.join(parts)}")
    parser.add_argument("--out", type=Path, default=RESULTS, metavar="DIR")
    args = parser.parse_args()
    if unknown := set(args.parts) - set(parts):
        parser.error(f"no part is named {', '.join(unknown)}. Choose from {', '.join(parts)}.")
    path = args.out / f"{name}.json"
    for part in args.parts or parts:
        if part in sections:
            import torch

            if not torch.cuda.is_available():
                parser.error(f"{part} needs a CUDA GPU. Only chart runs without one.")
            save(path, part, sections[part]())
            gc.collect()
            torch.cuda.empty_cache()  # The next part's engines may need the whole card.
            continue
        assert draw
        complete = {card: data for card, data in load(path).items() if data.keys() >= needed}
        if not complete:
            parser.error(
                f"{path} has no GPU with all of {', '.join(sorted(needed))}. Measure them first."
            )
        for card, data in complete.items():
            slug = card.lower().removeprefix("nvidia ").replace(" ", "-")
            draw(card, data, args.out / f"{name}-{slug}.png")
