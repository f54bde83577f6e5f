"""`vllm serve` under mixed traffic, on a cache that forces preemption."""

import math
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass

import pytest

from harness import model_folder
from harness.decoding import distance
from harness.engine import TIMEOUT_S
from harness.server import Server
from support import together
from support.compilations import late_kernels, our_kernels
from support.deployments import FISH_DOTCACHE
from support.mixed_traffic import MixedTraffic
from support.together import DOTCACHE, FISH, ON_GPU, VOCABULARY

pytestmark = pytest.mark.slow

ROUNDS = 4
# Requests a round, clients, the longest answer, requests to run alone, and the cache's blocks.
REQUESTS, CLIENTS, TOKENS, SAMPLED, BLOCKS = (
    (512, 48, 128, 48, 128) if ON_GPU else (12, 4, 12, 4, 20)
)
SIGNS = ["vllm:num_preemptions_total", "vllm:prefix_cache_hits_total"]
DRAFTS = ["vllm:spec_decode_num_accepted_tokens_total", "vllm:recoverssm_commits_total"]
# The system prompt takes 32 blocks, and a full batch about 70 more.
DENSE = {"block_size": 64, "num_gpu_blocks_override": 72, "max_model_len": 2560}
DENSE |= {"speculative_config": None}
# On the CPU DotCache's blocks are the longer ones, so a request takes fewer.
FEWER_BLOCKS = {} if ON_GPU else {"num_gpu_blocks_override": 17}


@dataclass(frozen=True)
class Case:
    arguments: dict
    metrics: list  # These must rise too.
    gap: float = 0.009  # The mean logprob gap from the same requests run alone.
    tie: float = 0.07  # The widest tie that they may split over.
    system_prompt: int = 0
    model: str | None = None  # Another than Qwen3.5, for a GPU alone.


CASES = {
    "dotcache": Case(DOTCACHE | FEWER_BLOCKS, [*DRAFTS, "vllm:dotcache_pool_bytes"]),
    "fish": Case(FISH, [*DRAFTS, "vllm:fish_kvcache_hits_total", "vllm:scale_refreshes_total"]),
    "shared": Case(
        FISH_DOTCACHE.arguments | DENSE,
        ["vllm:fish_kvcache_shared_tokens_total", "vllm:dotcache_shared_tokens_total"],
        gap=FISH_DOTCACHE.limit,
        tie=8 * FISH_DOTCACHE.limit,
        system_prompt=2048,
        model="llama",  # Its whole steps are captured.
    ),
    "mamba2": Case({"use_replayssm": True}, DRAFTS, model="nemotron_h"),
    "short_conv": Case(
        {"use_replayssm": True, "speculative_config": None, "max_model_len": 512},
        ["vllm:recoverssm_commits_total"],
        model="lfm2",
    ),
}


def rpc(server, method, **arguments):
    return server.post("/collective_rpc", {"method": method, "kwargs": arguments})["results"][0]


def memory_when_idle(server, updates):
    """Bytes: the host's, and PyTorch's allocated and reserved ones on the GPU."""
    deadline = time.monotonic() + TIMEOUT_S
    while server.metric("vllm:num_requests_running") or server.metric("vllm:kv_cache_usage_perc"):
        if time.monotonic() > deadline:
            raise TimeoutError("a cancelled request has kept its blocks")
        time.sleep(0.2)
    # An update empties PyTorch's cache, and how it refills depends on the order of the batches.
    return [server.resident_bytes(), *rpc(server, "memory_in_use" if updates else "memory")]


