"""Keeps a worker's LoRA adapters across a capture, which ends by removing them all."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from vllm.v1.worker.gpu.model_runner import GPUModelRunner


@contextmanager
def adapters_set_aside(runner: "GPUModelRunner") -> Iterator[None]:
    """Hold the adapters aside: a trainer's has no file from which vLLM could load it again."""
    if runner.lora_config is None:
        yield
        return
    manager = runner.lora_manager._adapter_manager
    registered, active = manager._registered_adapters, manager._active_adapters
    adapters = {number: registered.cache[number] for number in registered.order}
    in_slots = [*active.order]
    pinned = [(cache, {*cache.pinned_items}) for cache in (registered, active)]
    manager.remove_all_adapters()
    try:
        yield
    finally:
        manager.remove_all_adapters()
        # Not by `add_adapter`, which would pack and scale their weights a second time.
        registered.update(adapters)
        for number in in_slots:
            manager.activate_adapter(number)
        for number in adapters:
            registered.touch(number)
        for cache, numbers in pinned:
            cache.pinned_items |= numbers
