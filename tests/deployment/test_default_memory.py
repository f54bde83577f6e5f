"""vLLM's default sizing, in which the cache takes all of the GPU that start-up leaves free.

What a feature allocates only while serving then finds no room. Nothing else may use the GPU.
"""

from contextlib import ExitStack

import pytest

from harness import VOCAB_SIZE_FOR_DEFAULT_CACHE
from harness.decoding import counter, random_prompts
from harness.engine import Engine
from support import deployments as d
from support.references import Reference

pytestmark = [pytest.mark.gpu, pytest.mark.slow]

CASES = {"ssm_dotcache": d.SSM_DOTCACHE, "ssm_fish": d.SSM_FISH}
ROWS = 64
SIZES = {"max_model_len": 12288, "max_num_batched_tokens": 4096}
DEFAULTS = {"kv_cache_memory_bytes": None, "gpu_memory_utilization": None, "max_num_seqs": ROWS}
# A full batch, full chunks, and more context than DotCache's prefill buffer holds.
PROMPTS = random_prompts([9000, *range(40, 40 + 2 * ROWS, 2)])


@pytest.fixture(scope="module")
def engines(tmp_path_factory):
    parent = tmp_path_factory.mktemp("memory")
    model = d.folder_of(parent, "qwen3_5", vocab_size=VOCAB_SIZE_FOR_DEFAULT_CACHE)
    with ExitStack() as stack:
        started = {"reference": (reference := Reference(model, **d.SIZES | SIZES))}
        stack.enter_context(reference.engine)
        for name, features in CASES.items():
            arguments = d.common_arguments(features) | SIZES | DEFAULTS
            started[name] = stack.enter_context(Engine(model, lazy=True, **arguments))
        reference.warm_up(PROMPTS)
        yield started


def memory(llm):
    """Bytes: the cache's, and what start-up left of the GPU."""
    import torch

    config = llm.llm_engine.engine_core.engine_core.scheduler.kv_cache_config
    groups = (group.kv_cache_specs.values() for group in config.kv_cache_groups)
    block = max(sum(spec.page_size_bytes for spec in group) for group in groups)
    return config.num_blocks * block, *torch.cuda.mem_get_info()


@pytest.mark.parametrize("name", CASES)
def test_serves_a_full_batch_from_a_full_gpu(engines, name):
    with engines[name] as engine:
        cache, free, total = engine.call(memory)
        print(f"{name}: a cache of {cache / 2**30:.1f} GiB leaves {free / 2**30:.2f} GiB free")
        d.checked(name, engine, engines["reference"], CASES[name], PROMPTS, 70)
        assert free < 0.1 * total < cache
        if CASES[name].has("dotcache"):
            assert 0 < engine.call(counter, "vllm:dotcache_pool_bytes") <= cache
