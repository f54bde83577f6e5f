"""Shadow mode beside layers that stay exact: on a GPU, and with -m slow in the CPU engine."""

import re

import pytest

from harness.decoding import random_prompts
from harness.server import Server
from support import cpu_plugin
from support.dotcache_models import ON_GPU, Checkpoint
from vllm_overlay.dotcache.shadow.report import shadow_report

pytestmark = pytest.mark.gpu if ON_GPU else pytest.mark.slow

ARGUMENTS = {"kv_cache_dtype": "dotcache_k4v4", "additional_config": {"dotcache": {"shadow": True}}}
ARGUMENTS |= {"load_format": "auto", "max_model_len": 400, "max_num_seqs": 2}
ARGUMENTS |= {"kv_cache_memory_bytes": 2**24, "max_num_batched_tokens": 64}
if not ON_GPU:
    ARGUMENTS |= cpu_plugin.ENGINE_ARGUMENTS | {"worker_cls": "support.shadow_worker.ShadowWorker"}
    ARGUMENTS |= {"distributed_executor_backend": "uni", "environment": cpu_plugin.ENVIRONMENT}
    ARGUMENTS["block_size"] = 16
WINDOWS = {"layer_types": ["sliding_attention", "full_attention"] * 2, "num_hidden_layers": 4}
WINDOWS |= {"sliding_window": 32, "query_pre_attn_scalar": 64}
# The config's changes, and the layers that are measured. The user keeps layer 1 exact.
CASES = {"llama": ({}, ["0"]), "gemma3_text": (WINDOWS, ["0", "2", "3"])}


@pytest.mark.parametrize("family", CASES)
def test_the_answers_are_dense_and_the_other_layers_are_measured(tmp_path, monkeypatch, family):
    if not ON_GPU:
        cpu_plugin.install(tmp_path)
        monkeypatch.syspath_prepend(tmp_path)
    changes, measured = CASES[family]
    model, prompts = Checkpoint(tmp_path, family, **changes), random_prompts([9, 100])
    with Server(model.path, kv_cache_dtype_skip_layers="1", **ARGUMENTS) as server:
        options = {"max_tokens": 32 if ON_GPU else 6, "temperature": 0, "ignore_eos": True}
        gap = model.gap(prompts, server.complete({"prompt": prompts, "logprobs": 8, **options}))
        print(gap, report := shadow_report(server.get("/metrics")), sep="\n")
    assert gap < 0.015  # What bf16 explains.
    rows = re.findall(r"layers\.(\d+)\.self_attn\.attn +\S+ +\S+ +(\S+)", report)
    assert [layer for layer, _ in rows] == measured
    assert all(0.02 < float(rms) < 0.3 for _, rms in rows)
    assert "Already exact, and so not measured: 1" in report
