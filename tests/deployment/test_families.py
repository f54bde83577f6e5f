"""Each feature on each family decodes as Transformers does, or is refused with advice that works.

The engine runs on the CPU, with tiny checkpoints, and our kernels in Triton's interpreter.
"""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass

import pytest
import torch

from harness.engine import child_environment
from support import cpu_plugin
from support.families import FAMILIES, decode_in_fork

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(torch.cuda.is_available(), reason="runs vLLM's CPU engine: hide the GPU"),
]


@dataclass(frozen=True)
class Feature:
    arguments: dict
    metric: str
    limit: float  # The mean logprob gap from float32.


_NGRAM = {"method": "ngram", "num_speculative_tokens": 1}
_NGRAM |= {"prompt_lookup_min": 1, "prompt_lookup_max": 2}
EXACT = 0.02
_DOTCACHE = {
    "kv_cache_dtype": "dotcache_k4v4",
    "worker_cls": "support.dotcache_worker.QuickWorker",
}
FEATURES = {
    "dotcache": Feature(_DOTCACHE, "dotcache_pool_bytes", 0.15),
    "fish": Feature({"attention_backend": "FISH_KVCACHE"}, "fish_kvcache_hits", EXACT),
    "recoverssm": Feature(
        {"use_replayssm": True, "speculative_config": _NGRAM}, "recoverssm_commits", EXACT
    ),
    "refresh": Feature({"kv_cache_dtype": "fp8"}, "scale_refreshes", 0.08),
}


@dataclass(frozen=True)
class Advice:
    words: tuple[str, ...]  # Of the refusal: the cause, and what to do.
    change: dict
    keeps_feature: bool = False


def other_cache(cause):
    return Advice((cause, "another cache type"), {"kv_cache_dtype": "auto"})


GDN = ("qwen3_next", "qwen3_5_text")
REFUSALS = {
    ("deepseek_v3", "dotcache"): other_cache("MLA"),
    ("phi3", "dotcache"): other_cache("head size 96"),
    ("bloom", "dotcache"): other_cache("ALiBi"),
} | {
    (family, "recoverssm"): Advice(
        ("--use-replayssm", "architecture"), {"use_replayssm": False, "speculative_config": None}
    )
    for family in FAMILIES
    if family not in GDN
}
# Fish gives every layer of these to FlashAttention.
NO_FAST_PATH = ("phi3", "bloom")
# vLLM has no FP8 cache for MLA on the CPU. tests/engine has that case.
CASES = [
    (f, name) for f in FAMILIES for name in FEATURES if (f, name) != ("deepseek_v3", "refresh")
]


@pytest.fixture(scope="module")
def forks():
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["support.cpu_forks"])
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TORCHDYNAMO_DISABLE", "1")  # Some layers compile even in eager mode.
        for name, value in child_environment(cpu_plugin.ENVIRONMENT).items():
            patch.setenv(name, value)
        yield context


@pytest.mark.parametrize(("family", "name"), CASES)
def test_decodes_right_or_advises(forks, tmp_path, family, name):
    def attempt(arguments):
        with ProcessPoolExecutor(1, forks) as fork:
            task = fork.submit(decode_in_fork, family, tmp_path, arguments, name == "refresh")
            return task.result()

    feature = FEATURES[name]
    arguments, on = feature.arguments, True
    if advice := REFUSALS.get((family, name)):
        refusal = attempt(arguments).get("refusal", "it started")
        assert all(word in refusal for word in advice.words), refusal
        arguments, on = arguments | advice.change, advice.keeps_feature
    outcome = attempt(arguments)
    print(family, name, outcome)
    assert "refusal" not in outcome, outcome["refusal"]
    limit = feature.limit if on else EXACT
    assert outcome["gap"] < min(limit, outcome["control"] / 5)
    fast = on and not (name == "fish" and family in NO_FAST_PATH)
    assert outcome["used"] == ({feature.metric} if fast else set())
