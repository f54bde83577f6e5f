"""DotCache in the real engine, with FULL graphs, against the dense cache."""

import re
import subprocess
import sys
from contextlib import ExitStack
from functools import partial

import pytest

from harness import MODELS
from harness.decoding import (
    VOCABULARY,
    Answer,
    counter,
    distance,
    generate,
    random_prompts,
    rescore,
)
from harness.engine import DEFAULT_ARGUMENTS, Engine, child_environment
from harness.server import Server, as_flags
from support.compilations import late_kernels, our_kernels
from support.drafters import drafter
from vllm_overlay.dotcache.calibration.file import Calibration
from vllm_overlay.dotcache.ops.format import DEFAULT_TAIL

pytestmark = pytest.mark.gpu

K4, K8 = {"kv_cache_dtype": "dotcache_k4v4"}, {"kv_cache_dtype": "dotcache_k8v4"}
COMMON = {
    "max_model_len": 10240,
    "max_num_seqs": 12,
    "max_num_batched_tokens": 1024,
    "kv_cache_memory_bytes": 2**29,
    "disable_log_stats": False,
    "compilation_config": {"cudagraph_mode": "FULL_DECODE_ONLY"},
}
MTP = {"method": "mtp", "num_speculative_tokens": 3}
MTP |= {"rejection_sample_method": "synthetic", "synthetic_acceptance_length": 2.5}
DFLASH = {"method": "dflash", "num_speculative_tokens": 15}
DSPARK = {"method": "dspark", "num_speculative_tokens": 7}
DRAFTS = {n: MTP | {"method": "draft_model", "num_speculative_tokens": n} for n in (7, 15)}
DEFAULT_GRAPHS = {"compilation_config": {}}
WARM = {"kernel_config": {"enable_jit_warmup": True}}
FA4 = {"attention_config": {"flash_attn_version": 4}}
FEW_WARM_UPS = {"environment": {"VLLM_CUDAGRAPH_WARMUP_ONCE_PER_REGIME": "1"}}
CASES = {
    "k4v4": ("qwen3", K4 | DEFAULT_GRAPHS | WARM | {"max_model_len": 24576}),
    "k8v4": ("qwen3", K8 | {"num_gpu_blocks_override": 170}),
    "fa4": ("qwen3", K4 | DEFAULT_GRAPHS | FA4),
    "no tail": ("qwen3", K4 | {"additional_config": {"dotcache": {"tail": 0}}}),
    "windows": ("gemma3", K4 | DEFAULT_GRAPHS | WARM),
    "windows, two head sizes": ("gemma4", K4 | DEFAULT_GRAPHS),
    "first layer exact": ("qwen3", K4 | DEFAULT_GRAPHS | {"kv_cache_dtype_skip_layers": ["0"]}),
    "32 query rows": ("qwen3", K4 | DEFAULT_GRAPHS | {"speculative_config": DRAFTS[7]}),
    "64 query rows": ("qwen3", K4 | {"speculative_config": DRAFTS[15]}),
    "hybrid, mtp": ("qwen3_5", K4 | DEFAULT_GRAPHS | FEW_WARM_UPS | {"speculative_config": MTP}),
    "hybrid, dflash": ("qwen3_5", K4 | {"speculative_config": MTP | DFLASH}),
    "hybrid, dspark": ("qwen3_5", K4 | {"speculative_config": MTP | DSPARK}),
}
# Mean logprob gap from the dense cache that the format explains on these weights.
FORMAT_GAP = 0.06
# Gemma's norms enlarge each layer's error. The reference's rounding alone gives 0.083 on its six.
GAPS = dict.fromkeys(CASES, FORMAT_GAP) | {"windows": 0.1, "windows, two head sizes": 0.1}
# Chunked, mixed with decodes, and one with more context than a prefill window holds.
PROMPTS = random_prompts([1, 5, 64, 257, 1500, 9500, *range(30, 900, 90)])


def needs(*names):
    """Only the engines of the selected tests start, side by side."""
    return lambda test: vars(test).update(needs=names) or test


