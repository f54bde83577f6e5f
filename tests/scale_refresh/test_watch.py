"""The watch under random orders of updates, pauses, sleeps, failures and requests."""

import pytest
import torch
from hypothesis import Phase, example, given, settings
from hypothesis import strategies as st

from harness.engine import Engine
from support import provenance
from support.weight_updates import LOCAL, ON_CPU

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="runs vLLM's CPU worker")


def event(name, *arguments):
    return st.tuples(st.just(name), *arguments)


REQUEST = event("request", st.integers(0, 3), st.booleans())
STEP = event("step", st.integers(1, 5))
EVENTS = st.one_of(
    *(REQUEST, REQUEST.map(tuple), STEP, STEP.map(tuple), event("next_turn")),
    *(event("update", st.integers(0, 2), st.sampled_from([1, 0.5])), event("refresh")),
    *(event("pause", st.booleans()), event("sleep"), event("resume"), event("spoil")),
)
ASK, DRAIN = ("request", 1, False), ("step", 14)
# The second request finds the first one's blocks only in the store, and is loading them.
LOADING = [ASK, DRAIN, ("pause", True), ("resume",), ASK, ("step", 1), ("update", 2, 0.5)]


def keeping(scale):
    """The request writes its second block after the update, and a longer prompt asks for it."""
    update = [("pause", False), ("update", 1, scale), ("resume",)]
    return [("update", 0, 1), ASK, ("step", 2), *update, DRAIN, ("request", 2, False), DRAIN]


@pytest.fixture(scope="module")
def engine(checkpoints):
    arguments = ON_CPU | {"distributed_executor_backend": "uni", "max_num_seqs": 64}
    arguments["kv_transfer_config"] = provenance.TRANSFER
    arguments["scheduler_cls"] = "vllm.v1.core.sched.async_scheduler.AsyncScheduler"
    with Engine(checkpoints["calibrated"], environment=LOCAL, **arguments) as engine:
        yield engine


@pytest.mark.parametrize("set_up", [[], [("keep_a_step_in_flight",)]], ids=["sync", "async"])
def test_no_request_reads_what_other_weights_wrote(engine, set_up):
    # The engine lives on from one example to the next, so a failure cannot be shrunk.
    @settings(
        max_examples=100, deadline=None, derandomize=True, phases=[Phase.explicit, Phase.generate]
    )
    @given(st.booleans(), st.lists(EVENTS, min_size=12, max_size=30))
    @example(False, LOADING)
    @example(False, keeping(scale=1))
    @example(False, keeping(scale=0.5))
    @example(True, keeping(scale=1))
    def run(measures, events):
        engine.call(provenance.play, [("measures", measures), *events])

    engine.call(provenance.play, set_up)
    run()
    seen = engine.call(provenance.play, [])
    assert all(seen[what] for what in ("a cached token", "a kept token", "a stale load", "FAILED"))
