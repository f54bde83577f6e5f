"""The mistakes in naming a model of which vLLM's own messages hide the cause."""

import json
from pathlib import Path

from vllm_overlay.cli.plan.results import PlanError


def check_name(model: str) -> None:
    path, config = Path(model), Path(model, "config.json")
    is_local = model.startswith((".", "/", "~")) or (model.count("/") > 1 and ":" not in model)
    if (is_local and not path.exists()) or path.name == config.name:
        raise PlanError(f"{model} is not a folder. Give one with a config.json, or a hub name.")
    if config.is_file():
        try:
            settings = json.loads(config.read_text(encoding="utf-8"))
        except (OSError, ValueError) as error:
            raise PlanError(f"{config} must be JSON, saved as plain UTF-8: {error}.") from None
        if not isinstance(settings, dict):
            raise PlanError(f"{config} must hold a JSON object, with the model's settings.")
