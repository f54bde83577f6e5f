"""vLLM's real schedulers with no model."""

import random
from collections import deque
from dataclasses import replace
from math import lcm
from types import SimpleNamespace
from unittest.mock import patch

import torch
from vllm import SamplingParams
from vllm.utils.hashing import sha256
from vllm.v1.core import kv_cache_planning, kv_cache_utils
from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheGroup
from vllm.v1.outputs import DraftTokenIds, ModelRunnerOutput
from vllm.v1.request import Request, RequestStatus
from vllm.v1.structured_output import StructuredOutputManager

from support.configs import one_rank
from vllm_overlay.common import prefix_matching
from vllm_overlay.recoverssm import end_states

BLOCK, UNIT, DRAFTS = 64, 16, 3


class Traffic:
    """A scheduler, and a worker that samples by a request's name and length alone."""

    def __init__(self, config, cache, is_async):
        config.scheduler_config.async_scheduling, unit = is_async, cache.hash_block_size
        block = lcm(*(group.block_size for group in cache.kv_cache_groups))
        kv_cache_utils.init_none_hash(sha256)
        self.scheduler = (AsyncScheduler if is_async else Scheduler)(
            config, cache, StructuredOutputManager(config), block, unit
        )
        prefix_matching.find_shared_prefixes(config, self.scheduler)
        self.manager = self.scheduler.kv_cache_manager
        caching = config.cache_config.enable_prefix_caching
        self._hasher = kv_cache_utils.get_request_block_hasher(unit, sha256) if caching else None
        self._in_flight, self._depth, self._lengths = deque(), 1 + is_async, {}
        self.cached = {}

    def add(self, name, prompt, max_tokens, **options):
        request = Request(
            name, prompt, SamplingParams(max_tokens=max_tokens), None, block_hasher=self._hasher,
            **options,
        )  # fmt: skip
        self.scheduler.add_request(request)
        return request

    def step(self):
        step, sampled = self.scheduler.schedule(), []
        for new in step.scheduled_new_reqs:
            self.cached[new.req_id] = new.num_computed_tokens
            self._lengths[new.req_id] = len(new.prefill_token_ids)
        for name in (names := [*step.num_scheduled_tokens]):
            drafts = len(step.scheduled_spec_decode_tokens.get(name, ()))
            draw = random.Random(f"{name} {self._lengths[name]}")
            is_chunk = self.scheduler.requests[name].is_prefill_chunk
            sampled.append(
                draw.choices(range(2, 9), k=0 if is_chunk else draw.randint(1, 1 + drafts))
            )
            self._lengths[name] += len(sampled[-1])
        self._in_flight.append((step, ModelRunnerOutput(names, sampled_token_ids=sampled)))
        if len(self._in_flight) == self._depth:
            self.scheduler.update_from_output(*self._in_flight.popleft())
        if self._depth == 1 and self.scheduler.num_spec_tokens:
            self.scheduler.update_draft_token_ids(DraftTokenIds(names, [[2] * DRAFTS] * len(names)))
        return step

    def answer(self, name, prompt, max_tokens):
        request = self.add(name, prompt, max_tokens)
        while not request.is_finished():
            self.step()
        return [*request.all_token_ids]

    def blocks(self):
        pool = self.manager.block_pool
        free = [block.block_id for block in pool.free_block_queue.get_all_free_blocks()]
        return free, [(block.ref_cnt, block.block_hash) for block in pool.blocks]


def hybrid_cache(config, gdn, blocks, retention=0, unit=UNIT, block=BLOCK):
    """One group of attention, and two of this layer."""
    cache = config.cache_config
    cache.block_size = cache.mamba_block_size = block
    cache.num_gpu_blocks_override = cache.num_gpu_blocks = blocks
    cache.kv_cache_layout, cache.prefix_cache_retention_interval = "LBHNC", retention
    cache.enable_mamba_shared_prefix_checkpoint = caching = cache.enable_prefix_caching
    config.scheduler_config.max_num_batched_tokens = 2 * block + 22
    with one_rank(config):
        state = gdn.get_kv_cache_config(config)
    spec = AttentionSpec(block_size=block, num_kv_heads=1, head_size=1, dtype=torch.half)
    spec = replace(spec, page_size_padded=state.spec.page_size_bytes)
    layers = {"0.attn": FullAttentionManager.layer_config(spec), "1.gdn": state, "2.gdn": state}
    groups = [KVCacheGroup.from_layers({name: layer}) for name, layer in layers.items()]
    planned, _ = kv_cache_planning.plan_kv_cache(config, [layers], [2**30], groups)
    planned.hash_block_size = planned.cache_hit_alignment_tokens = unit if caching else block
    return planned


class RecoverSSMTraffic(Traffic):
    def __init__(self, model, is_async, blocks=200, rings=0, **sizes):
        model.config.scheduler_config.async_scheduling = is_async
        cache = hybrid_cache(model.config, model.gdn, blocks, **sizes)
        super().__init__(model.config, cache, is_async)
        end_states.turn_on(self.manager, SimpleNamespace(collective_rpc=lambda _: [rings]))


def share_not_skipped(ours, stock, steps):
    """Gives both the same random requests, and checks each step's blocks.

    Returns how often the groups were asked about a running request, as a share of stock's.
    """
    draw, allocate, calls, requests = random.Random(0), KVCacheManager.allocate_slots, [], []

    def counted(manager, request, *arguments, **options):
        calls.extend([manager] * (request.status == RequestStatus.RUNNING))
        return allocate(manager, request, *arguments, **options)

    with patch.object(KVCacheManager, "allocate_slots", counted):
        for index in range(steps):
            if len(ours.scheduler.requests) < 6 and draw.random() < 0.2:
                earlier = draw.choice([*requests[-9:], None])
                prompt = [*earlier.all_token_ids][: draw.randint(0, 300)] if earlier else []
                prompt += draw.choices(range(2, 9), k=draw.choice([1, 15, 16, 17, 64, 100]))
                tokens = draw.randint(1, 300)
                requests.append(ours.add(str(index), prompt, tokens))
                stock.add(str(index), prompt, tokens)
            aborted = str(draw.randint(max(0, index - 100), index)) * (index % 9 == 0)
            for side in (ours, stock):
                side.scheduler.finish_requests(aborted, RequestStatus.FINISHED_ABORTED)
            assert ours.step().num_scheduled_tokens == stock.step().num_scheduled_tokens
            assert ours.blocks() == stock.blocks()
    assert any(request.num_preemptions for request in requests)
    return calls.count(ours.manager) / calls.count(stock.manager)
