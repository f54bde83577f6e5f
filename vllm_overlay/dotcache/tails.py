"""How much memory the exact tails get: what every request needs, within a share of the cache."""

from collections.abc import Sequence

from vllm.logger import init_logger
from vllm.v1.worker.gpu_worker import Worker

from vllm_overlay.dotcache.backend import DotCacheImpl
from vllm_overlay.dotcache.ops.tail import TailPool

logger = init_logger(f"vllm.{__name__}")

# It leaves room under 3% for the margin that vLLM takes off the cache after warm-up.
SHARE_OF_CACHE = 0.028


def _impls(worker: Worker) -> list[DotCacheImpl]:
    layers = worker.vllm_config.compilation_config.static_forward_context.values()
    impls = (getattr(layer, "impl", None) for layer in layers)
    return [impl for impl in impls if isinstance(impl, DotCacheImpl) and impl.tail_len]


def _entry_bytes(impls: Sequence[DotCacheImpl]) -> int:
    return sum(TailPool.entry_bytes(i.num_kv_heads, i.head_size, i.dtype) for i in impls)


def _entries(impls: Sequence[DotCacheImpl], cache_bytes: float) -> int:
    """The same for every layer, since layers of one block table share an index."""
    fit = int(SHARE_OF_CACHE * cache_bytes) // _entry_bytes(impls)
    return min(max(fit, 1), *(impl.max_tail_entries for impl in impls))


def bytes_within(worker: Worker, room: int) -> int:
    """The tails' part of the room that they and the cache have together."""
    impls = _impls(worker)
    return _entries(impls, room / (1 + SHARE_OF_CACHE)) * _entry_bytes(impls) if impls else 0


def allocate(worker: Worker) -> None:
    """Give each layer its pool, once the cache exists and before any graph is captured."""
    if not (impls := _impls(worker)):
        return
    cache_bytes = max(t.size for t in worker.model_runner.kv_cache_config.kv_cache_tensors)
    # An extensible cache has reserved more addresses than it will get memory.
    cache_bytes = min(cache_bytes, getattr(worker, "available_kv_cache_memory_bytes", cache_bytes))
    entries = _entries(impls, cache_bytes)
    for impl in impls:
        impl.resize_tail(entries, worker.device)
    logger.info(
        "DotCache's exact tails take %.0f MiB, %.1f%% of the cache: %d tokens, or a whole tail for "
        "%d requests.",
        entries * _entry_bytes(impls) / 2**20,
        100 * entries * _entry_bytes(impls) / cache_bytes,
        entries,
        entries // impls[0].tail_len,
    )
