import json
import os
import pickle
import sys
from functools import partial

from vllm_overlay.cli.main import MANIFEST
from vllm_overlay.cli.plan.advice import Adviser
from vllm_overlay.cli.plan.dry_run import folder, task
from vllm_overlay.cli.plan.results import Plan, PlanError


def main() -> None:
    sys.setdlopenflags(os.RTLD_LAZY)  # The driver's functions are linked to, and never called.
    # This optional library would call them. Without it vLLM takes Marlin, for the same weights.
    sys.modules["humming"] = None  # type: ignore[assignment]
    from vllm_overlay.cli.plan.dry_run import engine

    (requests, card), built = task(), json.loads(MANIFEST.read_bytes())["features"]
    answers: list[Plan | PlanError] = []
    for request in requests:
        try:
            flags = engine.with_config_file(request.flags)
            attempt = partial(engine.attempt, request.model, context=request.context)
            answers.append(Adviser(request, flags, attempt).plan(card, built))
        except PlanError as error:
            answers.append(error)
    (folder() / "answer").write_bytes(pickle.dumps(answers))
    os._exit(0)  # Taking vLLM apart would cost seconds.


main()
