"""Warm updates of the real engine on a GPU, against a fresh load of the same checkpoint."""

import functools
import importlib.util
import math
from contextlib import ExitStack
from itertools import product

import pytest

from harness.decoding import counter, distance, generate, random_prompts
from harness.engine import Engine, EngineError
from support import weight_updates as updates
from support.checkpoints import write_checkpoint

pytestmark = pytest.mark.gpu

# With longer prompts, one bad cache entry would hide among good ones.
PROMPTS, TOKENS = random_prompts([2] * 16), 4
UPDATES = 12
MLA = updates.MLA_WITH_GRAPHS | {"weight_transfer_config": {"backend": "ipc"}}
MODES = {"eager": MLA | {"enforce_eager": True, "compilation_config": {}}, "graphs": MLA}
# The trainers' paths are named after the worker's methods.
PATHS = ["raw", "paused", "reload", "load_layerwise", "load_tensors", "load_and_process"]
STOCK_IS_RIGHT = {("eager", p) for p in ("reload", "ipc", "load_layerwise", "load_and_process")}


class Scenarios(ExitStack):
    """Engines work through their scenarios side by side; a test waits for the one that it needs."""

    def __init__(self):
        super().__init__()
        self._engines, self._outcomes, self._set_ups = {}, {}, set()

    def start(self, model, arguments, **changes):
        engine = self.enter_context(Engine(model, **arguments | changes))
        if changes.get("enable_sleep_mode"):
            self.set_up(engine, updates.rpc, "ignore_other_processes")
        return engine

    def add(self, name, engine, function, *arguments):
        engine.submit(function, *arguments)
        self._engines[name] = engine

    def set_up(self, engine, function, *arguments):
        """An error here fails all of the engine's later scenarios."""
        self._set_ups.add(name := object())
        self.add(name, engine, function, *arguments)

    def __getitem__(self, name):
        engine = self._engines[name]
        queued = [key for key, other in self._engines.items() if other is engine]
        for key in queued[: queued.index(name) + 1]:
            if key not in self._outcomes:
                try:
                    self._outcomes[key] = engine.result()
                except EngineError as error:
                    self._outcomes[key] = error
            if key in {name, *self._set_ups} and isinstance(self._outcomes[key], EngineError):
                raise self._outcomes[key]
        return self._outcomes[name]


def decode(llm):
    return generate(llm, PROMPTS, TOKENS)


def captures(llm):
    return updates.rpc(llm, "captures")[0]


def keep_runtime_tensors(llm, old, new):
    updates.reload(llm, new, stock=True)
    updates.rpc(llm, "keep_tensors")
    updates.reload(llm, old, stock=True)


def update(llm, path, stock, old, new, shared=None):
    updates.reload(llm, old)
    decode(llm)
    if path == "raw":
        updates.behind_the_engine(llm, "write_kept_tensors")
        if not stock:
            updates.rpc(llm, "refresh_host_scales")
    elif path == "paused":
        llm.sleep(level=0)
        updates.behind_the_engine(llm, "write_kept_tensors")
        llm.wake_up(["scheduling"])
    elif path == "reload":
        updates.reload(llm, new, stock)
    elif path == "ipc":
        updates.update_by_ipc(llm, shared, stock)
    else:
        (updates.behind_the_engine if stock else updates.rpc)(llm, path, checkpoint=new)
    return decode(llm)


def update_in_many_calls(llm, old, new, under_traffic):
    """A call for each tensor, and a thousand that change the scales. Returns the new captures."""
    updates.reload(llm, old)
    before = captures(llm)

    def send(llm):
        for call in range(40 if under_traffic else 1000):
            updates.rpc(llm, "write_scale", name="_k_scale", value=1 + call / 1000)
            if under_traffic:
                llm.llm_engine.step()
        for name in updates.read_tensors(new):
            updates.rpc(llm, "load_tensors", checkpoint=new, names=[name])
        if not under_traffic:
            updates.rpc(llm, "write_kept_tensors")

    if under_traffic:
        updates.decode_across(llm, PROMPTS, 100, send)
    else:
        send(llm)
    answers = decode(llm)
    return captures(llm) - before, answers


def reload_same_scales(llm, checkpoint):
    before = captures(llm)
    updates.reload(llm, checkpoint)
    updates.rpc(llm, "refresh_host_scales")
    return captures(llm) - before, decode(llm)


def update_in_sleep(llm, new):
    """The usual start of reinforcement learning: dummy weights, graphs, sleep, the first update."""
    updates.rpc(llm, "update_config", overrides={"load_config": {"load_format": "auto"}})
    counts = [captures(llm)]
    llm.sleep(level=2)
    try:
        updates.rpc(llm, "refresh_host_scales")
        refusal = ""
    except RuntimeError as error:
        refusal = str(error)
    llm.wake_up(tags=["weights"])
    updates.reload(llm, new)
    counts.append(captures(llm))
    llm.wake_up(tags=["kv_cache"])
    counts.append(captures(llm))
    return refusal, counts, decode(llm)


