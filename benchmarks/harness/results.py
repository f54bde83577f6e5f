"""One data file a benchmark, keyed by GPU."""

import argparse
import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

RESULTS = Path(__file__).parents[1] / "results"


def load(path: Path) -> dict[str, Any]:
    return json.loads(path.read_text()) if path.exists() else {}


def save(path: Path, section: str, data: Any) -> None:
    """Replace one section of this GPU's results. Each section names the versions it ran on."""
    import torch
    import triton
    import vllm

    versions = {module.__name__: str(module.__version__) for module in (vllm, torch, triton)}
    results = load(path)
    card = results.setdefault(torch.cuda.get_device_name(), {})
    card[section] = {"versions": versions, "data": data}
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(results, indent=1) + "\n")


def main(
    name: str,
    description: str | None,
    sections: Mapping[str, Callable[[], Any]],
    draw: Callable[[str, dict[str, Any], Path], None],
) -> None:
    """A benchmark's command line: measure the named sections, then draw one chart a GPU."""
    parts = [*sections, "chart"]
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
            continue
        complete = {
            card: data for card, data in load(path).items() if data.keys() >= sections.keys()
        }
        if not complete:
            parser.error(
                f"{path} has no GPU with all of {', '.join(sections)}. Measure them first."
            )
        for card, data in complete.items():
            slug = card.lower().removeprefix("nvidia ").replace(" ", "-")
            draw(card, data, args.out / f"{name}-{slug}.png")
