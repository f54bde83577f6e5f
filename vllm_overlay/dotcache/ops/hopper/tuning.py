"""The warp-specialised kernels' settings on coded pages, measured on Hopper."""

from vllm_overlay.common import gpu
from vllm_overlay.common.attention.ops.geometry import Geometry
from vllm_overlay.common.attention.ops.hopper import tuning
from vllm_overlay.common.attention.ops.hopper.roles import Roles, Settings
from vllm_overlay.common.attention.ops.plan import Tuning
from vllm_overlay.dotcache.ops.format import PageFormat

FEW_ROWS = 32  # Up to these, the Triton kernel is faster.


def _settings(head_size: int, consumers: int) -> Settings:
    if head_size == 256:
        roles = Roles(consumers, 88, shared_queries=True, fetch_early=False, prefetch_tiles=2)
        return Settings(roles, tile=64, stages=2)
    if consumers == 1:
        return Settings(
            Roles(1, 104, programs_per_sm=2, shared_queries=True, prefetch_tiles=2), 64, 3
        )
    return Settings(Roles(2, 120, prefetch_tiles=2), tile=64, stages=4)


def choose(geometry: Geometry, num_reqs: int, limits: gpu.GpuLimits, block_size: int) -> Tuning:
    consumers = 2 if tuning.can_share(geometry, block_size) else geometry.block_q // 64
    settings = _settings(geometry.head_size, consumers)
    return tuning.tune(geometry, num_reqs, limits, block_size, settings)


def specialize_extends(form: PageFormat, block_size: int) -> Settings | None:
    """The settings for extends, or None where the Triton kernel runs them."""
    runs = form.head_size <= tuning.MAX_HEAD_SIZE and gpu.runs_on_hopper()
    return _settings(form.head_size, consumers=2) if runs else None