def update_in_a_sleep_of_the_workers(llm, old, new, method):
    """verl sends `sleep` and `wake_up` as RPCs, so the engine takes itself for awake."""
    updates.reload(llm, old)
    counts = [captures(llm)]
    updates.rpc(llm, "sleep", level=2)
    updates.rpc(llm, "wake_up", tags=["weights"])
    if method == "reload":
        updates.reload(llm, new)
    else:
        updates.rpc(llm, method, checkpoint=new)
    counts.append(captures(llm))
    updates.rpc(llm, "wake_up", tags=["kv_cache"])
    answers = decode(llm)
    return [*counts, captures(llm)], answers


def write_while_asleep(llm, old, new):
    keep_runtime_tensors(llm, old, new)
    updates.reload(llm, old)
    llm.sleep(level=1)
    llm.wake_up(tags=["weights"])
    updates.behind_the_engine(llm, "write_kept_tensors")
    llm.wake_up(tags=["kv_cache"])
    return decode(llm)


def restore_a_process_checkpoint(llm, old, new):
    """What checkpoint_prepare(release_weights=True) and its restore do, around other weights."""
    from vllm.v1.engine import checkpoint_resources

    updates.reload(llm, old)
    core, before = llm.llm_engine.engine_core.engine_core, captures(llm)
    llm.sleep(level=0)
    checkpoint_resources.prepare(core, release_weights=True)
    llm.llm_engine.vllm_config.model_config.model = str(new)  # The files have changed meanwhile.
    checkpoint_resources.restore(core, True, None)
    llm.wake_up(["scheduling"])
    return captures(llm) - before, decode(llm)


def wake_before_the_update(llm, new):
    """The discarded weights are no update, so the same scales need no capture after them."""
    updates.rpc(llm, "listen")
    before = captures(llm)
    llm.sleep(level=2)
    llm.wake_up()
    incomplete = updates.rpc(llm, "has_incomplete_weight_update")
    updates.reload(llm, new)
    return incomplete, updates.rpc(llm, "take_heard"), captures(llm) - before, decode(llm)


def sleep_and_wake(llm):
    before, count = decode(llm), captures(llm)
    llm.sleep(level=1)
    llm.wake_up()
    return before, decode(llm), captures(llm) - count


def fail_then_update(llm, old, new):
    updates.reload(llm, old)
    errors = []
    for step in (lambda: updates.set_scale(llm, "_k_scale", math.inf), lambda: decode(llm)):
        try:
            step()
        except RuntimeError as error:
            errors.append(str(error))
    updates.reload(llm, new)
    return errors, decode(llm)


def update_while_decoding(llm, old, new):
    """Returns each request's last token, and the likeliest tokens there after a fresh prefill."""
    updates.reload(llm, old)
    answers, _ = updates.decode_across(llm, PROMPTS, 6, updates.reload, new)
    contexts = [prompt + tokens[:-1] for prompt, tokens in zip(PROMPTS, answers, strict=True)]
    return [tokens[-1] for tokens in answers], generate(llm, contexts, 1)


def many_updates(llm, sleep=False):
    memory, before = [], captures(llm)
    for step in range(UPDATES):
        updates.set_scale(llm, "_k_scale", 0.06 + step / 1000)
        if sleep and step % 4 == 0:
            llm.sleep(level=1)
            llm.wake_up()
        decode(llm)
        memory += updates.rpc(llm, "memory")
    return memory, captures(llm) - before


def acceptance_around_update(llm):
    def acceptance():
        names = [f"vllm:spec_decode_num_{kind}_tokens" for kind in ("accepted", "draft")]
        before = [counter(llm, name) for name in names]
        generate(llm, PROMPTS, 8)
        accepted, drafted = (counter(llm, n) - b for n, b in zip(names, before, strict=True))
        return accepted / drafted

    first = acceptance()
    updates.set_scale(llm, "_k_scale", 0.05)
    return first, acceptance()


def update_compiled_model(llm, old, new):
    from vllm.compilation.counter import compilation_counter

    assert llm.llm_engine.vllm_config.compilation_config.mode.name == "VLLM_COMPILE"
    fresh, before = decode(llm), compilation_counter.num_graphs_seen
    updated = update(llm, "load_layerwise", False, old, new)
    return fresh, updated, (before, compilation_counter.num_graphs_seen)


