"""Several features in one real engine, and none against the official wheel."""

import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

from harness.decoding import counter, distance, generate, random_prompts, rescore
from harness.engine import Engine
from support import together
from support import weight_updates as updates
from support.compilations import late_kernels, our_kernels
from support.sites import stock_site
from support.together import DOTCACHE, FISH, ON_GPU, ROUNDING, VOCABULARY

pytestmark = pytest.mark.slow

# More requests than rows, and a prompt of several chunks: prefills join verifying batches.
LENGTHS, TOKENS = ([1, 9000, *range(20, 800, 20)], 48) if ON_GPU else ([5, 70, 1, 9], 5)
PROMPTS = random_prompts(LENGTHS, vocabulary=VOCABULARY)


@pytest.fixture(scope="module")
def engines(tmp_path_factory):
    folder = tmp_path_factory.mktemp("together")
    model, arguments = together.prepare(folder)
    plain = {} if ON_GPU else {"worker_cls": "support.cpu_worker.InterpretedWorker"}
    plain["kernel_config"] = {"enable_jit_warmup": False}
    # Both then take the same kernel settings from the first one's tuning, and not by a race.
    plain["environment"] = arguments["environment"] | {"TRITON_CACHE_AUTOTUNING": "1"}
    with pytest.MonkeyPatch.context() as patch, ExitStack() as stack:
        patch.syspath_prepend(folder)
        started = {
            name: stack.enter_context(Engine(model, **arguments | extra))
            for name, extra in (("off", plain), ("dotcache", DOTCACHE), ("fish", FISH))
        }
        started["off answers"] = started["off"].call(generate, PROMPTS, TOKENS)
        patch.syspath_prepend(stock_site(folder))
        started["stock"] = stack.enter_context(Engine(model, **arguments | plain))
        sys.path.pop(0)
        yield started


def version_and_our_modules(llm):
    modules = [module for name, module in sys.modules.items() if name.startswith("vllm_overlay")]
    return sys.modules["vllm"].__version__, [module.__file__ for module in modules]


def gap_to_dense(engines, prompts, answers):
    print(gap := distance(engines["off"].call(rescore, prompts, answers), answers))
    return gap.mean


def test_with_everything_off_the_answers_are_stocks_exactly(engines):
    assert engines["stock"].call(generate, PROMPTS, TOKENS) == engines["off answers"]
    assert "graft" not in engines["stock"].call(version_and_our_modules)[0]
    version, files = engines["off"].call(version_and_our_modules)
    assert "graft" in version and files
    assert [file for file in files if "@triton.jit" in Path(file).read_text()] == []


@pytest.mark.parametrize(
    ("name", "dtype", "metric"),
    [
        ("dotcache", "dotcache_k4v4", "vllm:dotcache_pool_bytes"),
        ("fish", "fp8", "vllm:fish_kvcache_hits"),
    ],
)
def test_recoverssm_with_another_attention(engines, name, dtype, metric):
    answers = engines[name].call(generate, PROMPTS, TOKENS)
    assert gap_to_dense(engines, PROMPTS, answers) < ROUNDING[dtype]
    for used in (metric, "vllm:recoverssm_commits", "vllm:spec_decode_num_accepted_tokens"):
        assert engines[name].call(counter, used) > 0, used
    assert not late_kernels(engines[name].log) & our_kernels()


def test_then_an_update_that_changes_the_scales(engines):
    """Under the new scales, cached keys and values read 16 times too large."""
    fish, prompts = engines["fish"], PROMPTS[1:2]
    fish.call(updates.rpc, "write_weights", seed=0, scale=1 / 64)
    fish.call(updates.rpc, "refresh_host_scales")
    (captures,) = fish.call(updates.rpc, "captures")
    fish.call(generate, prompts, 1)
    for engine in (fish, engines["off"]):
        engine.call(updates.behind_the_engine, "write_weights", seed=1, scale=1 / 4)
    engines["off"].call(updates.rpc, "refresh_host_scales")

    stale = fish.call(generate, prompts, TOKENS)
    assert stale[0].cached_tokens > 0
    stale_gap = gap_to_dense(engines, prompts, stale)
    (changes,) = fish.call(updates.rpc, "refresh_host_scales")
    fresh = fish.call(generate, prompts, TOKENS)
    assert changes and fresh[0].cached_tokens == 0
    assert gap_to_dense(engines, prompts, fresh) < ROUNDING["fp8"]
    assert stale_gap > 10 * ROUNDING["fp8"]
    # Fish reads its scales on the device. So does FlashAttention 4, while none of them is 1.
    assert fish.call(updates.rpc, "captures") == [captures]
    assert fish.call(counter, "vllm:scale_refreshes") == 2
    assert not late_kernels(fish.log) & our_kernels()
