"""Each server of the serving benchmarks would start. On a GPU, finding that out takes minutes."""

import pytest

import serving
from harness import MODELS
from harness.engine import DEFAULT_ARGUMENTS
from harness.server import as_flags
from vllm_overlay.cli.plan import cards
from vllm_overlay.cli.plan.process import make_plans
from vllm_overlay.cli.plan.results import Query, Recommendation

pytestmark = pytest.mark.slow

CONTESTS = serving.COMPARISONS
# A plan has no weights, and does not see the harness.
_LEFT_OUT = ("load_format", "worker_extension_cls")


@pytest.mark.parametrize("part", CONTESTS)
def test_each_server_starts_and_takes_its_loads(part):
    contest, queries = CONTESTS[part], []
    for arguments in contest.servers.values():
        every = DEFAULT_ARGUMENTS | serving.DEFAULTS | arguments
        flags = as_flags({name: every[name] for name in every if name not in _LEFT_OUT})
        queries.append(Query(str(MODELS / contest.model), flags, offers=False))
    for name, plan in zip(contest.servers, make_plans(queries, cards.find("H100")), strict=True):
        assert isinstance(plan, Recommendation), f"{name}: {plan}"
        outcome = plan.stock if plan.chosen.added else plan.chosen.outcome
        assert outcome.capacity and not outcome.needed, f"{name}: {outcome.refusal}"
        assert max(load.max_tokens for load in contest.loads) <= outcome.capacity.max_model_len
