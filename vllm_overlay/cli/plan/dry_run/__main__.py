import json
import os
import sys
from functools import partial
from multiprocessing.connection import Connection

from vllm_overlay.cli.main import MANIFEST
from vllm_overlay.cli.plan.advice import Adviser
from vllm_overlay.cli.plan.dry_run import card
from vllm_overlay.cli.plan.results import Outcome, Plan, PlanError, Request
from vllm_overlay.cli.secrets import Secrets


def main() -> None:
    requests, secrets = (pipe := Connection(int(sys.argv[1]))).recv()
    sys.setdlopenflags(os.RTLD_LAZY)  # The driver's functions are linked to, and never called.
    # This optional library would call them. Without it vLLM takes Marlin, for the same weights.
    sys.modules["humming"] = None  # type: ignore[assignment]
    from vllm_overlay.cli.plan.dry_run import engine

    def attempt(request: Request, hidden: Secrets, flags: list[str]) -> Outcome:
        """The engine's messages may repeat any flag."""
        try:
            outcome = engine.attempt(request.model, flags, context=request.context)
        except PlanError as error:
            raise PlanError(hidden.redact(str(error)), error.is_usage) from None
        outcome.refusal = outcome.refusal and hidden.redact(outcome.refusal)
        outcome.notes = [*map(hidden.redact, outcome.notes)]
        return outcome

    built = json.loads(MANIFEST.read_bytes())["features"]
    answers: list[Plan | PlanError] = []
    for request, hidden in zip(requests, secrets, strict=True):
        try:
            adviser = Adviser(request, engine.with_config_file, partial(attempt, request, hidden))
            answers.append(adviser.plan(card(), built))
        except PlanError as error:
            answers.append(error)
    pipe.send(answers)
    os._exit(0)  # Taking vLLM apart would cost seconds.


main()
