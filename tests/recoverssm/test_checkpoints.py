"""A prefill checkpoint, from vLLM's real scheduler through our builder to a prefix hit."""

from dataclasses import replace

import pytest
import torch
from vllm import SamplingParams
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.mamba import checkpoint
from vllm.utils.hashing import sha256
from vllm.v1.core import kv_cache_planning, kv_cache_utils
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.kv_cache_interface import KVCacheGroup
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request
from vllm.v1.structured_output import StructuredOutputManager

from support.configs import batch_of, one_rank
from support.recurrent_layers import assert_near

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU runs the engine instead")
BLOCK = 128


def scheduler_for(model):
    """With a cache group for the GDN layer, and one for the PLE conv."""
    config, cache = model.config, model.config.cache_config
    cache.block_size = cache.mamba_block_size = BLOCK
    cache.num_gpu_blocks_override = cache.num_gpu_blocks = len(model.gdn.kv_cache[0])
    cache.kv_cache_layout = "LBHNC"
    with one_rank(config):
        gdn = model.gdn.get_kv_cache_config(config)
    layers = [
        {model.gdn.prefix: gdn, model.ple.prefix: replace(gdn, spec=model.groups[1].kv_cache_spec)}
    ]
    groups = [KVCacheGroup.from_layers({name: layer}) for name, layer in layers[0].items()]
    planned, _ = kv_cache_planning.plan_kv_cache(config, layers, [2**30], groups)
    planned.hash_block_size = planned.cache_hit_alignment_tokens = BLOCK
    kv_cache_utils.init_none_hash(sha256)
    return Scheduler(config, planned, StructuredOutputManager(config), BLOCK, BLOCK)


def prefill(model, scheduler, name, tokens, inputs):
    """One step, which ends the request. Returns its cached tokens, checkpoints and outputs."""
    hasher = kv_cache_utils.get_request_block_hasher(BLOCK, sha256)
    request = Request(name, tokens, SamplingParams(max_tokens=1), None, block_hasher=hasher)
    scheduler.add_request(request)
    step = scheduler.schedule()
    (new,) = step.scheduled_new_reqs
    cached, last = new.num_computed_tokens, (len(tokens) - 1) // BLOCK
    assert step.num_scheduled_tokens == {name: len(tokens) - cached}
    checkpoints = checkpoint.align_mamba_prefill_checkpoints(step.mamba_prefill_checkpoints, [name])

    metadata, caches = [], (model.gdn.kv_cache, model.ple.kv_cache)
    batch = batch_of(
        [len(tokens) - cached], [len(tokens)], torch.zeros(1, 1), is_prefilling=torch.tensor([True])
    )
    for group, table in enumerate(new.block_ids):
        for cache in caches[group] if cached else ():  # The runner's copy before the forward pass.
            cache[table[last]] = cache[table[cached // BLOCK - 1]].clone()
        batch = replace(
            batch, block_table_tensor=torch.tensor([table], dtype=torch.int32),
            mamba_prefill_checkpoints=(checkpoints or {}).get(group),
        )  # fmt: skip
        metadata.append(model.builders[group].build(0, batch))
    model.planner.record_step()
    outputs = model.forward(metadata, [tensor[cached:] for tensor in inputs])
    sampled = ModelRunnerOutput([name], sampled_token_ids=[[1]])
    scheduler.update_from_output(step, sampled)
    return cached, checkpoints, outputs


@pytest.mark.parametrize("max_capture_tokens", [64, 256])
def test_a_hit_resumes_from_the_block_that_the_scheduler_named(make_model, max_capture_tokens):
    model = make_model(block_size=BLOCK, max_capture_tokens=max_capture_tokens)
    scheduler = scheduler_for(model)
    for cache in model.caches():
        cache[1:] = torch.nan
    first, tokens = model.inputs(150), list(range(150))
    _, checkpoints, _ = prefill(model, scheduler, "first", tokens, first)
    (offset, block), (_, other) = (checkpoints[group][0] for group in range(2))
    assert offset == BLOCK and block != other
    assert_near(model.gdn.kv_cache[1][block], model.expected(first)[2][BLOCK - 1])

    second = [torch.cat([a[:BLOCK], b]) for a, b in zip(first, model.inputs(5), strict=True)]
    cached, _, outputs = prefill(model, scheduler, "second", tokens[:BLOCK] + [7] * 5, second)
    assert cached == BLOCK
    for actual, expected in zip(outputs, model.expected(second), strict=False):
        assert_near(actual, expected[BLOCK:])


def test_a_prompt_of_one_token_gets_no_placeholder_drafts(make_model):
    """It is prefilled, and they would stay in its state."""
    scheduler = scheduler_for(make_model(block_size=BLOCK))
    hasher = kv_cache_utils.get_request_block_hasher(BLOCK, sha256)
    for name, prompt in (("decoding", [3, 4]), ("new", [5])):
        parameters = SamplingParams(max_tokens=9)
        scheduler.add_request(Request(name, prompt, parameters, None, block_hasher=hasher))
        step = scheduler.schedule()
        names = [*step.num_scheduled_tokens]
        scheduler.update_from_output(
            step, ModelRunnerOutput(names, sampled_token_ids=[[7]] * len(names))
        )
    assert step.num_scheduled_tokens == {"decoding": 1, "new": 1}


def test_groups_that_are_built_apart_still_commit_in_one_launch(make_model):
    """vLLM reuses no metadata in a step with a checkpoint, whose block differs by group."""
    model = make_model(block_size=BLOCK)
    twin, builder = model.twin()
    model.slots.add("decoding", 0, may_defer=False)
    model.slots.add("prefilling", 1, may_defer=False)
    model.begin_step([0, 1], [False, True])
    inputs, metadata = model.inputs(4 + 130), []
    batch = batch_of([4, 130], [4, 130], torch.zeros(2, 2))
    for each, blocks in ((model.builders[0], (1, 2, 3)), (builder, (6, 4, 5))):
        table = torch.tensor([[blocks[0], 0], [0, blocks[1]]], dtype=torch.int32)
        own = {"block_table_tensor": table, "mamba_prefill_checkpoints": {1: (112, blocks[2])}}
        metadata.append(each.build(0, replace(batch, **own), None, torch.tensor([3, -1])))
    model.planner.record_step()
    for layer, own in zip((model.gdn, twin), metadata, strict=True):
        with set_forward_context({layer.prefix: own}, model.config):
            layer._forward_core_fused_norm(*inputs[:4], torch.empty_like(inputs[3]))
    model.commit([3, 1])
    ours, theirs = model.gdn.kv_cache[1][[1, 2, 3]], twin.kv_cache[1][[6, 4, 5]]
    assert ours.flatten(1).any(1).all() and torch.equal(ours, theirs)
