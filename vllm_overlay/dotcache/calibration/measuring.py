"""Measuring key statistics, by prefills on a worker."""

import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from vllm import SamplingParams
from vllm.config import VllmConfig
from vllm.logger import init_logger
from vllm.v1.core.sched.output import NewRequestData, SchedulerOutput
from vllm.v1.request import Request
from vllm.v1.worker.extensible_kv_cache import ensure_kv_cache_blocks, num_committable_kv_blocks
from vllm.v1.worker.gpu.warmup import _run_step, _warmup_block_counter
from vllm.v1.worker.gpu_worker import Worker

from vllm_overlay.dotcache.calibration.file import Calibration, LayerStatistics
from vllm_overlay.dotcache.calibration.layers import CodedLayer, layers_of
from vllm_overlay.dotcache.calibration.rope import NO_ROPE, PROBE_TOKENS, identify
from vllm_overlay.dotcache.calibration.sample import random_tokens
from vllm_overlay.dotcache.graph_policy import CALIBRATION_REQUEST
from vllm_overlay.dotcache.ops.basis import Statistics
from vllm_overlay.dotcache.ops.format import MEAN_SPAN

logger = init_logger(f"vllm.{__name__}")

Seen = list[list[torch.Tensor]]  # For each call of a layer: its queries, keys and positions.


@dataclass(frozen=True)
class Observation:
    """What one layer received."""

    probe_keys: torch.Tensor  # Of one repeated token.
    prefills: Seen

    def statistics(self, layer: CodedLayer) -> LayerStatistics:
        queries, keys, positions = map(torch.cat, zip(*self.prefills, strict=True))
        # A drafter's last tokens are sampled, and not the prompt's.
        probe = self.probe_keys[: -layer.impl.geometry.max_query_len]
        found = identify(probe, layer.candidates)
        length = min(layer.impl.max_model_len, int(positions.max()) + MEAN_SPAN)
        rope = found.rope(length) if found else None
        measured = LayerStatistics.measure(
            queries, keys, positions.long(), rope, turns=found is not NO_ROPE
        )
        return replace(measured, rope=found.name if found else None)


@torch.inference_mode()
def observe(
    worker: Worker, layers: Sequence[CodedLayer], prompts: Sequence[list[int]]
) -> dict[str, Observation]:
    """Record each layer's inputs. The worker must hold no request and no cached prefix."""
    token = random_tokens(1, worker.vllm_config.model_config.get_vocab_size())
    probe = _watch(worker, layers, [token * PROBE_TOKENS])
    seen = _watch(worker, layers, prompts)
    if missed := [layer.name for layer in layers if layer.name not in seen.keys() & probe]:
        raise ValueError(
            f"DotCache's calibration prefill did not reach {missed[0]}. Raise --max-model-len and "
            "--max-num-batched-tokens, or keep it exact with --kv-cache-dtype-skip-layers."
        )
    return {name: Observation(probe[name][0][1], prefills) for name, prefills in seen.items()}


def measure(
    worker: Worker, layers: Sequence[CodedLayer], prompts: Sequence[list[int]]
) -> dict[str, LayerStatistics]:
    seen = observe(worker, layers, prompts)
    statistics = {layer.name: seen.pop(layer.name).statistics(layer) for layer in layers}
    warn_of_unknown_rope(statistics)
    return statistics


def warn_of_unknown_rope(measured: Mapping[str, LayerStatistics]) -> None:
    if unknown := [name for name, statistics in measured.items() if statistics.rope is None]:
        logger.warning_once(
            "DotCache found no RoPE that explains how the keys of these layers change with the "
            "position, so it stores them less accurately: %s. Use dotcache_k8v4, or keep them "
            "exact with --kv-cache-dtype-skip-layers.",
            ", ".join(unknown),
            scope="process",
        )


def measure_rank(
    worker: Worker, prompts: Sequence[list[int]]
) -> dict[str, tuple[Statistics, torch.Tensor]]:
    config, layers = worker.vllm_config, layers_of(worker)
    statistics = measure(worker, layers, prompts)
    shards: dict[str, tuple[Statistics, torch.Tensor]] = {}
    for layer in layers:
        model = (
            config.speculative_config.draft_model_config if layer.drafts else config.model_config
        )
        own = replace(statistics[layer.name], kv_heads=model.get_total_num_kv_heads())
        shards[layer.name] = own, layer.signature()
    return shards


def join_ranks(
    vllm_config: VllmConfig, ranks: Sequence[dict[str, tuple[Statistics, torch.Tensor]]]
) -> Calibration:
    """One file for any sharding, from `measure_rank` of each worker in order."""
    model, layers, signatures = describe_model(vllm_config), {}, {}
    for name in dict.fromkeys(name for rank in ranks for name in rank):
        shards = [rank[name] for rank in ranks if name in rank]
        signatures[name] = shards[0][1]
        parts = [LayerStatistics.of(statistics) for statistics, _ in shards]
        # With more ranks than KV heads, neighbours hold the same head.
        parts = parts[:: max(1, len(parts) // (parts[0].kv_heads or model["kv_heads"]))]
        if len({part.rope for part in parts}) > 1:
            raise ValueError(f"The ranks found different RoPEs for {name}. Calibrate on one rank.")
        joined: dict[str, Any] = {
            field: torch.cat([part.tensors()[field] for part in parts])
            for field in parts[0].tensors()
        }
        layers[name] = replace(parts[0], kv_heads=None, **joined)
    return Calibration(model, layers, signatures)


def describe_model(vllm_config: VllmConfig) -> dict[str, Any]:
    text = vllm_config.model_config.hf_text_config
    fields = ("model_type", "vocab_size", "hidden_size", "num_hidden_layers", "rope_parameters")
    description = {field: getattr(text, field, None) for field in fields}
    description["kv_heads"] = vllm_config.model_config.get_total_num_kv_heads()
    description["head_size"] = vllm_config.model_config.get_head_size()
    return json.loads(json.dumps(description, default=str))


def _watch(
    worker: Worker, layers: Sequence[CodedLayer], prompts: Sequence[list[int]]
) -> dict[str, Seen]:
    seen: dict[str, Seen] = defaultdict(list)

    def keep(name: str, *tensors: torch.Tensor) -> None:
        seen[name].append([tensor.to("cpu", copy=True) for tensor in tensors])

    for layer in layers:
        layer.impl.observer = partial(keep, layer.name)
    worker.model_runner.kv_connector.set_disabled(True)
    try:
        for prompt in prompts:
            _prefill(worker, prompt)
    finally:
        worker.model_runner.kv_connector.set_disabled(False)
        for layer in layers:
            layer.impl.observer = None
    return seen


def _prefill(worker: Worker, prompt: list[int]) -> None:
    """Run one step on every rank, as vLLM's warm-up does. A first chunk never reads the cache."""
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
        CALIBRATION_REQUEST, prompt, SamplingParams(temperature=0, watermarking=False), None
    )
    step, end = SchedulerOutput.make_empty(), SchedulerOutput.make_empty()
    step.scheduled_new_reqs = [
        NewRequestData.from_request(request, block_ids=blocks, prefill_token_ids=prompt)
    ]
    step.num_scheduled_tokens = {request.request_id: len(prompt)}
    step.total_num_scheduled_tokens = len(prompt)
    step.num_spec_tokens_to_schedule = config.num_scheduled_spec_tokens
    end.finished_req_ids = {request.request_id}
    _run_step(worker.execute_model, worker.sample_tokens, step)
    _run_step(worker.execute_model, None, end)
    if runner.speculator is not None:
        runner.speculator.reset_state()
