import os
import sys
from multiprocessing.connection import Connection

from vllm_overlay.cli.plan.dry_run import card
from vllm_overlay.cli.plan.results import DryRun, PlanError, Query, Recommendation
from vllm_overlay.cli.secrets import Secrets
from vllm_overlay.cli.status import UsageError

sys.setdlopenflags(os.RTLD_LAZY)  # The driver's functions are linked to, and never called.
# This optional library would call them. Without it vLLM takes Marlin, for the same weights.
sys.modules["humming"] = None  # type: ignore[assignment]


def answer(query: Query, secrets: Secrets) -> Recommendation | PlanError:
    """Answers one query. The engine's messages may repeat any flag, so they are redacted."""
    from vllm_overlay.cli.flags.parsed import Flags
    from vllm_overlay.cli.flags.parser import serve_parser
    from vllm_overlay.cli.plan.advice import Adviser
    from vllm_overlay.cli.plan.dry_run import engine, meta
    from vllm_overlay.cli.plan.search import Search

    def attempt(flags: Flags) -> DryRun:
        try:
            outcome = engine.attempt(query.model, flags, context=query.context)
        except PlanError as error:
            raise PlanError(secrets.redact(str(error))) from None
        outcome.refusal = outcome.refusal and secrets.redact(outcome.refusal)
        outcome.notes = [*map(secrets.redact, outcome.notes)]
        return outcome

    try:
        serve_parser()  # Its plugins may add models.
        meta.register_models()
        return Adviser(query, card(), Search(attempt)).recommend()
    except UsageError as error:
        return PlanError(secrets.redact(f"vllm serve would say: {error}"), is_usage=True)
    except ValueError as error:
        return PlanError(secrets.redact(str(error)))


pipe = Connection(int(sys.argv[1]))
pipe.send([answer(*each) for each in zip(*pipe.recv(), strict=True)])
os._exit(0)  # Taking vLLM apart would cost seconds.
