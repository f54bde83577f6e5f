"""Drops a worker's CUDA graphs and captures them again, without recompiling the model."""

import gc
from typing import TYPE_CHECKING

import torch
from vllm.compilation.breakable_cudagraph import BreakableCUDAGraphWrapper
from vllm.compilation.cuda_graph import CUDAGraphWrapper
from vllm.device_allocator import get_mem_allocator_instance
from vllm.distributed import get_tp_group
from vllm.platforms import current_platform
from vllm.utils.gc_utils import freeze_gc_heap
from vllm.v1.worker.gpu.cudagraph_utils import CudaGraphManager
from vllm.v1.worker.gpu.warmup import preserve_serving_state

from vllm_overlay.common.weights.adapters import adapters_set_aside

if TYPE_CHECKING:
    from vllm.v1.worker.gpu.model_runner import GPUModelRunner
    from vllm.v1.worker.gpu_worker import Worker

_RETIRED = "retired cudagraph"


def release(worker: "Worker") -> None:
    """Drop the graphs. The model and the drafter run eagerly from here on."""
    torch.accelerator.synchronize()
    for manager in _managers(worker.model_runner):
        manager.release_graphs()
    CUDAGraphWrapper.clear_all_graphs()
    BreakableCUDAGraphWrapper.clear_all_graphs()


def recapture(worker: "Worker") -> None:
    """Capture again. The KV cache must be awake, and no request may be running."""
    runner = worker.model_runner
    release(worker)
    if runner.model_state.supports_mm_inputs:
        runner.model_state.encoder_runner.clear()
    gc.unfreeze()  # The old graphs were frozen with the rest of the start-up heap.

    # PyTorch refuses to capture into a pool whose graphs have all gone.
    worker.elastic_ep_executor._switch_to_fresh_graph_pool()
    _retire_offloaded_pool(worker)
    for manager in _managers(runner):
        if manager.pool is not None:
            manager.pool = current_platform.get_global_graph_pool()
    # The custom all-reduce never forgets a buffer that a graph registered, and its table is
    # finite. This is the mode that vLLM picks when it offloads graphs.
    if all_reduce := getattr(get_tp_group().device_communicator, "ca_comm", None):
        all_reduce._capture_registered = False

    with (
        torch.inference_mode(),
        runner.eplb.suppress(),
        preserve_serving_state(runner),
        adapters_set_aside(runner),
    ):
        runner.capture_model()
    freeze_gc_heap()


def _retire_offloaded_pool(worker: "Worker") -> None:
    """Retire the sleep allocator's pool, which --sleep-mode-offload-cudagraph gives graphs."""
    if not worker.vllm_config.use_cumem_cudagraph_pool:
        return
    pools = get_mem_allocator_instance().allocator_and_pools
    old = pools.pop(_RETIRED, []) + pools.pop("cudagraph", [])
    gc.collect()
    # A pool frees its memory as it goes, but may not go while a graph uses it. Its allocator stays,
    # for the tensors that outlive the pool.
    pools[_RETIRED] = [
        (pool if pool is not None and pool.use_count() > 1 else None, allocator)
        for pool, allocator in old
    ]


def _managers(runner: "GPUModelRunner") -> list[CudaGraphManager]:
    owners = [runner, runner.model_state, runner.speculator]
    members = [member for owner in owners if owner is not None for member in vars(owner).values()]
    return [member for member in members if isinstance(member, CudaGraphManager)]
