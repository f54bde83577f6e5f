"""Warm updates of the real engine on the CPU: all but the CUDA graphs."""

import math

import pytest
import torch

from harness.decoding import generate, random_prompts
from harness.engine import Engine, EngineError
from support import weight_updates as updates
from support.weight_updates import LOCAL, ON_CPU

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="runs vLLM's CPU worker")

PROMPT = random_prompts([17])  # One full block, for the prefix cache.


def shut_down(llm):
    llm.llm_engine.engine_core.shutdown()


@pytest.fixture(scope="module")
def single(checkpoints):
    arguments = ON_CPU | {"distributed_executor_backend": "uni"}
    arguments["weight_transfer_config"] = {"backend": "inproc"}
    with Engine(checkpoints["per_head"], environment=LOCAL, **arguments) as engine:
        engine.call(updates.rpc, "listen")
        yield engine


@pytest.fixture(scope="module", params=[pytest.param(2, marks=pytest.mark.slow)])
def pipeline(request, checkpoints):
    """An engine with a core process, and a process for each rank."""
    apart = LOCAL | {"VLLM_ENABLE_V1_MULTIPROCESSING": "1"}
    arguments = ON_CPU | {"pipeline_parallel_size": request.param}
    with Engine(checkpoints["per_head"], environment=apart, **arguments) as engine:
        engine.call(updates.rpc, "listen")
        yield engine
        engine.call(shut_down)


def restored(engine, checkpoints):
    engine.call(updates.reload, checkpoints["per_head"])
    heard(engine)
    return engine


@pytest.fixture
def engine(single, checkpoints):
    return restored(single, checkpoints)


@pytest.fixture
def ranks(pipeline, checkpoints):
    return restored(pipeline, checkpoints)


def heard(engine):
    return engine.call(updates.rpc, "take_heard")


def k_scales(engine):
    return pytest.approx(engine.call(updates.rpc, "k_scales")[0])


def one_token(engine):
    return engine.call(generate, [[2, 3]], 1)[0]


def core(llm):
    return llm.llm_engine.engine_core.engine_core


def cached_tokens(engine):
    return engine.call(generate, PROMPT, 1)[0].cached_tokens


def is_ready(llm):
    return not any(llm.collective_rpc("has_incomplete_weight_update"))


def is_refused(llm):
    [request] = llm.generate({"prompt_token_ids": [2, 3]}, use_tqdm=False)
    return (request.outputs[0].finish_reason, list(request.outputs[0].token_ids)) == ("error", [])


def test_the_cache_stays_until_something_changes(engine, checkpoints):
    cached_tokens(engine)
    engine.call(updates.reload, checkpoints["per_head"])
    assert engine.call(updates.rpc, "refresh_host_scales") == [[]]
    assert cached_tokens(engine) == 16

    # The smaller head: no host copy changes.
    assert engine.call(updates.set_scale, "_v_scale", 0.01, layer=0, head=0) == [[]]
    assert cached_tokens(engine) == 0


def test_a_reload_that_changes_scales_empties_the_cache(engine):
    cached_tokens(engine)
    name = "model.layers.0.self_attn.attn.k_scale"
    engine.call(updates.rpc, "reload_parameter", name=name, value=0.5)
    assert engine.call(updates.rpc, "k_scales")[0][0] == 0.5
    assert cached_tokens(engine) == 0


def test_the_engine_notices_a_refresh_made_by_hand(engine):
    cached_tokens(engine)
    engine.call(updates.rpc, "write_scale", name="_k_scale", value=0.5)
    engine.call(updates.rpc, "refresh_model_directly")
    assert cached_tokens(engine) == 0


@pytest.mark.parametrize("method", ["load_layerwise", "load_and_process", "load_tensors"])
def test_a_trainers_own_rpc_needs_no_further_call(engine, checkpoints, method):
    engine.call(updates.reload, checkpoints["retrained"])
    expected = one_token(engine)
    restored(engine, checkpoints)
    cached_tokens(engine)
    engine.call(updates.rpc, method, checkpoint=checkpoints["retrained"])
    assert one_token(engine) == expected
    assert (k_scales(engine), heard(engine)) == ([0.2, 0.3], [[0]])
    assert cached_tokens(engine) == 0


def test_an_update_by_the_inproc_engine(engine, checkpoints):
    def send(llm, new):
        updates.rpc(llm, "init_weight_transfer_engine", init_info={})
        updates.rpc(llm, "start_weight_update")
        weights = iter(updates.read_tensors(new).items())
        updates.rpc(llm, "update_weights", update_info={"weights": weights})
        updates.rpc(llm, "finish_weight_update")

    cached_tokens(engine)
    engine.call(send, checkpoints["retrained"])
    assert (k_scales(engine), heard(engine), cached_tokens(engine)) == ([0.2, 0.3], [[0]], 0)


