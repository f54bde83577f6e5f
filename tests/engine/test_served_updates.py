"""Weight updates of real servers on two GPUs: by NCCL, on MoE engines, and with a failing rank.

Each server starts on the new checkpoint, so that its first answers are those of a fresh load. It
then gets the old one, whose K scale of 1 goes into its graphs, and must find its way back.
"""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import pytest

from harness import ranks
from harness.decoding import random_prompts
from harness.engine import TIMEOUT_S, child_environment
from support import weight_updates as updates
from support.checkpoints import write_checkpoint
from support.served_updates import UpdatedServer, outcome

pytestmark = pytest.mark.gpu

EXAMPLE = Path(__file__).parents[2] / "examples" / "update_weights.py"
PROMPTS, TOKENS = random_prompts([2] * 4), 4
MOE = {"first_k_dense_replace": 1, "n_group": 1, "topk_group": 1, "topk_method": "greedy"}
CAPTURE = "capturing CUDA graphs again"


def decode(server, engine=0):
    """One at a time, so that the batches, and with them the rounding, are always the same."""
    return [server.ask(prompt, TOKENS, engine) for prompt in PROMPTS]


def reload_in_a_pause(server, checkpoint):
    server.post("/pause", {})
    server.reload(checkpoint)
    server.post("/resume", {})


def by_nccl(server, old, new, trainer_device):
    found = {"fresh": decode(server)}
    command = [sys.executable, "-P", EXAMPLE, server.url, new, "--device", str(trainer_device)]
    server.reload(old)
    found["old"], before = decode(server), server.logged(CAPTURE)
    subprocess.run(command, env=child_environment(), timeout=TIMEOUT_S, check=True)
    found["captures"] = server.logged(CAPTURE) - before
    return found | {"updated": decode(server)}


def on_moe_engines(server, old, new):
    def both():
        return [decode(server, engine) for engine in (0, 1)]

    def paused():
        reload_in_a_pause(server, new)

    def idle():
        server.rpc("load_layerwise", checkpoint=str(new))
        found["first wave"] = server.ask(PROMPTS[0], TOKENS, engine=1)

    def busy():
        server.rpc("sync_weights_at_each_dp_sync")
        found["across"] = server.ask_across(PROMPTS[0], 200, server.reload, new)

    found = {"fresh": both()}
    for update in (paused, idle, busy):
        reload_in_a_pause(server, old)
        stale, before = decode(server), server.logged(CAPTURE)
        update()
        captures, answers = server.logged(CAPTURE) - before, both()
        print(f"{update.__name__}: {captures} captures; as fresh: {answers == found['fresh']}")
        found[update.__name__] = captures, stale, answers
    return found


def with_a_failing_rank(server, old, new):
    found = {"fresh": decode(server)}
    server.reload(old)

    def spoil():
        server.rpc("write_scale_on", rank=1, name="_k_scale", value="nan")

    found["running"] = outcome(server.ask_across, PROMPTS[0], 2000, spoil)
    found["call"] = outcome(server.rpc, "refresh_host_scales")
    found["request"] = outcome(decode, server)
    found["incomplete"] = server.rpc("has_incomplete_weight_update")
    server.reload(new)
    found["recovered"] = decode(server)
    found["incomplete after"] = server.rpc("has_incomplete_weight_update")
    return found | {"refreshes": server.samples("vllm:scale_refreshes_total")}


@pytest.fixture(scope="module")
def runs(tmp_path_factory, request):
    """The servers work side by side, and a test waits for the one in its name."""
    server_device, trainer_device = ranks.device_ids(2)
    folder = tmp_path_factory.mktemp("checkpoints")
    dense, moe = (
        [
            write_checkpoint(folder / f"{name}-old", "mla", 1, **shape),
            write_checkpoint(folder / f"{name}-new", "mla", 0.05, seed=1, **shape),
        ]
        for name, shape in (("dense", {}), ("moe", MOE))
    )
    with ThreadPoolExecutor() as pool, ExitStack() as servers:

        def run(scenario, checkpoints, options, *arguments):
            server = UpdatedServer(checkpoints[1], **updates.MLA_WITH_GRAPHS | options)
            return pool.submit(scenario, servers.enter_context(server), *checkpoints, *arguments)

        nccl = {"weight_transfer_config": {"backend": "nccl"}, "device_ids": [server_device]}
        experts = ranks.arguments(data=2) | {"enable_expert_parallel": True, "api_server_count": 1}
        # With its worker in its own process, an RPC can change how often the engines sync.
        experts |= {"distributed_executor_backend": "uni", "dp_sync_interval": 4}
        plans = {
            "moe": (on_moe_engines, moe, experts),
            "failed": (with_a_failing_rank, dense, ranks.arguments(tensor=2)),
            "nccl": (by_nccl, dense, nccl, trainer_device),
        }
        chosen = " ".join(item.name for item in request.session.items if item.path == request.path)
        yield {name: run(*plan) for name, plan in plans.items() if name in chosen}


def test_one_failed_rank_gives_503_until_a_good_update(runs):
    found = runs["failed"].result()
    for name, status in (("running", 503), ("call", 500), ("request", 503)):
        assert found[name][0] == status and "_k_scale holds nan" in found[name][1], name
    assert (found["incomplete"], found["incomplete after"]) == (["True"] * 2, ["False"] * 2)
    assert found["recovered"] == found["fresh"]
    counts = {sample.labels["outcome"]: sample.value for sample in found["refreshes"]}
    assert counts == {"changed": 2, "failed": 1}


@pytest.mark.parametrize("state", ["paused", "idle", "busy"])
def test_moe_engines_capture_together_and_decode_like_a_fresh_load(runs, state):
    found = runs["moe"].result()
    captures, stale, answers = found[state]
    assert answers == found["fresh"] and stale != found["fresh"][0]
    # An RPC may reach busy engines on either side of a sync.
    assert captures in ((2, 4) if state == "busy" else (2,))


def test_no_request_is_lost_as_moe_engines_meet(runs):
    found = runs["moe"].result()
    assert found["first wave"][0][0] == found["fresh"][1][0][0][0]
    assert (len(found["first wave"][0]), len(found["across"][0])) == (TOKENS, 200)


def test_the_example_updates_a_server_by_nccl(runs):
    found = runs["nccl"].result()
    assert found["updated"] == found["fresh"] != found["old"]
    assert found["captures"] == 1
