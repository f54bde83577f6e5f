"""Prefix hits that end inside a hybrid's long blocks: at a prompt's tail, or a shared prefix's.

A feature asks for it by returning the unit that it wants from `policy` in its `prefix_policy.py`.
"""

from copy import copy
from math import gcd, lcm
from typing import TYPE_CHECKING

from vllm.logger import init_logger
from vllm.v1.core.kv_cache_utils import is_mamba_prefix_caching_group, resolve_kv_cache_block_sizes
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.kv_cache_interface import KVCacheConfig, KVCacheGroup, get_reusable_prefix_length

from vllm_overlay.common import connectors, policies

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.v1.core.sched.scheduler import Scheduler
    from vllm.v1.executor import Executor
    from vllm.v1.request import Request
    from vllm.v1.worker.worker_base import WorkerBase

logger = init_logger(f"vllm.{__name__}")

UNIT = 64  # Shared prefixes are found at multiples of this, whatever the unit.


def set_default_unit(
    vllm_config: "VllmConfig", executor: "Executor", groups: list[KVCacheGroup]
) -> bool:
    """Set the unit here and in the workers. If so, returns True: their layers' configs change."""
    if not (
        (wanted := policies.ask("prefix_policy", vllm_config))
        and vllm_config.cache_config.prefix_match_unit is None
        and any(map(is_mamba_prefix_caching_group, groups))
    ):
        return False
    # Off the prefill kernels' checkpoint grid, the scheduler would split each prompt at its tail.
    sizes = [group.block_size for group in groups if group.prefix_cacheable]
    unit = lcm(gcd(*wanted, *sizes), *executor.collective_rpc(_checkpoint_alignment))
    if max(sizes) <= unit:
        return False
    if reason := _why_not(vllm_config, groups, unit):
        logger.info("Prefix hits end at whole blocks, because %s", reason)
        return False
    logger.info("Prefix hits end at multiples of %d tokens (--prefix-match-unit).", unit)
    vllm_config.cache_config.prefix_match_unit = unit
    # Or else a shared system prompt would still be cached only up to a whole block.
    vllm_config.cache_config.enable_mamba_shared_prefix_checkpoint = True
    executor.collective_rpc(_set_unit, args=(unit,))
    return True


def find_shared_prefixes(vllm_config: "VllmConfig", scheduler: "Scheduler") -> None:
    """Have the attention groups call `cache_inner_boundaries`."""
    saves_states = getattr(scheduler, "mamba_shared_prefix_checkpoint", False)
    if saves_states and policies.ask("prefix_policy", vllm_config):
        for manager in scheduler.kv_cache_manager.coordinator.single_type_managers:
            manager.shared_prefix_checkpoint |= type(manager) is FullAttentionManager


def cache_inner_boundaries(
    manager: FullAttentionManager, request: "Request", first_block: int, num_tokens: int
) -> None:
    """Renew a prompt's hashes in a prefill, and when a block fills and so loses them."""
    is_prefill = request.num_computed_tokens < request.num_prompt_tokens
    if is_prefill or manager.num_cached_block.get(request.request_id, 0) > first_block:
        cache_prompt_boundaries(manager, request, first_block, num_tokens)


def cache_prompt_boundaries(
    manager: FullAttentionManager, request: "Request", first_block: int, num_tokens: int
) -> None:
    """Make a prompt's attention blocks reachable all along, and not only at its tail.

    vLLM saves a state where a prompt's hit in the attention groups ends, for the next such prompt.
    """
    pool, size = manager.block_pool, manager.block_size
    unit, blocks = pool.hash_block_size, manager.req_to_blocks[request.request_id]
    tail = get_reusable_prefix_length(request.num_prompt_tokens, pool.num_hash_lookahead_tokens)
    last = min(min(tail, num_tokens) // unit, len(request.block_hashes)) * unit
    stride = lcm(UNIT, unit) if manager.shared_prefix_checkpoint else tail + 1
    # From the back, since a block that gains a longer hash loses its others.
    for end in (last, *range(last // stride * stride, first_block * size, -stride)):
        if end % size and end > first_block * size:
            block = blocks[end // size]
            pool.cache_partial_block(request, block, end, manager.kv_cache_group_id, size)


def _why_not(vllm_config: "VllmConfig", groups: list[KVCacheGroup], unit: int) -> str | None:
    events = vllm_config.kv_events_config
    if connectors.shares_blocks(vllm_config) or (events and events.enable_kv_cache_events):
        return (
            "a KV connector or KV events tell others of this engine's blocks. "
            f"For finer hits, give every engine --prefix-match-unit {unit}."
        )
    if vllm_config.scheduler_config.scheduler_cls is not None:
        return "the scheduler is not vLLM's default one."
    trial = copy(vllm_config)
    trial.cache_config = copy(vllm_config.cache_config)
    trial.cache_config.prefix_match_unit = unit
    try:
        resolve_kv_cache_block_sizes(KVCacheConfig(0, [], groups), trial)
    except ValueError as error:
        return f"vLLM takes no finer unit for these layers: {error}"
    return None


def _checkpoint_alignment(worker: "WorkerBase") -> int:
    from vllm.model_executor.layers.mamba.abstract import get_mamba_prefill_checkpoint_alignment

    return get_mamba_prefill_checkpoint_alignment(worker.vllm_config) or 1


def _set_unit(worker: "WorkerBase", unit: int) -> None:
    worker.vllm_config.cache_config.prefix_match_unit = unit
