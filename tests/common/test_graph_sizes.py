"""The graph sizes for mixed steps, on real configs."""

from itertools import pairwise

import pytest
from vllm.config import CompilationConfig

from support.configs import vllm_config
from vllm_overlay.common.graph_sizes import cover_mixed_steps, mixed_step_sizes


@pytest.fixture(scope="module")
def config():
    return vllm_config("qwen3", max_model_len=2048, max_num_batched_tokens=3000)


def test_the_grid_is_short_and_pads_little():
    sizes = mixed_step_sizes(4096)
    assert len(sizes) <= 51 and sizes[-1] == 4096
    assert all(wide <= 1.125 * narrow for narrow, wide in pairwise(sizes) if narrow >= 512)


def test_default_sizes_reach_the_token_budget(config):
    config.compilation_config = CompilationConfig()
    cover_mixed_steps(config)
    assert config.compilation_config.prefill_cudagraph_capture_token_sizes[-2:] == [2816, 3000]


@pytest.mark.parametrize(
    "own",
    [
        {"cudagraph_capture_sizes": [8]},
        {"max_cudagraph_capture_size": 8},
        {"prefill_cudagraph_capture_token_sizes": []},
        {"max_prefill_cudagraph_capture_tokens": 0},
    ],
)
def test_a_users_sizes_stay(config, own):
    config.compilation_config = CompilationConfig(**own)
    cover_mixed_steps(config)
    sizes = config.compilation_config.prefill_cudagraph_capture_token_sizes
    assert sizes == own.get("prefill_cudagraph_capture_token_sizes")