def refresh_both_ways(llm):
    from modelexpress.accelerators import CudaAcceleratorBackend
    from modelexpress.engines.vllm.host_quantization import refresh_host_quantization_state

    answers = decode(llm)
    updates.rpc(llm, "write_scale", name="_k_scale", value=0.25)
    config = llm.llm_engine.vllm_config
    llm.apply_model(
        lambda model: refresh_host_quantization_state(model, config, CudaAcceleratorBackend())
    )
    return answers, updates.rpc(llm, "k_scales"), updates.rpc(llm, "refresh_host_scales")


@pytest.fixture(scope="module")
def old_and_new(tmp_path_factory):
    folder = tmp_path_factory.mktemp("checkpoints")
    return [
        write_checkpoint(folder / "old", "mla", 1),
        write_checkpoint(folder / "new", "mla", 0.05, seed=1),
    ]


@pytest.fixture(scope="module")
def scenarios(old_and_new):
    (old, new), trainer_tensors = old_and_new, []
    with Scenarios() as plan:
        updated = {mode: plan.start(old, arguments) for mode, arguments in MODES.items()}
        fresh = {mode: plan.start(new, arguments) for mode, arguments in MODES.items()}
        sleeper = plan.start(old, MLA, load_format="dummy", enable_sleep_mode=True)
        offloading = plan.start(old, MLA, enable_sleep_mode=True, sleep_mode_offload_cudagraph=True)
        plan.add("offloaded graphs", offloading, many_updates, True)

        plan.add("asleep", sleeper, update_in_sleep, new)
        plan.add("woken", sleeper, sleep_and_wake)
        for method in ("load_layerwise", "reload"):
            name = ("workers asleep", method)
            plan.add(name, sleeper, update_in_a_sleep_of_the_workers, old, new, method)
        plan.add("written asleep", sleeper, write_while_asleep, old, new)
        plan.add("restored", sleeper, restore_a_process_checkpoint, old, new)
        plan.add("woken early", sleeper, wake_before_the_update, new)

        for mode in MODES:
            plan.add(("fresh", mode), fresh[mode], decode)
            plan.set_up(updated[mode], keep_runtime_tensors, old, new)
        graphs = fresh["graphs"]
        plan.add("same scales", graphs, reload_same_scales, new)
        plan.add("failure", graphs, fail_then_update, old, new)
        plan.add("running", graphs, update_while_decoding, old, new)
        plan.set_up(graphs, keep_runtime_tensors, old, new)
        for traffic in (False, True):
            plan.add(("many calls", traffic), graphs, update_in_many_calls, old, new, traffic)
        plan.add("memory", graphs, many_updates)
        for path, mode, stock in product(PATHS, MODES, [True, False]):
            if (path, stock) != ("paused", True):
                plan.add((mode, path, stock), updated[mode], update, path, stock, old, new)

        @functools.cache
        def send_by_ipc():
            for mode, stock in product(MODES, [True, False]):
                shared, tensors = updates.share_by_ipc(new)
                trainer_tensors.append(tensors)
                plan.add(
                    (mode, "ipc", stock), updated[mode], update, "ipc", stock, old, new, shared
                )

        plan.send_by_ipc = send_by_ipc
        yield plan


@pytest.fixture(scope="module")
def other_models(old_and_new):
    old, new = old_and_new
    draft = {"method": "draft_model", "model": str(old), "num_speculative_tokens": 2}
    draft |= {"attention_backend": "TRITON_MLA"}
    hybrid = updates.ENGINE_ARGUMENTS | {"load_format": "seeded", "max_num_seqs": 16}
    with Scenarios() as plan:
        drafting = plan.start(old, MLA, speculative_config=draft, disable_log_stats=False)
        plan.add("drafter", drafting, acceptance_around_update)
        plan.add("hybrid", plan.start("qwen3_5", hybrid, enable_sleep_mode=True), sleep_and_wake)
        compiled = plan.start(new, MLA, environment={"VLLM_USE_BREAKABLE_CUDAGRAPH": "0"})
        plan.add("compiled", compiled, update_compiled_model, old, new)
        if importlib.util.find_spec("modelexpress"):
            express = plan.start(new, MODES["eager"], load_format="modelexpress")
            plan.add("modelexpress", express, refresh_both_ways)
        yield plan


@pytest.fixture(params=[*PATHS, "ipc"])
def path(request, scenarios):
    if request.param == "ipc":
        scenarios.send_by_ipc()  # Only now, so that a host without CUDA IPC runs the rest.
    return request.param


def first_decodes_right(expected, actual):
    return sum(a.tokens[:2] == b.tokens[:2] for a, b in zip(expected, actual, strict=True))


def assert_same(expected, actual):
    assert [answer.tokens for answer in actual] == [answer.tokens for answer in expected]
    assert distance(expected, actual).largest == 0