def soak(server, case):
    """Returns the last round's answers, and the memory after each round."""
    block_size = int(server.samples("vllm:cache_config_info")[0].labels["block_size"])
    traffic = MixedTraffic(CLIENTS, VOCABULARY, block_size, TOKENS, case.system_prompt)
    updates, memory = case.arguments is FISH, []
    for turn in range(ROUNDS):
        if updates and turn:
            rpc(server, "write_weights", seed=0, scale=0.5 ** (turn + 1))
            rpc(server, "refresh_host_scales")
        finished = traffic.send(server, traffic.requests(REQUESTS, seed=turn))
        for request, answer in finished:
            assert len(answer.tokens) == request.body["max_tokens"]
            assert all(-100 < value <= 0 for top in answer.logprobs for value in top.values())
        memory.append(memory_when_idle(server, updates))
        print(f"{server.log.name}: memory after round {turn}: {memory[-1]}", flush=True)
    return finished, memory


@pytest.fixture(scope="module")
def soaks(request, tmp_path_factory):
    """Each chosen test's server, and its soak as a future. They run side by side."""
    items = (item for item in request.session.items if item.module is request.module)
    chosen = [item.callspec.params["name"] for item in items]
    folder = tmp_path_factory.mktemp("soak")
    model, arguments = together.prepare(folder)
    arguments["num_gpu_blocks_override"] = BLOCKS
    # For /collective_rpc and vllm:corrupted_requests.
    switches = {"VLLM_SERVER_DEV_MODE": "1", "VLLM_COMPUTE_NANS_IN_LOGITS": "1"}
    # On the CPU, PyTorch would keep a compiled product for each new shape, and so grow.
    switches |= {"ONEDNN_PRIMITIVE_CACHE_CAPACITY": "0", "LRU_CACHE_CAPACITY": "1"}
    arguments["environment"] = arguments["environment"] | switches
    with pytest.MonkeyPatch.context() as patch, ThreadPoolExecutor() as pool, ExitStack() as stack:
        patch.syspath_prepend(folder)

        def start(case):
            other = case.model and model_folder(folder, case.model, vocab_size=VOCABULARY)
            given = {k: v for k, v in (arguments | case.arguments).items() if v is not None}
            server = stack.enter_context(Server(other or model, **given))
            return server, pool.submit(soak, server, case)

        yield {name: start(CASES[name]) for name in chosen if ON_GPU or not CASES[name].model}


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=[pytest.mark.gpu] * bool(CASES[name].model)) for name in CASES],
)
def test_soak(soaks, name):
    (server, outcome), case = soaks[name], CASES[name]
    finished, memory = outcome.result()
    greedy = [pair for pair in finished if not pair[0].body["temperature"]][:SAMPLED]
    # With a salt of its own, a request finds no cached prefix.
    alone = [
        server.complete(request.body | {"cache_salt": f"alone-{index}"})[0]
        for index, (request, _) in enumerate(greedy)
    ]
    gap = distance(alone, [answer for _, answer in greedy])
    counts = {metric: server.metric(metric) for metric in SIGNS + case.metrics}
    late = late_kernels(server.log)
    print(f"{name}: {ROUNDS * REQUESTS} requests; alone {gap}; {counts}")
    print(f"compiled after start-up: {sorted(late)}")

    assert gap.mean < case.gap and gap.widest_tie < case.tie
    assert all(math.isfinite(count) and count > 0 for count in counts.values())
    assert server.metric("vllm:corrupted_requests_total") == 0
    # The first round fills the allocators, and the second follows the only update that captures.
    for first, last, growth in zip(memory[1], memory[-1], (0.005, 0.001, 0.01), strict=True):
        assert last <= (1 + growth) * first
    if case.system_prompt:
        assert "cudagraph_mode is FULL" in server.log.read_text()
    if case.arguments is FISH:
        assert counts["vllm:scale_refreshes_total"] == ROUNDS - 1
        # vLLM warms FlashAttention 4 up for no FP8 cache, so stock compiles these late as well.
        late -= {"FlashAttentionForwardSm90", "FlashAttentionForwardCombine"}
    # On the CPU, upstream's own kernels miss most of their warm-up.
    assert not (late if ON_GPU else late & our_kernels())
