"""Engines as under torchrun, on the CPU: one program on each of two ranks, as TRL runs them."""

import math
import socket
from contextlib import ExitStack

import pytest
import torch

from harness.decoding import generate
from harness.engine import Engine, EngineError
from support import weight_updates as updates

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(torch.cuda.is_available(), reason="runs vLLM's CPU worker"),
]


@pytest.fixture(scope="module", params=["tensor_parallel_size", "data_parallel_size"])
def engines(request, checkpoints):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    variables = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "WORLD_SIZE": "2"}
    variables |= updates.LOCAL | {"LOCAL_RANK": "0", "VLLM_CPU_SIM_MULTI_NUMA": "1"}
    arguments = updates.ON_CPU | {request.param: 2}
    arguments["distributed_executor_backend"] = "external_launcher"
    with ExitStack() as stack:
        engines = [
            stack.enter_context(
                Engine(checkpoints["per_head"], environment=variables | {"RANK": rank}, **arguments)
            )
            for rank in "01"
        ]
        on_both(engines, updates.rpc, "listen")
        yield engines


def on_both(engines, function, *arguments, **keywords):
    for engine in engines:
        engine.submit(function, *arguments, **keywords)
    return [engine.result() for engine in engines]


def test_an_rpc_to_one_rank_leaves_no_rank_waiting(engines):
    engines[0].call(updates.rpc, "k_scales")
    answers = on_both(engines, generate, [[2, 3]], 1)
    assert answers[0] == answers[1]
    assert on_both(engines, updates.rpc, "take_heard") == [[[]], [[]]]


def test_a_write_on_one_rank_is_applied_on_both(engines):
    def reset_and_generate(llm):
        llm.reset_prefix_cache()
        generate(llm, [[2, 3]], 1)
        return updates.behind_the_engine(llm, "take_heard")

    engines[1].call(updates.behind_the_engine, "nudge_weight", layer=0)
    assert on_both(engines, reset_and_generate) == [[[0]], [[0]]]


def test_a_failure_on_one_rank_is_raised_on_both(engines):
    engines[1].call(updates.behind_the_engine, "write_scale", name="_k_scale", value=math.nan)
    for engine in engines:
        engine.submit(updates.rpc, "refresh_host_scales")
    for engine in engines:
        with pytest.raises(EngineError, match="_k_scale holds nan"):
            engine.result()
    on_both(engines, updates.set_scale, "_k_scale", 0.5)
    assert [len(answer.tokens) for [answer] in on_both(engines, generate, [[2, 3]], 1)] == [1, 1]