@pytest.mark.slow
def test_a_reload_that_also_reloads_the_draft(checkpoints):
    def draft_scales(worker):
        layers = worker.get_draft_model().modules()
        return [layer._k_scale_float for layer in layers if hasattr(layer, "_k_scale_float")]

    def spoil_the_draft(worker):
        worker.get_draft_model().model.layers[0].self_attn.attn._k_scale.fill_(0.5)

    old = checkpoints["per_head"]
    draft = {"method": "draft_model", "model": str(old), "num_speculative_tokens": 1}
    arguments = ON_CPU | {"distributed_executor_backend": "uni", "speculative_config": draft}
    with Engine(old, environment=LOCAL, **arguments) as engine:
        engine.call(lambda llm: llm.collective_rpc(spoil_the_draft))
        cached_tokens(engine)
        engine.call(updates.reload, old)  # Only the draft's scales change.
        (scales,) = engine.call(lambda llm: llm.collective_rpc(draft_scales))
        assert (pytest.approx(scales), cached_tokens(engine)) == ([0.04, 0.06], 0)


def test_the_rpc_applies_scales_that_were_only_loaded(engine, checkpoints):
    engine.call(updates.rpc, "load_tensors", checkpoint=checkpoints["retrained"])
    [changes] = engine.call(updates.rpc, "refresh_host_scales")
    news = [change["new"] for change in changes if change["name"] == "_k_scale_float"]
    assert news == pytest.approx([0.2, 0.3])


@pytest.mark.parametrize("sign", ["pause", "cache reset"])
def test_a_write_with_no_rpc_is_caught(engine, sign):
    def write(llm):
        if sign == "pause":
            llm.sleep(level=0)
        updates.behind_the_engine(llm, "write_scale", name="_k_scale", value=0.5)
        llm.wake_up(["scheduling"]) if sign == "pause" else llm.reset_prefix_cache()
        generate(llm, [[2, 3]], 1)
        return updates.behind_the_engine(llm, "k_scales")

    assert engine.call(write) == [[0.5, 0.5]]


@pytest.mark.parametrize("layerwise", [False, True])
def test_an_update_of_many_calls_is_applied_once(engine, checkpoints, layerwise):
    def update(llm, new):
        names = list(updates.read_tensors(new))
        updates.rpc(llm, "write_scale", name="_k_scale", value=math.nan)  # Half written.
        for name in names:
            ends = {"begin": name == names[0], "end": name == names[-1]} if layerwise else {}
            method = "load_layerwise" if layerwise else "load_tensors"
            updates.rpc(llm, method, checkpoint=new, names=[name], **ends)
            assert is_ready(llm)
        updates.rpc(llm, "write_scale", name="_k_scale", value=0.5)

    engine.call(update, checkpoints["retrained"])
    assert heard(engine) == [[]]
    one_token(engine)
    assert (k_scales(engine), heard(engine)) == ([0.5, 0.5], [[0]])


def test_no_request_runs_in_the_middle_of_a_layerwise_update(engine, checkpoints):
    new = checkpoints["retrained"]
    engine.call(updates.rpc, "load_layerwise", checkpoint=new, end=False)
    with pytest.raises(EngineError, match="update is unfinished"):
        one_token(engine)
    assert not engine.call(is_ready)
    engine.call(updates.rpc, "load_layerwise", checkpoint=new, names=[], begin=False)
    assert engine.call(is_ready)
    assert k_scales(engine) == [0.2, 0.3]


def test_a_servers_requests_wait_for_the_end_of_a_layerwise_update(engine, checkpoints):
    def update(llm, new):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(core(llm)._weight_watch, "_has_own_loop", True)  # As a server's has.
            updates.rpc(llm, "load_layerwise", checkpoint=new, end=False)
            assert [llm.llm_engine.step() for _ in range(3)] == [[]] * 3
            updates.rpc(llm, "load_layerwise", checkpoint=new, names=[], begin=False)

    ended = engine.call(updates.decode_across, [[2, 3]], 2, update, checkpoints["retrained"])[1]
    assert ended == ["length"]


def test_listeners_hear_of_any_change_and_of_nothing_else(engine, checkpoints):
    def change_nothing(llm):
        updates.reload(llm, checkpoints["per_head"])
        llm.sleep(level=0)
        llm.wake_up(["scheduling"])
        llm.apply_model(lambda model: None)

    cached_tokens(engine)
    engine.call(change_nothing)
    assert (cached_tokens(engine), heard(engine)) == (16, [[]])
    engine.call(updates.rpc, "nudge_weight", layer=1)
    assert (cached_tokens(engine), heard(engine)) == (0, [[0]])


