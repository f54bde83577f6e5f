"""Two data-parallel engines in lockstep on the CPU. A listener stands for the capture of graphs."""

import pytest
import torch

from support import weight_updates as updates
from support.checkpoints import TINY_QWEN3, write_checkpoint
from support.served_updates import UpdatedServer, outcome

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(torch.cuda.is_available(), reason="runs vLLM's CPU worker"),
]
PROMPT = [2, 3]


@pytest.fixture(scope="module")
def started(tmp_path_factory):
    # vLLM runs engines in lockstep if the config names experts. This model has no layer of them.
    shape = TINY_QWEN3 | {"num_experts": 2}
    model = write_checkpoint(tmp_path_factory.mktemp("lockstep"), "qwen3", [0.02, 0.04], **shape)
    arguments = updates.ON_CPU | {"data_parallel_size": 2, "dp_sync_interval": 2}
    arguments |= {"api_server_count": 1, "distributed_executor_backend": "uni"}
    environment = updates.LOCAL | {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
    environment["VLLM_CPU_SIM_MULTI_NUMA"] = "1"  # Or each engine wants a NUMA node of its own.
    with UpdatedServer(model, environment=environment, **arguments) as server:
        server.rpc("listen")
        yield server, model


@pytest.fixture
def server(started):
    server, model = started
    server.post("/pause", {})
    server.reload(model)
    server.post("/resume", {})
    before = server.logged(updates.HEARD)
    server.heard = lambda: server.logged(updates.HEARD) - before
    return server


def test_paused_engines_rebuild_together_at_the_resume(server, checkpoints):
    server.post("/pause", {})
    server.reload(checkpoints["retrained"])
    assert server.heard() == 0
    server.post("/resume", {})
    assert server.heard() == 2
    assert server.ask(PROMPT, 2, engine=0) == server.ask(PROMPT, 2, engine=1)
    assert server.heard() == 2


def test_idle_engines_rebuild_together_as_the_next_wave_begins(server, checkpoints):
    server.reload(checkpoints["retrained"])
    first = server.ask(PROMPT, 3, engine=1)
    assert server.heard() == 2
    assert first[0] == server.ask(PROMPT, 3, engine=0)[0]


def test_a_failure_on_one_engine_stops_that_one_until_it_is_mended(server):
    server.rpc("write_scale_on", rank=1, name="_k_scale", value="nan")
    status, message = outcome(server.ask, PROMPT, 1, engine=1)
    assert status == 503 and "_k_scale holds nan" in message
    assert outcome(server.ask, PROMPT, 1, engine=0)[0] == 200
    server.rpc("write_scale_on", rank=1, name="_k_scale", value=0.5)
    assert outcome(server.ask, PROMPT, 1, engine=1)[0] == 200


def test_busy_engines_rebuild_together_in_the_middle_of_a_wave(server, checkpoints):
    server.rpc("sync_weights_at_each_dp_sync")
    tokens, _ = server.ask_across(PROMPT, 12, server.reload, checkpoints["retrained"])
    assert len(tokens) == 12
    # The RPC may reach the engines on either side of a sync.
    assert server.heard() in (2, 4)