@pytest.mark.parametrize("mode", MODES)
def test_an_update_decodes_like_a_fresh_load(scenarios, mode, path):
    assert_same(scenarios["fresh", mode], scenarios[mode, path, False])


@pytest.mark.parametrize("mode", MODES)
def test_what_goes_wrong_without_the_hooks(scenarios, mode, path):
    fresh, stock = scenarios["fresh", mode], scenarios[mode, path.replace("paused", "raw"), True]
    right = first_decodes_right(fresh, stock)
    print(f"{mode}, {path}: {right} of {len(fresh)} first decoded tokens are right")
    if (mode, path) in STOCK_IS_RIGHT:
        assert_same(fresh, stock)
    elif path == "load_tensors":  # Stock keeps its old scales on the device too, which only rounds.
        assert distance(fresh, stock).largest > 0
    else:
        assert right <= len(fresh) // 4


def test_unchanged_scales_keep_their_graphs(scenarios):
    new_captures, answers = scenarios["same scales"]
    assert new_captures == 0
    assert_same(scenarios["fresh", "graphs"], answers)


def test_the_capture_waits_for_the_kv_cache(scenarios):
    """Also vLLM issue 25800: gibberish after level-2 sleep and a reload, with an FP8 cache."""
    refusal, (start, updated, woken), answers = scenarios["asleep"]
    assert "weights are asleep" in refusal
    assert (updated, woken) == (start, start + 1)
    assert_same(scenarios["fresh", "graphs"], answers)


@pytest.mark.parametrize("method", ["load_layerwise", "reload"])
def test_the_capture_waits_for_workers_that_sleep_by_rpc(scenarios, method):
    (start, updated, woken), answers = scenarios["workers asleep", method]
    assert (updated, woken) == (start, start + 1)
    assert_same(scenarios["fresh", "graphs"], answers)


def test_a_write_in_sleep_is_caught_at_the_wake_up(scenarios):
    assert_same(scenarios["fresh", "graphs"], scenarios["written asleep"])


def test_discarded_weights_are_no_update(scenarios):
    *outcome, answers = scenarios["woken early"]
    assert outcome == [[False], [[]], 0]
    assert_same(scenarios["fresh", "graphs"], answers)


@pytest.mark.parametrize("under_traffic", [False, True])
def test_an_update_of_many_calls_captures_once(scenarios, under_traffic):
    new_captures, answers = scenarios["many calls", under_traffic]
    assert new_captures == 1
    assert_same(scenarios["fresh", "graphs"], answers)


@pytest.mark.parametrize(("plan", "name"), [("scenarios", "woken"), ("other_models", "hybrid")])
def test_waking_changes_no_scale(request, plan, name):
    """vLLM pull request 45617 (a wake reset scales to 1) and issue 49237 (it raised on hybrids)."""
    before, after, new_captures = request.getfixturevalue(plan)[name]
    assert new_captures == 0
    assert_same(before, after)


def test_a_failed_refresh_refuses_until_a_good_update(scenarios):
    (failure, refusal), answers = scenarios["failure"]
    assert "mla_attn._k_scale holds inf" in failure
    assert "refuses requests" in refusal
    assert_same(scenarios["fresh", "graphs"], answers)


def test_running_requests_never_read_their_old_cache(scenarios):
    last_tokens, prefills = scenarios["running"]
    for token, prefill in zip(last_tokens, prefills, strict=True):
        assert token in prefill.logprobs[0]  # Not the first always: a prefill skips FP8.


def test_a_compiled_model_is_captured_again_and_not_compiled_again(other_models):
    fresh, updated, (before, after) = other_models["compiled"]
    assert_same(fresh, updated)
    assert after == before


def test_the_drafter_is_captured_again(other_models):
    """The draft is the target's twin, so nearly all that it drafts rightly is accepted."""
    before, after = other_models["drafter"]
    print(f"acceptance: {before:.2f} before, {after:.2f} after")
    assert min(before, after) > 0.6


@pytest.mark.parametrize("name", ["memory", "offloaded graphs"])
def test_updates_do_not_grow_memory(scenarios, name):
    memory, new_captures = scenarios[name]
    print("allocated and reserved bytes:", memory)
    assert new_captures == UPDATES
    for series in zip(*memory, strict=True):
        assert max(series[1:]) <= series[0]


def test_modelexpress_loads_and_both_refreshes_agree(scenarios, other_models):
    pytest.importorskip("modelexpress")
    answers, their_scales, our_changes = other_models["modelexpress"]
    assert_same(scenarios["fresh", "eager"], answers)
    assert (their_scales, our_changes) == ([[0.25, 0.25]], [[]])


def test_a_restored_process_checkpoint_follows_the_weights_that_it_reloads(scenarios):
    assert scenarios["restored"] == (1, scenarios["fresh", "graphs"])