@pytest.fixture(scope="module")
def engines(request, tmp_path_factory):
    folder, names = tmp_path_factory.mktemp("dotcache"), set()
    for item in (item for item in request.session.items if item.module is request.module):
        case = item.callspec.params["name"] if hasattr(item, "callspec") else None
        names |= {case, CASES[case][0]} if case else set(item.function.needs)
    with ExitStack() as stack:
        started = {"file": folder / "calibration.safetensors"}
        if "calibrate" in names:
            command = [sys.executable, "-P", "-m", "vllm_overlay.cli", "dotcache", "calibrate"]
            command += [MODELS / "qwen3", "--out", started["file"], *as_flags(DEFAULT_ARGUMENTS)]
            started["calibrate"] = subprocess.Popen(command, env=child_environment())
            stack.callback(started["calibrate"].kill)
        if "shadow" in names:
            shadow = {"additional_config": {"dotcache": {"shadow": True}}} | DEFAULT_GRAPHS
            started["shadow"] = stack.enter_context(Server("qwen3", **COMMON | K4 | shadow))
        for name in names - started.keys():
            model, arguments = CASES.get(name, (name, {"enforce_eager": True}))
            if speculation := arguments.get("speculative_config"):
                own_model = drafter(folder, speculation["method"], VOCABULARY)
                arguments = arguments | {"speculative_config": speculation | own_model}
            started[name] = stack.enter_context(Engine(model, **COMMON | arguments))
        yield started


def gap_to_dense(engines, name, prompts, answers):
    return distance(engines[CASES[name][0]].call(rescore, prompts, answers), answers)


def tokens_that_fit(llm):
    return llm.llm_engine.vllm_config.cache_config.kv_cache_size_tokens


def first_layer(llm):
    layers = llm.llm_engine.vllm_config.compilation_config.static_forward_context
    return layers["model.layers.0.self_attn.attn"]


def key_gain(llm):
    return first_layer(llm).impl.basis(None).key_gain.cpu()


def dequantizing(llm, prompts, tokens, blind=False):
    """Outside graphs, and with all context dequantized; or with none at all."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("vllm_overlay.dotcache.graph_policy._needs_eager", lambda *_: True)
        patch.setattr("vllm_overlay.dotcache.prefill.MAX_EXTEND_LEN", 0)
        if blind:
            patch.setattr("vllm_overlay.dotcache.prefill.cut_into_chunks", lambda *_: [])
        return generate(llm, prompts, tokens)


def forget(llm):
    assert llm.reset_prefix_cache()


def after_histories(engine, histories, prompts, function, *arguments, **options):
    engine.call(forget)
    engine.call(generate, histories, 1)
    return engine.call(function, prompts, *arguments, **options)


def with_graphs_seen(llm, prompts, tokens):
    """The answers, and for each step its graph's mode and whether that is a decode graph."""
    from vllm.v1.worker.gpu.cudagraph_utils import CudaGraphManager

    dispatch, seen = CudaGraphManager.dispatch, []

    def watched(*arguments, **options):
        graph = dispatch(*arguments, **options)
        seen.append((graph.cg_mode.name, graph.uniform_token_count is not None))
        return graph

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(CudaGraphManager, "dispatch", watched)
        return generate(llm, prompts, tokens), seen


@pytest.mark.parametrize("name", CASES)
def test_stays_near_the_dense_cache(engines, name):
    answers = engines[name].call(generate, PROMPTS, 40)
    gap = gap_to_dense(engines, name, PROMPTS, answers)
    print(f"{name}: {gap}")
    assert gap.mean < GAPS[name]
    assert gap.largest < 12 * FORMAT_GAP