def test_listeners_wait_for_the_resume(engine, checkpoints):
    engine.call(lambda llm: llm.sleep(level=0))
    engine.call(updates.reload, checkpoints["retrained"])
    engine.call(updates.rpc, "refresh_host_scales")
    assert heard(engine) == [[]]
    engine.call(lambda llm: llm.wake_up(["scheduling"]))
    assert heard(engine) == [[0]]


def test_discarded_parameters_are_no_update(engine, checkpoints):
    """The CPU's worker cannot sleep, so this calls the hooks and loses the parameters by hand."""

    def lose_parameters(worker):
        from vllm_overlay.common import weights

        weights.before_sleep(worker, 2)
        with pytest.raises(weights.WeightsError, match="weights are asleep"):
            worker.refresh_host_scales()
        for tensor in worker.get_model().parameters():
            tensor.data.zero_()
        weights.after_wake_up(worker, None)

    engine.call(lambda llm: llm.collective_rpc(lose_parameters))
    engine.call(lambda llm: core(llm).resume_scheduler())
    assert (engine.call(is_ready), heard(engine)) == (True, [[]])

    new = checkpoints["retrained"]
    names = [name for name in updates.read_tensors(new) if not name.endswith("_scale")]
    engine.call(updates.rpc, "load_tensors", checkpoint=new, names=names)
    one_token(engine)
    assert (k_scales(engine), heard(engine)) == ([0.04, 0.06], [[0]])


def test_a_block_that_a_transfer_holds_does_not_stop_an_update(engine):
    def hold_a_block(llm):
        pool = core(llm).scheduler.kv_cache_manager.block_pool
        llm.held = pool, pool.get_new_blocks(1)

    cached_tokens(engine)
    engine.call(hold_a_block)
    engine.call(updates.rpc, "nudge_weight", layer=1)
    assert (cached_tokens(engine), engine.call(is_ready), heard(engine)) == (0, True, [[0]])
    engine.call(lambda llm: llm.held[0].free_blocks(llm.held[1]))


def test_an_idle_streaming_session_goes_on_with_the_new_weights(engine, checkpoints):
    def two_turns(llm, new):
        first = updates.stream(llm, [2, 3, 4], tokens=2)
        updates.reload(llm, new)
        second = updates.stream(llm, [5], tokens=1)
        llm.llm_engine.engine_core.abort_requests([updates.SESSION])
        return second, generate(llm, [[2, 3, 4, first.tokens[0], 5]], 1)[0]

    streamed, fresh = engine.call(two_turns, checkpoints["retrained"])
    assert (streamed.tokens, streamed.logprobs) == (fresh.tokens, fresh.logprobs)


@pytest.mark.parametrize(("scales_change", "preemptions"), [(False, 0), (True, 1)])
def test_a_pause_that_keeps_the_cache_keeps_what_can_be_read(engine, scales_change, preemptions):
    def update(llm):
        core(llm).pause_scheduler("keep", clear_cache=False)
        updates.rpc(llm, "nudge_weight", layer=0)
        updates.set_scale(llm, "_v_scale" if scales_change else "_q_scale", 0.5)
        core(llm).resume_scheduler()
        llm.preemptions = [r.num_preemptions for r in core(llm).scheduler.requests.values()]

    assert engine.call(updates.decode_across, [[2, 3]], 3, update)[1] == ["length"]
    assert engine.call(lambda llm: llm.preemptions) == [preemptions]


def test_with_no_listener_the_step_is_upstreams(engine):
    def is_unguarded(llm):
        from vllm_overlay.common import weights

        attributes = vars(core(llm).model_executor.driver_worker.worker)
        listeners, step = attributes.pop("_weight_listeners"), core(llm).step
        try:
            return weights.guard_steps(core(llm), step) is step
        finally:
            attributes["_weight_listeners"] = listeners

    assert engine.call(is_unguarded)


def test_a_failure_ends_the_running_requests_of_an_engine_in_this_process(engine):
    def spoil(llm):
        updates.rpc(llm, "write_scale", name="_k_scale", value=0.0)

    assert engine.call(updates.decode_across, [[2, 3]], 40, spoil)[1] == ["error"]


def test_a_failed_refresh_stops_service_until_a_good_update(engine):
    with pytest.raises(EngineError, match=r"layers\.1\.self_attn\.attn\._k_scale holds nan"):
        engine.call(updates.set_scale, "_k_scale", math.nan, layer=1)
    engine.call(lambda llm: core(llm).resume_scheduler())
    assert not engine.call(is_ready)
    with pytest.raises(EngineError, match="refuses requests until"):
        cached_tokens(engine)

    [changes] = engine.call(updates.set_scale, "_k_scale", 0.5, layer=1)
    assert [(change["name"], change["new"]) for change in changes] == [("_k_scale_float", 0.5)]
    assert engine.call(is_ready)
    assert cached_tokens(engine) == 0


