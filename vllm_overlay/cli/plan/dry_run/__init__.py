"""vLLM's start-up without a GPU or weights. Only the process of `plan.process` may import this."""

import os
import pickle
from pathlib import Path

from vllm_overlay.cli.plan.results import Card


def folder() -> Path:
    return Path(os.environ["GRAFT_PLAN_FOLDER"])


def card() -> Card:
    return pickle.loads((folder() / "card").read_bytes())


def platform_plugin() -> str:
    return f"{__name__}.platform.DescribedCard"
