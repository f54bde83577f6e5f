"""DotCache in the real engine, with FULL graphs, against the dense cache."""

import re
import subprocess
import sys
from contextlib import ExitStack

import pytest

from harness import MODELS
from harness.decoding import counter, distance, generate, random_prompts, rescore
from harness.engine import DEFAULT_ARGUMENTS, Engine, child_environment
from harness.server import Server, as_flags
from vllm_overlay.dotcache.calibration.file import Calibration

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
CASES = {
    "k4v4": ("qwen3", K4 | {"compilation_config": {}}),
    "k8v4": ("qwen3", K8 | {"num_gpu_blocks_override": 170}),
    "first layer exact": ("qwen3", K4 | {"kv_cache_dtype_skip_layers": ["0"]}),
    "hybrid, mtp": ("qwen3_5", K4 | {"speculative_config": MTP}),
}
# Mean logprob gap from the dense cache that the format explains on these weights.
FORMAT_GAP = 0.06
# Chunked, mixed with decodes, and one with more context than a prefill window holds.
PROMPTS = random_prompts([1, 5, 64, 257, 1500, 9500, *range(30, 900, 90)])


@pytest.fixture(scope="module")
def engines(tmp_path_factory):
    file = tmp_path_factory.mktemp("dotcache") / "calibration.safetensors"
    command = [
        sys.executable,
        "-P",
        "-m",
        "vllm_overlay.cli",
        "dotcache",
        "calibrate",
        MODELS / "qwen3",
    ]
    command += ["--out", file, *as_flags(DEFAULT_ARGUMENTS)]
    with ExitStack() as stack:
        started = {"calibrate": subprocess.Popen(command, env=child_environment()), "file": file}
        stack.callback(started["calibrate"].kill)
        shadow = {"additional_config": {"dotcache": {"shadow": True}}, "compilation_config": {}}
        started["shadow"] = stack.enter_context(Server("qwen3", **COMMON | K4 | shadow))
        for name, (model, arguments) in (
            CASES | {m: (m, {}) for m in ("qwen3", "qwen3_5")}
        ).items():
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


def without_the_context(llm, prompts):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("vllm_overlay.dotcache.prefill.cut_into_windows", lambda *_: [])
        answers = generate(llm, prompts, 1)
    llm.reset_prefix_cache()
    return answers


@pytest.mark.parametrize("name", CASES)
def test_stays_near_the_dense_cache(engines, name):
    answers = engines[name].call(generate, PROMPTS, 40)
    gap = gap_to_dense(engines, name, PROMPTS, answers)
    print(f"{name}: {gap}")
    assert gap.mean < FORMAT_GAP
    assert gap.largest < 12 * FORMAT_GAP


def test_a_later_chunk_needs_its_context(engines):
    prompts = random_prompts([1040], seed=1)
    wrong = gap_to_dense(
        engines, "k4v4", prompts, engines["k4v4"].call(without_the_context, prompts)
    )
    right = gap_to_dense(engines, "k4v4", prompts, engines["k4v4"].call(generate, prompts, 1))
    print(f"with context {right}; without {wrong}")
    assert right.mean < FORMAT_GAP < wrong.mean


def test_a_prefix_hit_and_a_miss_agree(engines):
    prompts = random_prompts([700, 333], seed=2)
    miss, hit = (engines["k4v4"].call(generate, prompts, 24) for _ in range(2))
    print(gap := distance(miss, hit))
    assert [answer.cached_tokens for answer in miss + hit] == [0, 0, 640, 320]
    assert gap.mean < FORMAT_GAP


def test_preemption(engines):
    engine, prompts = engines["k8v4"], random_prompts([830] * 12, seed=3)
    before = engine.call(counter, "vllm:num_preemptions")
    gap = gap_to_dense(engines, "k8v4", prompts, engine.call(generate, prompts, 200))
    assert engine.call(counter, "vllm:num_preemptions") > before
    assert gap.mean < FORMAT_GAP


def test_the_pool_shrinks(engines):
    dense, ours, mixed = (
        engines[n].call(tokens_that_fit) for n in ("qwen3", "k4v4", "first layer exact")
    )
    assert ours / dense == pytest.approx(512 / 136, rel=0.01)
    assert mixed / dense == pytest.approx(4 * 512 / (512 + 3 * 136), rel=0.01)
    assert engines["k4v4"].call(counter, "vllm:dotcache_pool_bytes") == pytest.approx(
        2**29, rel=0.01
    )


def test_the_calibrate_command_writes_what_start_up_measures(engines):
    assert engines["calibrate"].wait(timeout=300) == 0
    written = Calibration.load(engines["file"]).layers["model.layers.0.self_attn.attn"]
    assert written.key_gain.std() > 0
    assert (written.key_gain - engines["k4v4"].call(key_gain)).abs().max() < 0.01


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