@pytest.mark.parametrize("name", ["k4v4", "fa4", "windows"])
def test_turns_on_shared_histories_run_in_graphs(engines, name):
    engine = engines[name]
    system, *own = random_prompts([3200, 64, 192, 0, 832, 128, 320], seed=4)
    histories = [system + part for part in own] + random_prompts([2048], seed=5)
    turns = random_prompts([60, 3, 33, 200, 17, 1, 90], seed=6)
    prompts = [history + turn for history, turn in zip(histories, turns, strict=True)]
    after_the_histories = partial(after_histories, engine, histories, prompts)
    answers, graphs = after_the_histories(with_graphs_seen, 16)
    assert [answer.cached_tokens for answer in answers] == list(map(len, histories))
    assert set(graphs) == {("FULL", False), ("FULL", True)}
    gap = gap_to_dense(engines, name, prompts, answers)
    dequantized = distance(after_the_histories(dequantizing, 16), answers)
    blind = gap_to_dense(engines, name, prompts, after_the_histories(dequantizing, 1, blind=True))
    engine.call(forget)
    print(f"from dense {gap}; from dequantized {dequantized}; without the context {blind}")
    assert dequantized.mean < FORMAT_GAP / 3 and gap.mean < GAPS[name] < blind.mean


def tails_seen(llm, prompts, tokens):
    """For each step, the lengths of its first group's tails, as its last layer left them."""
    engine, seen = llm.llm_engine, []
    step = engine.step

    def lengths(worker):
        builders = (g.get_metadata_builder() for e in worker.model_runner.attn_groups for g in e)
        tails = next(each._tails for each in builders if hasattr(each, "_tails"))
        return tails.lengths[: len(prompts)].tolist()

    def watched():
        outputs = step()
        seen.extend(llm.collective_rpc(lengths))
        return outputs

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(engine, "step", watched)
        generate(llm, prompts, tokens)
    return seen


@pytest.mark.parametrize("name", ["k4v4", "windows", "hybrid, mtp"])
def test_tails_stay_whole_in_graphs(engines, name):
    drafts = CASES[name][1].get("speculative_config", {}).get("num_speculative_tokens", 0)
    seen = engines[name].call(tails_seen, random_prompts([40, 700, 130], seed=13), 90)
    assert len(seen) > 25 and seen[4:20] == [[DEFAULT_TAIL + drafts] * 3] * 16


@needs("k4v4", "no tail", "qwen3")
def test_a_short_sequence_is_all_tail(engines):
    prompts = random_prompts([2, 3, 4, 5] * 3, seed=14)
    ours, coded = (
        gap_to_dense(engines, name, prompts, engines[name].call(generate, prompts, 10)).mean
        for name in ("k4v4", "no tail")
    )
    print(ours, coded)
    assert ours < coded / 3


@needs("windows")
def test_no_windows_kernel_compiles_after_start_up(engines):
    engines["windows"].call(generate, random_prompts([1, 2500, 70, 1300], seed=8), 4)
    assert not late_kernels(engines["windows"].log) & our_kernels()


@needs("k4v4", "qwen3")
def test_decodes_read_a_shared_prefix_once(engines):
    engine, (system, *own) = engines["k4v4"], random_prompts([8192, *range(5, 65, 5)], seed=10)
    engine.call(generate, [system], 1)
    prompts, name = [system + part for part in own], "vllm:dotcache_shared_tokens"
    before = engine.call(counter, name)
    answers = engine.call(generate, prompts, 21)
    saved = (engine.call(counter, name) - before) / len(system) / 20
    print(saved, gap := gap_to_dense(engines, "k4v4", prompts[::4], answers[::4]))
    assert len(own) / 2 <= saved < len(own) and gap.mean < FORMAT_GAP


@needs("k4v4")
def test_long_chunks_stay_in_the_graph_until_well_past_its_window(engines):
    engine, (prompt,) = engines["k4v4"], random_prompts([22 * 1024 + 60], seed=7)
    _, graphs = engine.call(with_graphs_seen, [prompt], 1)
    assert [mode for mode, _ in graphs] == ["FULL"] * 20 + ["NONE"] * 2 + ["FULL"]


