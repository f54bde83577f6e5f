"""FISH_KVCACHE in the real engine, with graphs, against FLASH_ATTN."""

import os
import re
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

from graft_tool.project import Project
from graft_tool.releases.downloads import Downloads
from harness import MODELS
from harness.decoding import distance, generate, random_prompts, rescore
from harness.engine import Engine, child_environment
from harness.server import Server

pytestmark = pytest.mark.gpu

FISH = {"attention_backend": "FISH_KVCACHE"}
REQUIRED = {"environment": {"VLLM_OMNI_FISH_KVCACHE_ATTN": "required"}}
COMMON = {"max_num_seqs": 24, "max_num_batched_tokens": 1024, "kv_cache_memory_bytes": 2**30}
MTP = {"method": "mtp", "num_speculative_tokens": 3}
CASES = {
    "bf16": ("qwen3", {}),
    "fp8": ("qwen3", {"kv_cache_dtype": "fp8", "block_size": 16}),
    "hybrid-mtp": ("qwen3_5", {"speculative_config": MTP}),
}
# Mean logprob gap that rounding explains. FlashAttention also rounds its weights to FP8.
ROUNDING = {"bf16": 0.015, "fp8": 0.02, "hybrid-mtp": 0.015}
# Batches of 24 and of a few, with and without splits, and padded.
PROMPTS = random_prompts([1, 63, 64, 65, 1900, *range(20, 460, 20)])


@pytest.fixture(scope="module")
def engines():
    """Both engines of a case start when a test first asks for one."""

    class Started(dict):
        def __missing__(self, key):
            model, arguments = CASES[key[0]]
            sides = {"flash": {"attention_backend": "FLASH_ATTN"}, "fish": FISH | REQUIRED}
            for side, extra in sides.items():
                self[key[0], side] = stack.enter_context(
                    Engine(model, **COMMON | arguments | extra)
                )
            return self[key]

    with ExitStack() as stack:
        yield Started()


@pytest.fixture
def server():
    with Server("qwen3", **COMMON | FISH) as started:
        yield started


def counted(llm, prompts, tokens):
    from vllm_overlay.fish_kvcache.counters import read_counters

    llm.collective_rpc(read_counters, kwargs={"reset": True})
    return generate(llm, prompts, tokens), llm.collective_rpc(read_counters)[0]


def with_a_stale_schedule(llm, prompts):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("vllm_overlay.common.attention.ops.plan.make_schedule", lambda *_, **__: None)
        # A graph holds the schedule's launch, so none may replay.
        (graphs,) = llm.collective_rpc(lambda worker: worker.model_runner.cudagraph_manager)
        patch.setattr(graphs, "_graphs_captured", False)
        return generate(llm, prompts, 16)


@pytest.mark.parametrize("name", CASES)
def test_agrees_with_flash_attention(engines, name):
    expected = engines[name, "flash"].call(generate, PROMPTS, 48)
    answers, counts = engines[name, "fish"].call(counted, PROMPTS, 48)
    gap = distance(expected, answers)
    print(f"{name}: {gap}, {counts}")
    assert gap.mean < ROUNDING[name]
    assert gap.widest_tie < 8 * ROUNDING[name]
    assert counts.long_hits > 0
    assert counts.fallbacks.keys() <= {"prefill"}  # The prompt of one token counts as a decode.


def flash_versions(llm):
    layers = llm.llm_engine.vllm_config.compilation_config.static_forward_context.values()
    return {layer.impl.vllm_flash_attn_version for layer in layers}


@pytest.mark.parametrize(("name", "version"), [("bf16", 3), ("fp8", 4)])
def test_the_prefill_kernel_is_stocks(engines, name, version):
    for side in ("flash", "fish"):
        assert engines[name, side].call(flash_versions) == {version}


def test_that_agreement_needs_the_schedule(engines):
    fish, prompts = engines["bf16", "fish"], random_prompts([40], seed=1)
    fish.call(generate, random_prompts([5]), 4)
    answers = fish.call(with_a_stale_schedule, prompts)
    gap = distance(engines["bf16", "flash"].call(rescore, prompts, answers), answers)
    assert gap.mean > 3 * ROUNDING["bf16"]


def test_counts_are_exact_under_replay(engines):
    _, counts = engines["bf16", "fish"].call(counted, random_prompts([54], seed=2), 31)
    # One prefill, then lengths 55 to 84; a lone sequence splits beyond one tile of 64.
    assert (counts.short_hits, counts.long_hits, counts.fallbacks) == (10, 20, {"prefill": 1})
    log = engines["bf16", "fish"].log.read_text()
    assert log.count("takes the fast path") == 1


def test_the_drafters_graph_follows_its_lengths(engines):
    _, counts = engines["hybrid-mtp", "fish"].call(counted, random_prompts([300], seed=3), 21)
    # Each step verifies once and drafts twice more, inside a graph.
    assert counts.long_hits >= 3 * 18


def test_metrics_of_vllm_serve(server):
    def totals():
        lines = re.findall(
            r'vllm:fish_kvcache_\w+_total{.*(?:path|reason)="(\w+)".*} (\S+)',
            server.get("/metrics"),
        )
        return {label: float(value) for label, value in lines}

    request = {"max_tokens": 31, "ignore_eos": True}
    server.post("/v1/completions", request | {"prompt": [5] * 54})
    before = totals()
    server.post("/v1/completions", request | {"prompt": [6] * 54})
    assert {k: v - before[k] for k, v in totals().items()} == {
        "short": 10,
        "long": 20,
        "prefill": 1,
    }


def test_upstreams_own_backend_test(tmp_path):
    if not (source := os.environ.get("GRAFT_UPSTREAM_SOURCE")):
        sdist, source = Downloads.from_environment().fetch(Project().pins().sdist()), tmp_path
        unpack = ["tar", "-xf", sdist, "--strip-components=1", "--wildcards", "*/tests/*"]
        subprocess.run(unpack, cwd=source, check=True)
    driver = Path(__file__).with_name("run_upstream_attention_test.py")
    command = [sys.executable, "-P", driver, source, MODELS / "qwen3"]
    subprocess.run(command, env=child_environment(), check=True)
