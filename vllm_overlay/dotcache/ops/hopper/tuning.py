"""The warp-specialised kernels' settings on coded pages, measured on Hopper."""

from vllm_overlay.common import gpu
from vllm_overlay.common.attention.ops.geometry import Geometry
from vllm_overlay.common.attention.ops.hopper import tuning
from vllm_overlay.common.attention.ops.hopper.roles import Roles, Settings
from vllm_overlay.common.attention.ops.plan import Tuning
from vllm_overlay.dotcache.ops.format import PageFormat

FEW_ROWS = 32  # Up to these, the Triton kernel is faster.


def _settings(form: PageFormat, consumers: int) -> Settings:
    """Shared memory bounds the tile, the stages and the depth."""
    if form.head_size == 256 and consumers == 2:
        roles = Roles(2, 88, shared_queries=True, depth=2)
        return (
            Settings(roles, 64, stages=2) if form.key_bits == 4 else Settings(roles, 32, stages=3)
        )
    if form.head_size == 256:
        return Settings(Roles(1, 120, producer_warps=8, shared_queries=True, depth=2), 64, stages=2)
    if consumers == 2:
        return Settings(Roles(2, 120, depth=4), 64, stages=4)
    depth = 3 if form.key_bits == 4 else 2
    return Settings(
        Roles(1, 104, programs_per_sm=2, shared_queries=True, depth=depth), 64, stages=2
    )


def choose(geometry: Geometry, num_reqs: int, limits: gpu.GpuLimits) -> Tuning:
    """It shares no prefix, as a request's rows fill more than half of a consumer."""
    form = PageFormat(geometry.head_size, geometry.key_bits)
    return tuning.tune(geometry, num_reqs, limits, 0, _settings(form, tuning.consumers(geometry)))


def specialize_extends(form: PageFormat) -> Settings | None:
    """The settings for extends. At other head sizes, the Triton kernel is as fast."""
    return _settings(form, consumers=2) if form.head_size == 128 and gpu.runs_on_hopper() else None