@needs("k4v4")
def test_chunks_within_the_window_and_past_it_give_what_they_give_outside_graphs(engines):
    engine, histories = engines["k4v4"], random_prompts([2048, 19456], seed=11)
    prompts = [a + b for a, b in zip(histories, random_prompts([1000] * 2, seed=12), strict=True)]
    after = partial(after_histories, engine, histories, prompts)
    answers, graphs = after(with_graphs_seen, 8)
    assert {mode for mode, _ in graphs} == {"FULL"}
    outside, blind = after(dequantizing, 8), after(dequantizing, 1, blind=True)
    engine.call(forget)
    for ours, right, wrong in zip(answers, outside, blind, strict=True):
        print(gap := distance([right], [ours]).mean)
        assert (
            gap < FORMAT_GAP / 3 < distance([wrong], [Answer(ours.tokens[:1], ours.logprobs)]).mean
        )


@needs("k4v4")
def test_a_prefix_hit_and_a_miss_agree(engines):
    prompts = random_prompts([700, 333], seed=2)
    miss, hit = (engines["k4v4"].call(generate, prompts, 24) for _ in range(2))
    print(gap := distance(miss, hit))
    assert [answer.cached_tokens for answer in miss + hit] == [0, 0, 640, 320]
    assert gap.mean < FORMAT_GAP


@needs("k8v4", "qwen3")
def test_preemption(engines):
    engine, prompts = engines["k8v4"], random_prompts([830] * 12, seed=3)
    before = engine.call(counter, "vllm:num_preemptions")
    gap = gap_to_dense(engines, "k8v4", prompts, engine.call(generate, prompts, 200))
    assert engine.call(counter, "vllm:num_preemptions") > before
    assert gap.mean < FORMAT_GAP


@needs("k4v4", "qwen3", "first layer exact")
def test_the_pool_shrinks(engines):
    dense, ours, mixed = (
        engines[n].call(tokens_that_fit) for n in ("qwen3", "k4v4", "first layer exact")
    )
    assert ours / dense == pytest.approx(512 / 136, rel=0.01)
    assert mixed / dense == pytest.approx(4 * 512 / (512 + 3 * 136), rel=0.01)
    assert engines["k4v4"].call(counter, "vllm:dotcache_pool_bytes") == pytest.approx(
        2**29, rel=0.01
    )


@needs("k4v4", "calibrate")
def test_the_calibrate_command_writes_what_start_up_measures(engines):
    assert engines["calibrate"].wait(timeout=300) == 0
    written = Calibration.load(engines["file"]).layers["model.layers.0.self_attn.attn"]
    assert written.key_gain.std() > 0
    assert (written.key_gain - engines["k4v4"].call(key_gain)).abs().max() < 0.01


@needs("shadow", "qwen3")
def test_shadow_mode_serves_dense_answers_and_reports(engines):
    server, prompts = engines["shadow"], PROMPTS[1:5]
    request = {"prompt": prompts, "max_tokens": 32, "temperature": 0, "ignore_eos": True}
    answers = server.complete(request)
    gap = distance(engines["qwen3"].call(rescore, prompts, answers), answers)
    command = [sys.executable, "-P", "-m", "vllm_overlay.cli", "dotcache", "report", server.url]
    report = subprocess.check_output(command, env=child_environment(), text=True)
    print(gap, report, sep="\n")
    assert gap.mean < 0.012
    rows = [[float(cell) for cell in row.split()] for row in re.findall(r"attn +(.*)", report)]
    assert len(rows) == 4
    for absolute, relative, rms, _, peak_mib, encode_us, decode_us in rows:
        assert absolute > 0 and 0.02 < rms <= relative < 0.5
        assert 2 < peak_mib < 3 and encode_us > 0 and decode_us > 0
    assert "vllm:dotcache_resident_bytes{" in server.get("/metrics")


@needs("k4v4")
def test_no_kernel_compiles_after_start_up(engines):
    engines["k4v4"].call(generate, random_prompts([1, 9500, 70, 300], seed=8), 4)
    engines["k4v4"].call(dequantizing, random_prompts([1100], seed=9), 1)
    assert not late_kernels(engines["k4v4"].log) & our_kernels()