def test_only_a_reload_that_broke_something_stops_service(engine):
    with pytest.raises(EngineError, match="no attribute"):
        engine.call(updates.rpc, "reload_parameter", name="model.missing", value=1.0)
    assert engine.call(is_ready)

    engine.call(updates.rpc, "write_scale", name="_k_scale", value=0.5)
    with pytest.raises(EngineError, match="no attribute"):
        engine.call(updates.rpc, "reload_parameter", name="model.missing", value=1.0)
    with pytest.raises(EngineError, match="stopped halfway"):
        cached_tokens(engine)


def test_specialized_decode_refuses_a_changed_scale(engine):
    def set_monokernel(llm, value):
        llm.llm_engine.vllm_config.kernel_config.monokernel = value

    engine.call(set_monokernel, True)
    try:
        with pytest.raises(EngineError, match="--monokernel"):
            engine.call(updates.set_scale, "_k_scale", 0.5)
    finally:
        engine.call(set_monokernel, False)


def test_a_worker_updated_behind_the_engine_refuses_to_run(engine):
    def forward_after_update(llm):
        from vllm.v1.core.sched.output import SchedulerOutput

        executor = core(llm).model_executor
        executor.collective_rpc("write_scale", args=("_k_scale", 0.5))
        executor.collective_rpc("refresh_host_scales")
        step = SchedulerOutput.make_empty()
        step.total_num_scheduled_tokens = 1
        executor.execute_model(step)

    with pytest.raises(EngineError, match="through the engine's collective_rpc"):
        engine.call(forward_after_update)


def test_a_running_request_is_computed_again(engine):
    """Its KV, written under 0.02, would read 25 times too large."""
    prompt = [PROMPT[0][:3]]
    [tokens], _ = engine.call(updates.decode_across, prompt, 4, updates.set_scale, "_k_scale", 0.5)
    [answer] = engine.call(generate, [prompt[0] + tokens[:2]], 2)
    assert tokens[2:] == answer.tokens


def test_a_change_on_one_rank_empties_the_cache(ranks):
    cached_tokens(ranks)
    changes = ranks.call(updates.set_scale, "_k_scale", 0.5, layer=1)
    assert [len(rank) for rank in changes] == [0, 1]
    assert cached_tokens(ranks) == 0


def test_a_failure_on_one_rank_ends_requests_and_stops_all(ranks):
    def fail(llm):
        with pytest.raises(Exception, match=r"layers\.1\.self_attn\.attn\._k_scale holds 0"):
            updates.set_scale(llm, "_k_scale", 0.0, layer=1)

    _, reasons = ranks.call(updates.decode_across, [[2, 3]], 40, fail)
    assert reasons == ["error"]
    assert ranks.call(updates.rpc, "has_incomplete_weight_update") == [True, True]

    assert ranks.call(is_refused)
    ranks.call(updates.set_scale, "_k_scale", 0.5, layer=1)
    assert ranks.call(is_ready)
    assert len(ranks.call(generate, [[2, 3]], 1)[0].tokens) == 1


def test_all_ranks_hear_of_one_ranks_weights_under_a_running_request(ranks):
    def nudge(llm):
        updates.rpc(llm, "nudge_weight", layer=1)

    [tokens], reasons = ranks.call(updates.decode_across, [[2, 3]], 8, nudge)
    assert (len(tokens), reasons, heard(ranks)) == (8, ["length"], [[0], [0]])


def test_a_listener_on_one_rank_can_refuse_the_weights(ranks, checkpoints):
    ranks.call(updates.rpc, "object_to_weights", objection="The file does not fit.", rank=1)
    with pytest.raises(EngineError, match="The file does not fit"):
        ranks.call(updates.reload, checkpoints["retrained"])
    assert not ranks.call(is_ready)
    assert ranks.call(is_refused)
    ranks.call(updates.rpc, "object_to_weights", objection=None)
    assert ranks.call(is_ready)
    assert len(one_token(ranks).tokens) == 1


def test_a_reload_that_raises_on_every_rank_stops_service(ranks):
    """Last in this file: vLLM's executor reads the ranks' replies out of step from here on."""
    ranks.call(updates.rpc, "write_scale", name="_k_scale", value=0.5)
    with pytest.raises(EngineError, match="has no attribute"):
        ranks.call(updates.rpc, "reload_parameter", name="model.missing", value=1.0)
    assert ranks.call(is_refused)
