"""The cards that `plan` knows by name, and this machine's."""

import os
import re
import subprocess
from dataclasses import replace

from vllm_overlay.cli.plan.results import Card, PlanError

CARDS = {
    "A10G": Card("NVIDIA A10G", (8, 6), 22.0),
    "A100-40GB": Card("NVIDIA A100-SXM4-40GB", (8, 0), 39.49),
    "A100-80GB": Card("NVIDIA A100-SXM4-80GB", (8, 0), 79.25),
    "L4": Card("NVIDIA L4", (8, 9), 22.03),
    "L40S": Card("NVIDIA L40S", (8, 9), 44.39),
    "RTX-4090": Card("NVIDIA GeForce RTX 4090", (8, 9), 23.52),
    "H20": Card("NVIDIA H20", (9, 0), 95.08),
    "H100": Card("NVIDIA H100 80GB HBM3", (9, 0), 79.18),
    "H100-NVL": Card("NVIDIA H100 NVL", (9, 0), 93.09),
    "H200": Card("NVIDIA H200", (9, 0), 139.8),
    "GH200": Card("NVIDIA GH200", (9, 0), 94.5),
    "B200": Card("NVIDIA B200", (10, 0), 178.35),
    "GB200": Card("NVIDIA GB200", (10, 0), 184.0),
    "B300": Card("NVIDIA B300", (10, 3), 267.7),
    "GB300": Card("NVIDIA GB300", (10, 3), 276.5),
    "RTX-5090": Card("NVIDIA GeForce RTX 5090", (12, 0), 31.36),
    "RTX-PRO-6000": Card("NVIDIA RTX PRO 6000 Blackwell", (12, 0), 94.97),
}
DEFAULT = "H100"


def find(name: str | None) -> Card:
    """The card `H100`, `H100:40` for one with 40 GiB, or `sm_90:40` for any of that kind."""
    if name is None:
        return _local() or CARDS[DEFAULT]
    model, sized, size = name.partition(":")
    by_letters = {
        _letters(spelling): card for key, card in CARDS.items() for spelling in (key, card.name)
    }
    by_letters["A100"] = CARDS["A100-80GB"]
    if sized and (arch := re.fullmatch(r"SM(8|9|1\d)(\d)", _letters(model))):
        by_letters[arch[0]] = Card(f"sm_{arch[1]}{arch[2]}", (int(arch[1]), int(arch[2])), 0)
    if (card := by_letters.get(_letters(model))) is None:
        raise PlanError(
            f"no card is named {model!r}. Choose from {', '.join(CARDS)}. For any other, give "
            "its compute capability and its GiB, as in sm_89:32."
        )
    if not sized:
        return card
    try:
        gib = float(size)
    except ValueError:
        gib = 0
    if not 1 <= gib <= 4096:
        raise PlanError(
            f"{name!r} needs a size of 1 to 4096 GiB after its colon, as in {model}:40."
        )
    return replace(card, gib=gib)


def _letters(name: str) -> str:
    return "".join(filter(str.isalnum, name.upper()))


def _local() -> Card | None:
    """The first visible GPU. nvidia-smi starts no CUDA context."""
    first = os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0].strip()
    if not first:
        return None
    query = "--query-gpu=name,compute_cap,memory.total,memory.reserved"
    try:
        row = subprocess.run(
            ["nvidia-smi", query, "--format=csv,noheader,nounits", f"--id={first}"],
            capture_output=True, text=True, timeout=20,
        )  # fmt: skip
    except (OSError, subprocess.TimeoutExpired):
        return None
    if row.returncode:
        return None
    try:
        name, capability, total, reserved = row.stdout.strip().rsplit(", ", 3)
        major, minor = map(int, capability.split("."))
        return Card(name, (major, minor), round((int(total) - int(reserved)) / 1024, 2))
    except ValueError:
        raise PlanError(
            f"nvidia-smi does not give this GPU's size: {row.stdout.strip()!r}. Name a --card."
        ) from None
