"""Measuring key statistics, by prefills on a worker."""

import json
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from vllm import SamplingParams
from vllm.config import VllmConfig
from vllm.v1.core.sched.output import NewRequestData, SchedulerOutput
from vllm.v1.request import Request
from vllm.v1.worker.extensible_kv_cache import ensure_kv_cache_blocks, num_committable_kv_blocks
from vllm.v1.worker.gpu.warmup import _run_step, _warmup_block_counter
from vllm.v1.worker.gpu_worker import Worker

from vllm_overlay.dotcache.calibration.file import Calibration
from vllm_overlay.dotcache.layers import Layer, find_layers
from vllm_overlay.dotcache.ops.basis import Statistics


@torch.inference_mode()
def measure(
    worker: Worker, layers: Sequence[Layer], prompts: Sequence[list[int]]
) -> dict[str, Statistics]:
    """This overwrites cache blocks, so the worker must hold no request and no cached prefix."""
    seen: dict[str, list[list[torch.Tensor]]] = defaultdict(list)

    def observe(name: str, *tensors: torch.Tensor) -> None:
        seen[name].append([tensor.cpu() for tensor in tensors])

    for layer in layers:
        layer.impl.observer = partial(observe, layer.name)
    try:
        for prompt in prompts:
            _prefill(worker, prompt)
    finally:
        for layer in layers:
            layer.impl.observer = None
    if missed := [layer.name for layer in layers if layer.name not in seen]:
        raise ValueError(
            f"DotCache's calibration prefill did not reach {missed[0]}. Raise --max-model-len and "
            "--max-num-batched-tokens, or keep it exact with --kv-cache-dtype-skip-layers."
        )
    statistics = {}
    for layer in layers:
        queries, keys, positions = map(torch.cat, zip(*seen.pop(layer.name), strict=True))
        statistics[layer.name] = Statistics.measure(queries, keys, positions.long(), layer.rope())
    return statistics


def measure_rank(
    worker: Worker, prompts: Sequence[list[int]]
) -> dict[str, tuple[Statistics, torch.Tensor]]:
    layers = find_layers(worker.get_model(), worker.get_draft_model())
    statistics = measure(worker, layers, prompts)
    return {layer.name: (statistics[layer.name], layer.signature()) for layer in layers}


def join_ranks(
    vllm_config: VllmConfig, ranks: Sequence[dict[str, tuple[Statistics, torch.Tensor]]]
) -> Calibration:
    """One file for any sharding, from `measure_rank` of each worker in order."""
    model, layers, signatures = describe_model(vllm_config), {}, {}
    for name in dict.fromkeys(name for rank in ranks for name in rank):
        shards = [rank[name] for rank in ranks if name in rank]
        signatures[name] = shards[0][1]
        # With more ranks than KV heads, neighbours hold the same head.
        parts = [
            statistics for statistics, _ in shards[:: max(1, len(shards) // model["kv_heads"])]
        ]
        mean, gain = (torch.cat([getattr(p, f) for p in parts]) for f in ("key_mean", "key_gain"))
        layers[name] = Statistics(mean, gain, parts[0].turns)
    return Calibration(model, layers, signatures)


def describe_model(vllm_config: VllmConfig) -> dict[str, Any]:
    text = vllm_config.model_config.hf_text_config
    fields = ("model_type", "vocab_size", "hidden_size", "num_hidden_layers", "rope_parameters")
    description = {field: getattr(text, field, None) for field in fields}
    description["kv_heads"] = vllm_config.model_config.get_total_num_kv_heads()
    description["head_size"] = vllm_config.model_config.get_head_size()
    return json.loads(json.dumps(description, default=str))


def _prefill(worker: Worker, prompt: list[int]) -> None:
    """One step on every rank, as vLLM's warm-up makes them. A first chunk never reads the cache."""
    runner, config = worker.model_runner, worker.vllm_config
    scheduler, groups = config.scheduler_config, runner.kv_cache_config.kv_cache_groups
    budget = scheduler.max_num_scheduled_tokens or scheduler.max_num_batched_tokens
    prompt = prompt[: min(budget, runner.max_model_len) - 2 * runner.decode_query_len]
    count_blocks = _warmup_block_counter(runner)
    while (
        sum(counts := [count_blocks(len(prompt), g) for g in groups])
        >= num_committable_kv_blocks(runner)
        and prompt
    ):
        prompt = prompt[: len(prompt) // 2]
    ensure_kv_cache_blocks(runner, 1 + sum(counts))
    blocks = tuple(
        part.tolist() for part in torch.arange(1, 1 + sum(counts), device="cpu").split(counts)
    )

    request = Request(
        "dotcache-calibration", prompt, SamplingParams(temperature=0, watermarking=False), None
    )
    step, end = SchedulerOutput.make_empty(), SchedulerOutput.make_empty()
    step.scheduled_new_reqs = [
        NewRequestData.from_request(request, block_ids=blocks, prefill_token_ids=prompt)
    ]
    step.num_scheduled_tokens = {request.request_id: len(prompt)}
    step.total_num_scheduled_tokens = len(prompt)
    step.num_spec_tokens_to_schedule = config.num_scheduled_spec_tokens
    end.finished_req_ids = {request.request_id}
    runner.kv_connector.set_disabled(True)
    _run_step(worker.execute_model, worker.sample_tokens, step)
    _run_step(worker.execute_model, None, end)
    if runner.speculator is not None:
        runner.speculator.reset_state()
    runner.kv_connector.set_disabled(False)
